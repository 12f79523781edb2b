"""One rank's micro-batches for each update, loaded ahead of the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.data import rows
from trainer.data.order import Order
from trainer.seeding import seeded
from trainer.task import Task
from trainer.tensors import pinned
from trainonce.stages import Stage, plan_stages


class Micro(NamedTuple):
    batch: Any
    weight: int  # in the update's mean
    flops: float = 0.0


class Batches(Dataset[list[Micro]]):
    """Indexed by the update."""

    def __init__(self, task: Task, settings: dict[str, Any], rank: int, world_size: int) -> None:
        self.few_shapes = False  # for a compiled model
        self._task, self._seed, self._workers = task, settings["seed"], settings["workers"]
        self._rank, self._world_size = rank, world_size
        self._micro, self._accumulation = settings["batch"]["micro"], settings["batch"]["accumulation"]
        self._packs, self._context = settings["batch"]["pack"], settings["context"]
        given = settings["data"]
        self.stages = plan_stages(
            [stage["start"] for stage in given],
            [len(data) for data in task.data],
            [stage["epochs"] or settings["epochs"] for stage in given],
            settings["batch"]["global"],
            settings["schedule"]["updates"],
            [stage.get("skip", ()) for stage in given],
        )
        self._orders = [
            Order(stage, self._seed, each["shuffle"], getattr(data, "lengths", None))
            for stage, each, data in zip(self.stages, given, task.data, strict=True)
        ]

    def stage_of(self, update: int) -> Stage:
        return next(stage for stage in self.stages if update <= stage.end)

    def after(self, update: int) -> Iterator[list[Micro]]:
        updates = range(update + 1, self.stages[-1].end + 1)
        if not self._workers:
            return map(self.__getitem__, updates)
        # A generator of its own, or the loader would draw from the global one.
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=updates,
            num_workers=self._workers,
            # No class of ours can be pickled once a factory's own `trainer` has taken the package's name.
            collate_fn=lambda loaded: [tuple(each) for each in loaded],
            generator=torch.Generator(),
            multiprocessing_context="fork",
        )
        return ([Micro(*each) for each in loaded] for loaded in loader)

    def __getitem__(self, update: int) -> list[Micro]:
        index = self.stage_of(update).number - 1
        slots = range(
            self._rank, self.stages[index].batch, self._world_size
        )  # in turn, so that the ranks' lengths are alike
        samples, data = self._orders[index].samples(update, slots), self._task.data[index]
        if self._packs:
            return self._load(data, samples, update, 0)
        shares = (samples[step * self._micro :][: self._micro] for step in range(self._accumulation))
        return [each for step, share in enumerate(shares) for each in self._load(data, share, update, step)]

    def for_validation(self, most: int) -> Iterator[Micro]:
        """The same samples every time, spread evenly over the set."""
        count = len(self._task.validation)
        chosen = [number * count // min(most, count) for number in range(min(most, count))]
        mine = chosen[self._rank :: self._world_size]
        size = self._micro * (self._accumulation if self._packs else 1)
        for step in range(-(-len(chosen) // (size * self._world_size))):
            yield from self._load(self._task.validation, mine[step * size :][:size], "validation", step)

    def largest(self) -> Any:
        """A batch to try the model on. Of a factory's own samples, the first must stand for all."""
        if self._task.reads_files:
            nothing = torch.zeros(self._context, dtype=torch.int64)
            # A row of one record would need no mask.
            positions = [torch.arange(self._context) % max(1, self._context - 1)] if self._packs else []
            return self._task.collate([(nothing, nothing, *positions)] * self._micro)
        data = self._task.data[0]
        with seeded(self._seed, "trial"):
            return self._task.collate([data[number % len(data)] for number in range(self._micro)])

    def _load(self, data: Any, samples: Sequence[int], when: object, step: int) -> list[Micro]:
        """Every rank must take every step, so an empty share is any sample with no weight."""
        task = self._task
        with seeded(self._seed, "data", when, self._rank, step):
            loaded = [data[sample] for sample in samples or [0]]
            if not task.reads_files:
                return [Micro(task.collate(loaded), len(samples))]
        flops = sum(task.flops(len(given)) for given, _ in loaded) if samples else 0.0
        loaded = rows.pack(loaded, self._context) if self._packs else loaded
        batches = [task.collate(loaded[at : at + self._micro]) for at in range(0, len(loaded), self._micro)]
        if self.few_shapes:
            batches = [rows.padded(batch, self._micro, self._context) for batch in batches]
        return [Micro(batch, rows.count_targets(batch) if samples else 0, flops / len(batches)) for batch in batches]


class Feed:
    """Loads one update ahead, at a moment when the device has work queued.

    That takes no thread, since loading borrows the global generators.
    """

    def __init__(self, upcoming: Iterator[list[Micro]], device: torch.device) -> None:
        self._upcoming, self._device = upcoming, device
        self._ready: Future[list[Micro]] | None = None

    def load_ahead(self) -> None:
        """A bad sample fails its own update, so that the one before it can still be saved."""
        self._ready = Future()
        try:
            self._ready.set_result(self._next())
        except Exception as error:
            self._ready.set_exception(error)

    def take(self) -> list[Micro]:
        ready, self._ready = self._ready, None
        return ready.result() if ready else self._next()

    def _next(self) -> list[Micro]:
        return [each._replace(batch=pinned(each.batch, self._device)) for each in next(self._upcoming)]
