"""Folds journal entries into the rows of one allocation."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import insert
from sqlalchemy.orm import Session

from orchestrator.store.buckets import add_to_buckets
from orchestrator.store.models import Allocation, Attempt, Checkpoint, Update
from trainonce.storage import Record


def ingest(session: Session, attempt: Attempt, allocation: Allocation, entries: Sequence[Record]) -> None:
    """Kinds that this release does not know are passed over."""
    new: dict[int, dict[str, Any]] = {}
    late: list[tuple[int, dict[str, Any]]] = []  # more metrics for updates that are stored already
    saves = []
    stored_until = allocation.last_update or 0
    for entry in entries:
        match entry["kind"]:
            case "update" if entry["update"] in new:
                new[entry["update"]]["metrics"].update(entry["metrics"])
            case "update" if entry["update"] <= stored_until:
                if stored := session.get(Update, (allocation.id, entry["update"])):
                    stored.metrics = {**stored.metrics, **entry["metrics"]}
                    late.append((entry["update"], entry["metrics"]))
            case "update":
                row = {"number": entry["update"], "time": entry["time"], "metrics": dict(entry["metrics"])}
                new[entry["update"]] = {"allocation_id": allocation.id, **row}
            case "fresh":
                allocation.resumed_from = 0
            case "resumed":
                allocation.resumed_from = entry["update"]
                _forget(session, attempt, [c for c in _valid(attempt) if c.number > entry["update"]])
                _note_valid(attempt, entry)
            case "training":
                attempt.contract, attempt.total = entry["contract"], entry["total"]
                allocation.training_at = entry["time"]
            case "saved":
                saves.append([entry["update"], entry["time"], entry.get("seconds", 0.0)])
                _note_valid(attempt, entry)
            case "pruned":
                _forget(session, attempt, [c for c in _valid(attempt) if c.number == entry["update"]])
            case "rejected":
                _note_invalid(session, attempt, entry)
    # Updates reported before the loop began, for the checkpoint's own update, belong to an earlier allocation.
    new = {number: row for number, row in new.items() if number > (allocation.resumed_from or 0)}
    names = add_to_buckets(session, allocation.id, [*late, *((number, row["metrics"]) for number, row in new.items())])
    attempt.metric_names = sorted({*attempt.metric_names, *names})
    if saves:
        allocation.saves = [*allocation.saves, *saves]
    if new:
        session.execute(insert(Update), list(new.values()))
        first, last = new[min(new)], new[max(new)]
        if allocation.first_update is None:
            allocation.first_update, allocation.first_update_at = first["number"], first["time"]
        allocation.last_update, allocation.last_update_at = last["number"], last["time"]


def _valid(attempt: Attempt) -> list[Checkpoint]:
    return [checkpoint for checkpoint in attempt.checkpoints if checkpoint.status == "valid"]


def _note_valid(attempt: Attempt, entry: Record) -> None:
    checkpoint = next((known for known in attempt.checkpoints if known.path == entry["path"]), None)
    if checkpoint is None:
        checkpoint = Checkpoint(number=entry["update"], path=entry["path"])
        attempt.checkpoints.append(checkpoint)
    checkpoint.status, checkpoint.size, checkpoint.problems = "valid", entry["size"], []


def _note_invalid(session: Session, attempt: Attempt, entry: Record) -> None:
    """It lies at `path` now: in quarantine, or still where it `was` if there was nothing to fall back to."""
    _forget(session, attempt, [known for known in attempt.checkpoints if known.path == entry["was"]])
    attempt.checkpoints.append(
        Checkpoint(number=entry["update"], path=entry["path"], status="invalid", problems=entry["problems"])
    )


def _forget(session: Session, attempt: Attempt, checkpoints: Sequence[Checkpoint]) -> None:
    for checkpoint in checkpoints:
        attempt.checkpoints.remove(checkpoint)
    if checkpoints:
        session.flush()  # a flush inserts before it deletes, and the same path may come back
