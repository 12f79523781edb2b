"""Which samples an update gets: a pure function of seed, data and update, in constant time."""

from __future__ import annotations

from collections.abc import Sequence

from trainer.seeding import number_for
from trainonce.stages import Stage

_ROUNDS = 6
GROUP = 50  # batches that are sorted by length together


def shuffled(index: int, count: int, key: str) -> int:
    """The index-th item of a permutation of range(count), in constant memory.

    A Feistel network over SHA-256, so that the order depends on no library's random numbers.
    """
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_ in range(_ROUNDS):
            left, right = right, left ^ (number_for(key, round_, right) & mask)
        index = left << half | right
        if index < count:  # otherwise follow its cycle back into range
            return index


class Order:
    """Each sample once an epoch. With `lengths`, those of a batch are of like length, and the batches are shuffled."""

    def __init__(self, stage: Stage, seed: int, shuffle: bool, lengths: Sequence[int] | None) -> None:
        self._stage = stage
        self._seed = seed
        self._shuffle = shuffle
        self._lengths = lengths
        self._sorted: tuple[tuple[int, int], list[int]] = (-1, -1), []

    def samples(self, update: int, slots: Sequence[int]) -> list[int]:
        """For some places in the global batch. The last of an epoch may leave the higher places empty."""
        (epoch, batch), size, count = self._stage.place(update), self._stage.batch, self._stage.samples
        key = f"{self._seed}/{self._stage.number}/{epoch}"
        if not self._shuffle or self._lengths is None:
            places = [place for slot in slots if (place := batch * size + slot) < count]
            return [shuffled(place, count, key) for place in places] if self._shuffle else places
        group, batch = divmod(batch, GROUP)
        if self._sorted[0] != (epoch, group):
            drawn = (shuffled(place, count, key) for place in range(count)[group * GROUP * size :][: GROUP * size])
            self._sorted = (epoch, group), sorted(drawn, key=self._lengths.__getitem__, reverse=True)
        members = self._sorted[1]
        if batch < (full := len(members) // size):
            batch = shuffled(batch, full, f"{key}/{group}")
        return [members[place] for slot in slots if (place := batch * size + slot) < len(members)]
