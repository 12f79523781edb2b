"""What `results` shows of one arm: each metric's last value, at whichever update that was reported."""

import re
from collections.abc import Sequence
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from orchestrator.model.arm import ArmSpec
from orchestrator.store.buckets import WIDTHS
from orchestrator.store.tables import AllocationRow, ArmRow, AttemptRow, BucketRow, UpdateRow
from trainonce.hashing import hash_json


def results_of(session: Session, arm: ArmRow, spec: ArmSpec) -> dict[str, Any]:
    best, seed = spec.checkpoints.best, spec.params.get("seed")
    facts = {"metrics": _last_values(session, arm.attempts[-1]), "setting": _setting(spec), "best": best and dict(best)}
    # In the arm's row, its own seed hides a param of that name.
    return {**facts, "hidden": {"seed": seed}} if isinstance(seed, int) else facts


def _setting(spec: ArmSpec) -> str:
    """Equal for arms that differ only in their seeds."""
    science = {**spec.science, "seed": None, "from": spec.branch and [spec.branch.named, spec.branch.update]}
    return hash_json(re.sub(r"-s[0-9]+$", "", spec.name) if spec.outline else [science, spec.grid])[:16]


def _last_values(session: Session, attempt: AttemptRow) -> dict[str, Any]:
    """An evaluation's figure beats one of the same name that the script has reported since."""
    values: dict[str, Any] = {}
    for evaluation in sorted((each for each in attempt.evaluations if each.counts), key=lambda each: each.of_update):
        values |= evaluation.metrics
    missing = set(attempt.metric_names) - values.keys()
    for row in reversed(attempt.allocations):
        last = min(n for n in (row.last_update or 0, row.counts_until) if n is not None)
        if missing and row.first_update and row.first_update <= last:
            _search(session, row, last, last, (), missing, values)
            _search(session, row, row.first_update, last - 1, WIDTHS, missing, values)
    return dict(sorted(values.items()))


def _search(
    session: Session,
    row: AllocationRow,
    first: int,
    last: int,
    widths: Sequence[int],
    missing: set[str],
    values: dict[str, Any],
) -> None:
    """Backwards, and only into the buckets that have a missing metric."""
    if not missing or first > last:
        return
    if not widths:
        query = select(UpdateRow.metrics).where(
            UpdateRow.allocation_id == row.id, UpdateRow.number.between(first, last)
        )
        for metrics in session.scalars(query.order_by(UpdateRow.number.desc())):
            found = {name: metrics[name] for name in missing if metrics.get(name) is not None}
            values.update(found)
            missing.difference_update(found)
        return
    width = widths[-1]
    place = (
        BucketRow.allocation_id == row.id,
        BucketRow.width == width,
        BucketRow.number.between(first // width, last // width),
    )
    buckets = session.execute(select(BucketRow.number, BucketRow.stats).where(*place).order_by(BucketRow.number.desc()))
    for number, stats in buckets.all():
        if not missing.isdisjoint(stats):
            start = number * width
            _search(session, row, max(first, start), min(last, start + width - 1), widths[:-1], missing, values)
