"""Folds journal entries into the rows of one allocation."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import sub

from sqlalchemy.orm import Session

from orchestrator.model.records import Brought
from orchestrator.store.buckets import add_to_buckets
from orchestrator.store.bulk import insert_rows
from orchestrator.store.tables import AllocationRow, AttemptRow, CheckpointRow, UpdateRow
from trainonce import entries as journal
from trainonce.protocol import Metrics

Today = Callable[[str], str]  # where a path that a record names is now


class JournalPortion:
    """Nearly all entries are updates, so those are kept as columns, which is quicker."""

    def __init__(self, lines: Iterable[tuple[journal.Entry, int]], start: int) -> None:
        self.entries: list[journal.Entry] = []  # all but the updates that have no message
        self.times: dict[int, float] = {}
        self.metrics: dict[int, Metrics] = {}
        times, metrics, size, end = self.times, self.metrics, 0, start
        for size, (entry, end) in enumerate(lines, 1):  # noqa: B007
            if type(entry) is journal.UpdateEntry:
                if entry.update in times:
                    metrics[entry.update].update(entry.metrics)
                else:
                    times[entry.update], metrics[entry.update] = entry.time, entry.metrics
                if entry.message is None:
                    continue
            self.entries.append(entry)
        self.size, self.end = size, end


def ingest(
    session: Session, attempt: AttemptRow, allocation: AllocationRow, portion: JournalPortion, today: Today
) -> None:
    """Kinds that this release does not know are passed over."""
    saves = []
    pruned: set[str] = set()  # not flushed, which would take a tenth of the time
    for entry in portion.entries:
        if pruned and (path := getattr(entry, "path", None)) and today(path) in pruned:
            session.flush()
        match entry:
            case journal.FreshEntry():
                allocation.resumed_from = 0
            case journal.ResumedEntry():
                allocation.resumed_from = entry.update
                _forget(session, attempt, [c for c in _valid(attempt) if c.number > entry.update])
                _note_valid(attempt, entry, today)
            case journal.TrainingEntry():
                attempt.contract, attempt.total = entry.contract, entry.total
                allocation.training_at = entry.time
            case journal.SavedEntry():
                saves.append([entry.update, entry.time, entry.seconds])
                _note_valid(attempt, entry, today)
            case journal.PrunedEntry():
                for checkpoint in [c for c in _valid(attempt) if c.number == entry.update]:
                    attempt.checkpoints.remove(checkpoint)
                    pruned.add(checkpoint.path)
            case journal.RejectedEntry():
                _note_invalid(session, attempt, entry, today)
    session.flush()
    if saves:
        allocation.saves = [*allocation.saves, *saves]
    if portion.times:
        _store_updates(session, attempt, allocation, portion.times, portion.metrics)


def _store_updates(
    session: Session,
    attempt: AttemptRow,
    allocation: AllocationRow,
    times: dict[int, float],
    metrics: dict[int, Metrics],
) -> None:
    late = {}  # more metrics for updates that are stored already
    # Updates reported before the loop began, for the checkpoint's own update, belong to an earlier allocation.
    if min(times) <= (known := max(allocation.last_update or 0, allocation.resumed_from or 0)):
        for number, more in metrics.items():
            if number <= known and (stored := session.get(UpdateRow, (allocation.id, number))):
                stored.metrics, late[number] = {**stored.metrics, **more}, more
        times = {number: time for number, time in times.items() if number > known}
        metrics = {number: metrics[number] for number in times}
    names = add_to_buckets(session, allocation.id, late | metrics)
    attempt.metric_names = sorted({*attempt.metric_names, *names})
    if times:
        insert_rows(session, UpdateRow, zip(repeat(allocation.id), times, times.values(), metrics.values()))
        first, last = min(times), max(times)
        if allocation.first_update is None:
            allocation.first_update, allocation.first_update_at = first, times[first]
        moments = [allocation.last_update_at or times[first], *times.values()]
        allocation.longest_pause = max(allocation.longest_pause, *map(sub, moments[1:], moments))
        allocation.last_update, allocation.last_update_at = last, times[last]


def replace_checkpoints(session: Session, attempt: AttemptRow, checkpoints: Sequence[Brought], today: Today) -> None:
    _forget(session, attempt, list(attempt.checkpoints))
    for each in checkpoints:
        _note_valid(attempt, each, today)


def forget_deleted(session: Session, attempt: AttemptRow, update: int) -> None:
    _forget(session, attempt, [checkpoint for checkpoint in _valid(attempt) if checkpoint.number == update])


def _valid(attempt: AttemptRow) -> list[CheckpointRow]:
    return [checkpoint for checkpoint in attempt.checkpoints if checkpoint.status == "valid"]


def _note_valid(attempt: AttemptRow, entry: journal.SavedEntry | journal.ResumedEntry | Brought, today: Today) -> None:
    path = today(entry.path)
    checkpoint = next((known for known in attempt.checkpoints if known.path == path), None)
    if checkpoint is None:
        checkpoint = CheckpointRow(number=entry.update, path=path)
        attempt.checkpoints.append(checkpoint)
    checkpoint.status, checkpoint.size, checkpoint.problems = "valid", entry.size, []


def _note_invalid(session: Session, attempt: AttemptRow, entry: journal.RejectedEntry, today: Today) -> None:
    """It lies at `path` now: in quarantine, or still where it `was` if there was nothing to fall back to."""
    _forget(session, attempt, [known for known in attempt.checkpoints if known.path == today(entry.was)])
    attempt.checkpoints.append(
        CheckpointRow(number=entry.update, path=today(entry.path), status="invalid", problems=entry.problems)
    )


def _forget(session: Session, attempt: AttemptRow, checkpoints: Sequence[CheckpointRow]) -> None:
    for checkpoint in checkpoints:
        attempt.checkpoints.remove(checkpoint)
    if checkpoints:
        session.flush()  # a flush inserts before it deletes, and the same path may come back
