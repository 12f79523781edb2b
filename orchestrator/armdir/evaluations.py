"""The records of an attempt's evaluations.

evaluations/0003/due.json      the third evaluation, and its checkpoint
evaluations/0003/0001/         its first allocation, laid out like one of the arm's
evaluations/0003/result.json   its metrics
"""

import itertools
from collections.abc import Iterator

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.model.evaluation import Evaluation
from orchestrator.model.history import History
from orchestrator.model.paths import AllocationPaths
from orchestrator.model.records import Due, Evaluated, Request
from trainonce.errors import DamagedRecordError


class EvaluationDirectory(ArmDirectory):
    """An arm directory as one evaluation sees it: with that one's allocations in place of the attempt's."""

    def __init__(self, whole: ArmDirectory, number: int) -> None:
        super().__init__(whole.paths.folder, whole.storage, whole.attempt)
        self.number = number
        self.own = whole.paths.attempt(whole.attempt).evaluation(number)
        self.paths, self.records, self._known = whole.paths, whole.records, whole._known
        self.passes_over_new_keys = whole.passes_over_new_keys
        self._whole = whole

    @property
    def whole(self) -> ArmDirectory:
        return self._whole

    def of_attempt(self, number: int) -> ArmDirectory:
        return self._whole.of_attempt(number)

    def allocation(self, number: int) -> AllocationPaths:
        return self.own.allocation(number)

    def due(self) -> Due | None:
        return self._read(self.own.due, Due)

    def exists(self) -> bool:
        return self.due() is not None and super().exists()

    def history(self, *, allocations: bool = True) -> Evaluation:
        arm, due = self.arm(), self.due()
        if arm is None or due is None:
            raise DamagedRecordError(f"{self.own.due if arm else self.paths.record} is missing.")
        found = tuple(self.allocations()) if allocations else ()
        result = self._read(self.own.result, Evaluated)  # after the outcomes, which are written later
        return Evaluation(arm, self._read_requests(), found, self.attempt, number=self.number, due=due, result=result)

    def begin(self, due: Due) -> bool:
        """False if another has got this number."""
        self._make_folder(self.own.folder)
        return self._create(self.own.due, due)

    def conclude(self, result: Evaluated) -> bool:
        return self._create(self.own.result, result)

    def _read_requests(self) -> tuple[Request, ...]:
        return self._whole._read_requests()


def evaluation_directories(directory: ArmDirectory, history: History) -> Iterator[EvaluationDirectory]:
    """Counts up until a record is missing, since listings can be stale."""
    if any(spec.evaluate for spec in history.specs):
        every = (EvaluationDirectory(directory, number) for number in itertools.count(1))
        yield from itertools.takewhile(EvaluationDirectory.due, every)


def evaluations_of(directory: ArmDirectory, history: History) -> list[Evaluation]:
    return [each.history() for each in evaluation_directories(directory, history)]
