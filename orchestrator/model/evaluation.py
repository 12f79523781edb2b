"""What follows from the records of one evaluation, and the metrics in what its command wrote."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestrator.model.history import Allocation, Carrying, Halting, History
from orchestrator.model.reasons import Reason
from orchestrator.model.records import (
    AdoptRequest,
    CancelRequest,
    Due,
    Evaluated,
    FailRequest,
    RenameRequest,
    RollbackRequest,
    spec_in,
)
from trainonce.link import to_wire
from trainonce.protocol import Metrics

MAX_RESULT_BYTES, MAX_METRICS, MAX_METRIC_NAME = 1_000_000, 1000, 200
_OF_THE_TRAINING = ("loss", "lr", "epoch")


@dataclass(frozen=True, kw_only=True)
class Evaluation(History):
    """Its own allocations, with all of the arm's requests. So the rule of the arm's chain keeps its jobs right too."""

    number: int
    due: Due
    result: Evaluated | None = None

    @property
    def update(self) -> int:
        return self.due.checkpoint.update

    @property
    def goes_on(self) -> bool:
        return False  # with training

    @cached_property
    def set_aside(self) -> RollbackRequest | None:
        return self.set_aside_since(self.due.requests, self.update)

    @property
    def lost_its_checkpoint(self) -> bool:
        return any(each.ending and each.ending.code is Reason.NOTHING_TO_EVALUATE for each in self.allocations)

    @cached_property
    def halt(self) -> Halting | None:
        """An arm's failure stops none of its evaluations, and an `evaluate` that is set after a cancel is meant."""
        halt = super().halt
        if isinstance(halt, CancelRequest) and not halt.hold:
            place = max(index for index, each in enumerate(self.requests) if each is halt)
            then = next(filter(None, map(spec_in, reversed(self.requests[:place]))), self.arm.spec)
            halt = halt if then.evaluate == self.spec.evaluate else None
        return self.replaced_by or self.not_understood if halt is None or isinstance(halt, FailRequest) else halt

    @property
    def called_off(self) -> str | None:
        """Why a job that runs it must stop. A budget only keeps others from starting."""
        if self.set_aside:
            return f"The arm was rolled back to update {self.set_aside.to}."
        if self.spec.evaluate is None:
            return "The arm has no `evaluate` any more."
        return self.halt.reason if self.halt and not self.out_of_budget else None

    @cached_property
    def allocations_here(self) -> tuple[Allocation, ...]:
        places = (index for index, each in enumerate(self.requests) if isinstance(each, AdoptRequest))
        adopted = max(places, default=-1)
        return tuple(each for each in self.allocations if each.intent.requests > adopted)

    def forgiven(self, allocation: Allocation) -> bool:
        """By a resume, or by any change to the arm's settings or code."""
        later = self.requests[allocation.intent.requests :]
        return any(isinstance(each, Carrying) or spec_in(each) for each in later if not isinstance(each, RenameRequest))

    def gpu_seconds(self, now: float) -> float:
        used = sum(each.gpu_seconds(now) for each in self.allocations)
        return max(used, self.result.gpu_seconds if self.result else 0.0)


def those_that_count(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """One for each update, in their order. A later one is of a checkpoint that has taken an earlier one's place."""
    newest = {each.update: each for each in evaluations if not each.set_aside}
    return [newest[update] for update in sorted(newest)]


def metrics_in(data: bytes) -> Metrics:
    """Raises ValueError, with words that follow the name of the file."""
    if len(data) > MAX_RESULT_BYTES:
        raise ValueError(f"is larger than {MAX_RESULT_BYTES // 10**6} MB. Write only the figures there")
    try:
        result = json.loads(data)
        numbers = dict(itertools.islice(_numbers("", result), MAX_METRICS + 1))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON: {error}") from None
    if not isinstance(result, dict) or not numbers:
        raise ValueError('must be a JSON object with a number in it, such as {"accuracy": 0.9}')
    if len(numbers) > MAX_METRICS:
        raise ValueError(f"has over {MAX_METRICS:,} numbers. Write only the figures there")
    for name in numbers:
        if not 0 < len(name) <= MAX_METRIC_NAME or re.search("[\0\ud800-\udfff]", name):
            raise ValueError(f"names a number {name[:40]!a}, and a name is text of 1 to {MAX_METRIC_NAME} characters")
    renamed = {f"eval_{name}": numbers.pop(name) for name in _OF_THE_TRAINING if name in numbers}
    return {name: to_wire(value) for name, value in {**renamed, **numbers}.items()}


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _numbers(f"{name}.{key}" if name else key, item)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        too_large = isinstance(value, int) and abs(value) >= 10**300
        yield name, (math.inf if value > 0 else -math.inf) if too_large else value
