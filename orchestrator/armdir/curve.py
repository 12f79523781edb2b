"""What earlier jobs reported, as far as the audit needs it, at a cost that does not grow with the arm's age.

Each job leaves a thinned copy of the curve up to its checkpoint, and the next reads on from that. The copy is only a
short cut: without it, the journals are read from the first.
"""

import json
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import read_journal
from orchestrator.model.history import History
from trainonce import entries
from trainonce.chunk.account import Reading
from trainonce.errors import DamagedRecordError
from trainonce.saving.checkpoints import Choice

Curve = dict[int, Reading]
_RECENT = 64  # reports, and corners of each kind; and at least as many are kept of each doubling of the distance
_THIN_AT = 20_000


def read_curve(directory: ArmDirectory, history: History, number: int, choice: Choice) -> Curve:
    """For allocation `number`, which resumes from `choice`."""
    earlier = [each.number for each in history.allocations if each.started and each.number != number]
    curve = None
    for index in reversed(range(len(earlier))):
        if (left := _left_by(directory, earlier[index], choice.update)) is not None:
            # One that reported nothing has not replaced what its forerunner trained beyond the checkpoint.
            curve = _continued(left, directory.allocation(earlier[index]).journal, choice.update)
            if curve is not None:
                earlier = earlier[index + 1 :]
                break
    curve = curve or {}
    for each in earlier:
        curve = _continued(curve, directory.allocation(each).journal, choice.update) or curve
    if not curve:
        return _logged_by_a_trainer(choice.path) if choice.path else {}
    rows = [[update, row.loss, row.lr] for update, row in curve.items() if update <= choice.update]
    with suppress(OSError):
        directory.storage.replace(directory.allocation(number).curve, {"until": choice.update, "rows": rows})
    return curve


def thinned(curve: Curve, resumed_from: int) -> Curve:
    """Every report near the checkpoint, and ever fewer before it, but for the corners that show the schedule."""
    updates = sorted(curve)
    before = [update for update in updates if update <= resumed_from]
    rates = [(update, rate) for update in before if (rate := curve[update].lr) is not None]
    kept = {
        *updates[:1],
        *updates[max(0, len(before) - _RECENT) : len(before) + _RECENT],
        *updates[-_RECENT:],
        *[update for update in before if curve[update].loss is not None][-_RECENT:],
        *[update for update in updates[len(before) :] if curve[update].lr is not None][:_RECENT],
        *(update for update, _ in (*rates[:1], *rates[-_RECENT:])),
        *(rates[index][0] for index in _corners([rate for _, rate in rates])),
    }
    for (previous, _), (update, _) in pairwise(rates):
        coarseness = max(0, ((resumed_from - update) // _RECENT).bit_length() - 1)
        if previous >> coarseness != update >> coarseness:
            kept.add(update)
    return {update: curve[update] for update in sorted(kept)}


def _corners(rates: list[float]) -> set[int]:
    """The places around the peak, the last turns, and the last steps to or from a level."""
    steps = [index for index in range(1, len(rates)) if rates[index] != rates[index - 1]]
    turns = [b for a, b in pairwise(steps) if (rates[a] > rates[a - 1]) != (rates[b] > rates[b - 1])]
    levels = [index for a, b in pairwise([0, *steps, len(rates)]) if b - a > 1 for index in (a, b)]
    peak = [rates.index(max(rates))] if rates else []
    corners = (*peak, *turns[-_RECENT:], *levels[-_RECENT:])
    return {index for corner in corners for index in range(max(0, corner - 2), min(len(rates), corner + 3))}


def _left_by(directory: ArmDirectory, number: int, resumed_from: int) -> Curve | None:
    """After a fallback to before its own checkpoint, it would be thin where it matters."""
    with suppress(DamagedRecordError, KeyError, TypeError, ValueError):
        record = directory.storage.read(directory.allocation(number).curve)
        if record and record["until"] <= resumed_from:
            return {update: Reading(loss, rate) for update, loss, rate in record["rows"]}
    return None


def _continued(curve: Curve, journal: Path, resumed_from: int) -> Curve | None:
    """With one more allocation's reports, in place of those that it redid. None if it has none."""
    start, rows = 0, Curve()
    for entry, _ in read_journal(journal):
        match entry:
            case entries.UpdateEntry() if entry.update > start and not entry.inferred:
                known, metrics = rows.get(entry.update, Reading()), entry.metrics
                rows[entry.update] = Reading(
                    _number(metrics.get("loss", known.loss)), _number(metrics.get("lr", known.lr))
                )
                if len(rows) >= _THIN_AT:
                    rows = thinned(rows, resumed_from)
            case entries.ResumedEntry():
                start = entry.update
            case entries.DistrustedEntry():
                rows = {update: row for update, row in rows.items() if update <= entry.update}
                break
    if not rows:
        return None
    whole = {**{update: row for update, row in curve.items() if update <= start}, **rows}
    return thinned(whole, resumed_from)


def _logged_by_a_trainer(checkpoint: Path) -> Curve:
    """For a run from elsewhere. Its losses are averages, which single updates cannot be held against."""
    try:
        logged = json.loads((checkpoint / "trainer_state.json").read_bytes())["log_history"]
        return {int(row["step"]): Reading(lr=float(row["learning_rate"])) for row in logged if "learning_rate" in row}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _number(value: Any) -> float | None:
    return None if isinstance(value, str) else value
