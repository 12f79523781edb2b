"""One rank's micro-batches for each update, loaded ahead by workers if there are any."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.order import Order
from trainer.seeding import seeded
from trainer.task import Task
from trainonce.stages import Stage, plan_stages

Micro = tuple[Any, int]  # a batch, and its weight in the update's mean


class Batches(Dataset[list[Micro]]):
    """Indexed by the update."""

    def __init__(self, task: Task, settings: dict[str, Any], rank: int, world_size: int) -> None:
        self._task, self._seed, self._workers = task, settings["seed"], settings["workers"]
        self._rank, self._world_size = rank, world_size
        self._micro, self._accumulation = settings["batch"]["micro"], settings["batch"]["accumulation"]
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
        return iter(
            DataLoader(
                self,
                batch_size=None,
                sampler=updates,
                num_workers=self._workers,
                collate_fn=list,
                generator=torch.Generator(),
                multiprocessing_context="fork",
            )
        )

    def __getitem__(self, update: int) -> list[Micro]:
        index = self.stage_of(update).number - 1
        slots = range(
            self._rank, self.stages[index].batch, self._world_size
        )  # in turn, so that the ranks' lengths are alike
        samples = self._orders[index].samples(update, slots)
        shares = (samples[step * self._micro :][: self._micro] for step in range(self._accumulation))
        return [self._load(self._task.data[index], share, update, step) for step, share in enumerate(shares)]

    def for_validation(self, most: int) -> Iterator[Micro]:
        """The same samples every time, spread evenly over the set."""
        count = len(self._task.validation)
        chosen = [number * count // min(most, count) for number in range(min(most, count))]
        mine = chosen[self._rank :: self._world_size]
        for step in range(-(-len(chosen) // (self._micro * self._world_size))):
            yield self._load(self._task.validation, mine[step * self._micro :][: self._micro], "validation", step)

    def _load(self, data: Any, samples: Sequence[int], when: object, step: int) -> Micro:
        """Every rank must take every step, so an empty share is any sample with no weight."""
        with seeded(self._seed, "data", when, self._rank, step):
            batch = self._task.collate([data[sample] for sample in samples or [0]])
        return batch, self._task.weigh(batch, len(samples)) if samples else 0
