"""Which checkpoints something still needs: a branch, an evaluation, or `checkpoints.best`."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluations_of
from orchestrator.armdir.journal import read_journal
from orchestrator.model.evaluation import those_that_count
from orchestrator.model.history import History
from orchestrator.model.records import Saved
from orchestrator.model.script import Best
from orchestrator.rules.evaluations import best_of, due
from trainonce.entries import FreshEntry, ResumedEntry, UpdateEntry
from trainonce.errors import DamagedRecordError
from trainonce.hashing import hash_json
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Seal, read_seal


def as_saved(directory: ArmDirectory, found: Found, seal: Seal) -> Saved:
    path = found.path.relative_to(directory.paths.folder).as_posix()
    return Saved(update=found.update, path=path, seal=hash_json(seal.files))


def sealed_checkpoints(directory: ArmDirectory, history: History) -> list[Saved]:
    """One for each update, by their seals alone, less those that are in doubt."""
    from orchestrator.checkpoints.shape import shape_of  # with every layout, which most passes have no use for

    output, saved = directory.paths.attempt(history.attempt).output, dict[int, Saved]()
    for found in directory.storage.patiently(lambda: shape_of(history.spec).pattern.find(output)):
        with suppress(DamagedRecordError):
            saved.setdefault(found.update, as_saved(directory, found, read_seal(found.path)))
    doubt = directory.doubt()
    return [each for each in saved.values() if doubt is None or each.update <= doubt.after]


@dataclass
class _Reports:
    """Of one metric in one journal, as far as that has been read."""

    offset: int = 0
    start: int | None = None
    values: dict[int, object] = field(default_factory=dict)


class CheckpointHolds:
    """It reads the records anew for each question, and each journal only once."""

    def __init__(self, directory: ArmDirectory) -> None:
        self._directory = directory
        self._reports: dict[tuple[int, str], _Reports] = {}

    def __call__(self, *, branches: bool = True) -> set[int]:
        """The updates."""
        history = self._directory.history()
        spec, held = history.spec, {each.update for each in history.branches if branches}
        saved = sealed_checkpoints(self._directory, history) if spec.evaluate or spec.checkpoints.best else []
        if spec.evaluate:
            evaluations = evaluations_of(self._directory, history)
            held |= {each.update for each in due(history, saved, evaluations)}
            held |= {each.update for each in those_that_count(evaluations) if each.result is None}
        if spec.checkpoints.best:
            held.add(self.best(history, spec.checkpoints.best, saved))
        return {update for update in held if update}

    def best(self, history: History, best: Best, saved: Collection[Saved]) -> int | None:
        """By what the evaluations say, or if none of them has the metric, by what the script reported."""
        results = (
            (each.due.checkpoint, each.result.metrics)
            for each in those_that_count(evaluations_of(self._directory, history))
            if each.result and best.metric in each.result.metrics
        )
        if evaluated := {checkpoint: metrics[best.metric] for checkpoint, metrics in results}:
            return best_of(best, {each.update: value for each, value in evaluated.items() if each in saved})
        return best_of(best, self._reported(history, best.metric, (each.update for each in saved)))

    def _reported(self, history: History, metric: str, updates: Iterable[int]) -> dict[int, object]:
        """For each update, by the last allocation that began before it."""
        left, values = set(updates), dict[int, object]()
        for allocation in reversed(history.allocations):
            if left and allocation.started and (reports := self._read(allocation.number, metric)).start is not None:
                own = {update for update in left if update > reports.start}
                values |= {update: reports.values.get(update) for update in own}
                left -= own
        return values

    def _read(self, number: int, metric: str) -> _Reports:
        reports = self._reports.setdefault((number, metric), _Reports())
        for entry, offset in read_journal(self._directory.allocation(number).journal, reports.offset):
            reports.offset = offset
            if isinstance(entry, FreshEntry | ResumedEntry):
                reports.start = entry.update if isinstance(entry, ResumedEntry) else 0
            elif isinstance(entry, UpdateEntry) and metric in entry.metrics:
                reports.values[entry.update] = entry.metrics[metric]
        return reports
