"""Folds journal entries into the rows of one allocation."""

from collections.abc import Callable, Sequence
from operator import sub
from typing import Any

from sqlalchemy.orm import Session

from orchestrator.model.records import Brought
from orchestrator.store.buckets import add_to_buckets
from orchestrator.store.bulk import insert_rows
from orchestrator.store.tables import AllocationRow, AttemptRow, CheckpointRow, UpdateRow
from trainonce import entries as journal

Today = Callable[[str], str]  # where a path that a record names is now


def ingest(
    session: Session, attempt: AttemptRow, allocation: AllocationRow, entries: Sequence[journal.Entry], today: Today
) -> None:
    """Kinds that this release does not know are passed over."""
    new: dict[int, journal.UpdateEntry] = {}
    late: list[tuple[int, dict[str, Any]]] = []  # more metrics for updates that are stored already
    saves = []
    stored_until = allocation.last_update or 0
    pruned: set[str] = set()  # not flushed, which would take a tenth of the time
    for entry in entries:
        if pruned and (path := getattr(entry, "path", None)) and today(path) in pruned:
            session.flush()
        match entry:
            case journal.UpdateEntry() if entry.update in new:
                new[entry.update].metrics.update(entry.metrics)
            case journal.UpdateEntry() if entry.update <= stored_until:
                if stored := session.get(UpdateRow, (allocation.id, entry.update)):
                    stored.metrics = {**stored.metrics, **entry.metrics}
                    late.append((entry.update, entry.metrics))
            case journal.UpdateEntry():
                new[entry.update] = entry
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
    # Updates reported before the loop began, for the checkpoint's own update, belong to an earlier allocation.
    if min(new, default=0) <= (resumed_from := allocation.resumed_from or 0):
        new = {number: row for number, row in new.items() if number > resumed_from}
    names = add_to_buckets(session, allocation.id, [*late, *((number, row.metrics) for number, row in new.items())])
    attempt.metric_names = sorted({*attempt.metric_names, *names})
    if saves:
        allocation.saves = [*allocation.saves, *saves]
    if new:
        allocation_id = allocation.id
        insert_rows(session, UpdateRow, [(allocation_id, n, row.time, row.metrics) for n, row in new.items()])
        first, last = new[min(new)], new[max(new)]
        if allocation.first_update is None:
            allocation.first_update, allocation.first_update_at = first.update, first.time
        times = [allocation.last_update_at or first.time, *(row.time for row in new.values())]
        allocation.longest_pause = max(allocation.longest_pause, *map(sub, times[1:], times))
        allocation.last_update, allocation.last_update_at = last.update, last.time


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
