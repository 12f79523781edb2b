"""Where training is in its epoch's batches, and the way back there.

Lightning would begin the epoch's data again. The order and the workers' seeds are drawn when the loaders are
entered, and at the first batch. So both moments are replayed, and the batches since are loaded and dropped.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trainonce.hooks import randomness
from trainonce.hooks.datasets import length_of
from trainonce.hooks.randomness import Randomness
from trainonce.hooks.wrapping import wrapped

LONGEST_REPLAY = 120.0
_SAMPLE = 10.0  # seconds of a replay, after which its length is judged


class Position:
    def __init__(self, trainer: Any, warn: Callable[[str], None]) -> None:
        self._loop = trainer.fit_loop
        self._warn = warn
        self._entered: Randomness | None = None
        self._had_workers: list[bool] = []  # that persist from an earlier pass
        self._drawn: dict[int, Randomness] = {}  # before the batches at which some loader began a pass
        self._ahead: dict[int, Randomness] = {}  # before the batch that is loaded ahead, to see whether a stream ends
        self._sized = True
        self._fetched = 0
        self._replaying: dict[int, Any] = {}

    @property
    def loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened) if self._loop._combined_loader is not None else []

    @contextmanager
    def followed(self, package: str) -> Iterator[None]:
        combined = sys.modules[f"{package}.utilities.combined_loader"].CombinedLoader
        with wrapped(combined, "__iter__", self._enter), wrapped(combined, "__next__", self._fetch):
            yield

    def _enter(self, call: Any) -> Any:
        if call.args[0] is self._loop._combined_loader:
            self._entered, self._drawn, self._fetched = Randomness(self.loaders), {}, 0
            self._ahead, self._sized = {}, all(length_of(loader) is not None for loader in self.loaders)
            self._had_workers = [has_workers(loader) for loader in self.loaders]
        return call()

    def _fetch(self, call: Any) -> Any:
        combined = call.args[0]
        if combined is not self._loop._combined_loader:
            return call()
        number, self._fetched = self._fetched, self._fetched + 1
        if number in self._replaying:
            randomness.restore(self._replaying[number], self.loaders)
        if number and len(combined.flattened) == 1 and self._sized:
            return call()
        state, passes = Randomness(self.loaders), [*combined._iterator.iterators]
        batch = call()
        if not number or any(one is not other for one, other in zip(passes, combined._iterator.iterators, strict=True)):
            self._drawn[number] = state
        self._ahead = {} if self._sized else {number: state}
        return batch

    def plain(self) -> dict[str, Any]:
        return {
            "entered": self._entered and self._entered.plain(),
            "had_workers": self._had_workers,
            "drawn": {number: state.plain() for number, state in (self._drawn | self._ahead).items()},
        }

    def replay(self, saved: dict[str, Any], fetcher: Any, batches: int) -> None:
        loaders = self.loaders
        self._replaying = saved["drawn"]
        self._enter_again(saved, fetcher)
        can_skip = len(loaders) == 1 and fetcher.length is not None and getattr(loaders[0], "batch_sampler", None)
        began = 0.0
        for done in range(batches):
            next(fetcher.iterator_wrapper if hasattr(fetcher, "iterator_wrapper") else fetcher, None)
            began = began or time.monotonic()  # the workers have started
            spent = time.monotonic() - began
            if can_skip and done and spent >= min(_SAMPLE, LONGEST_REPLAY) and spent / done * batches > LONGEST_REPLAY:
                self._skip(saved, fetcher, batches)
                break
        self._replaying = {}

    def _enter_again(self, saved: dict[str, Any], fetcher: Any) -> None:
        for loader, had_workers in zip(self.loaders, saved["had_workers"], strict=False):
            if has_workers(loader) and not had_workers:
                loader._iterator = None
        randomness.restore(saved["entered"], self.loaders)
        iter(fetcher)

    def _skip(self, saved: dict[str, Any], fetcher: Any, batches: int) -> None:
        (loader,) = self.loaders
        self._warn(
            "Loading the epoch's earlier batches again would take too long, so they are skipped. The samples and their "
            "order are those of an unbroken run, but what the workers draw at random is not."
        )
        sampler = loader.batch_sampler
        vars(loader)["batch_sampler"] = skipping = _SkipsOnce(sampler, batches)
        if has_workers(loader):
            loader._iterator._index_sampler = skipping
        self._enter_again(saved, fetcher)
        vars(loader)["batch_sampler"] = sampler
        if not loader.num_workers:
            randomness.restore(saved["drawn"][0], [loader])
        skipping.skip()
        self._drawn, self._fetched, fetcher.fetched = {0: _Known(saved["drawn"][0])}, batches, batches


class _Known(Randomness):
    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def plain(self) -> dict[str, Any]:
        return self._state


class _SkipsOnce:
    """A loader with workers asks for two passes, and uses the second."""

    def __init__(self, sampler: Any, batches: int) -> None:
        self._sampler = sampler
        self._batches = batches
        self._rest: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.skip()
        rest, self._rest = self._rest, None
        yield from rest or self._sampler

    def skip(self) -> None:
        if self._batches:
            self._rest = iter(self._sampler)
            next(itertools.islice(self._rest, self._batches, self._batches), None)
            self._batches = 0


def has_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None
