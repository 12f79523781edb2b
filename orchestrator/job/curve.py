"""The curve that a resume must continue, from the journals of the allocations before it."""

import json
from pathlib import Path
from typing import Any

from orchestrator.job.directory import ArmDirectory
from orchestrator.rules.history import History
from trainonce.audit import Row
from trainonce.journal import read_journal


def read_curve(directory: ArmDirectory, history: History, checkpoint: Path | None) -> dict[int, Row]:
    curve: dict[int, Row] = {}
    for allocation in history.allocations:
        start, rows = _read_rows(directory.allocation(allocation.number).journal) if allocation.started else (0, {})
        if rows:
            curve = {**{update: row for update, row in curve.items() if update <= start}, **rows}
    return curve or (_logged_by_a_trainer(checkpoint) if checkpoint else {})


def _read_rows(journal: Path) -> tuple[int, dict[int, Row]]:
    start, rows = 0, dict[int, Row]()
    for entry, _ in read_journal(journal):
        match entry["kind"]:
            case "resumed":
                start = entry["update"]
            case "update" if entry["update"] > start and not entry.get("inferred"):
                known, metrics = rows.get(entry["update"], Row()), entry["metrics"]
                rows[entry["update"]] = Row(
                    _number(metrics.get("loss", known.loss)), _number(metrics.get("lr", known.lr))
                )
            case "distrusted":
                rows = {update: row for update, row in rows.items() if update <= entry["update"]}
                break
    return start, rows


def _logged_by_a_trainer(checkpoint: Path) -> dict[int, Row]:
    """For a run from elsewhere. Its losses are averages, which single updates cannot be held against."""
    try:
        logged = json.loads((checkpoint / "trainer_state.json").read_bytes())["log_history"]
        return {int(row["step"]): Row(lr=float(row["learning_rate"])) for row in logged if "learning_rate" in row}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _number(value: Any) -> float | None:
    return None if isinstance(value, str) else value
