"""Deals the updates of one number of ranks out to another, so that each keeps its samples and their weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Layout(NamedTuple):
    ranks: int
    micro: int
    accumulation: int
    distributed: bool  # Lightning then puts a DistributedSampler in the place of the loader's

    @property
    def global_batch(self) -> int:
        return self.ranks * self.micro * self.accumulation


class Piece(NamedTuple):
    """One rank's micro-batch."""

    places: list[int]  # in the epoch's order
    weight: float  # of its loss


class Deal:
    """Of an epoch. `first` is how the arm began, and `batches` how many each of those ranks would have had."""

    def __init__(self, first: Layout, now: Layout, samples: int, batches: int) -> None:
        self.first, self.now, self.batches = first, now, batches
        self._samples = samples
        self.updates = -(-batches // first.accumulation)
        self.last = self.pieces(self.updates - 1)
        self.length = (self.updates - 1) * now.accumulation + len(self.last) // now.ranks

    @property
    def fits(self) -> bool:
        return len(self.last) <= self.now.ranks * self.now.accumulation

    def batches_of(self, update: int) -> range:
        """The numbers of that update's batches, as the first ranks count them."""
        return range(update * self.first.accumulation, min((update + 1) * self.first.accumulation, self.batches))

    def pieces(self, update: int) -> list[Piece]:
        """For the ranks in turn. Each must make as many passes, so some may repeat a piece with no weight."""
        first, now = self.first, self.now
        share = -(-self._samples // first.ranks)  # a DistributedSampler pads with the start of its order
        originals = [
            [(rank + n * first.ranks) % self._samples for n in range(start, min(start + first.micro, share))]
            for start in (batch * first.micro for batch in self.batches_of(update))
            for rank in range(first.ranks)
        ]
        pieces = []
        for size, alike in itertools.groupby(originals, len):  # a sample of a short batch weighs more
            places, cut = [*itertools.chain(*alike)], size if now.micro == first.micro else now.micro
            for part in (places[start : start + cut] for start in range(0, len(places), cut)):
                pieces.append(Piece(part, len(part) * first.micro / (size * now.micro)))
        return [*pieces, *[Piece(pieces[0].places, 0.0)] * (-len(pieces) % now.ranks)]

    def weight(self, rank: int, batch: int) -> float:
        update, step = divmod(batch, self.now.accumulation)
        return self.last[step * self.now.ranks + rank].weight if update == self.updates - 1 else 1.0


class Dealer:
    """A batch sampler. Lightning tells its `sampler` the epoch."""

    def __init__(self, deal: Deal, rank: int, sampler: Any, agree: Callable[[], None]) -> None:
        self.sampler, self.batch_size = sampler, deal.now.micro
        self._deal, self._rank, self._agree = deal, rank, agree

    def __len__(self) -> int:
        return self._deal.length

    def __iter__(self) -> Iterator[list[int]]:
        self._agree()
        order: Sequence[int] = list(self.sampler)
        for update in range(self._deal.updates):
            for piece in self._deal.pieces(update)[self._rank :: self._deal.now.ranks]:
                yield [order[place] for place in piece.places]
