"""From rows to views."""

from collections import namedtuple
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from orchestrator.errors import BadInputError, NotFoundError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.paths import ArmPaths
from orchestrator.model.records import State
from orchestrator.model.secrets import Masker, shown_env, shown_submit
from orchestrator.schemas.bodies import EventQuery, UpdateQuery
from orchestrator.schemas.views import (
    AfterView,
    AllocationView,
    ArmDetail,
    ArmSummary,
    AttemptView,
    CheckpointView,
    EventView,
    Page,
    UpdateView,
)
from orchestrator.service import curves
from orchestrator.store.lookup import storable
from orchestrator.store.models import Allocation, Arm, Attempt, Campaign, Event, Update

_WARNINGS = 10
_SUMMARY = (
    *("id", "name", "state", "reason", "last_update", "until", "metrics", "seconds_per_update", "after_state"),
    *("after_reason", "next_step", "gpu_seconds", "gpus", "updated_at", "changed_at", "active"),
)
_Summary = namedtuple("_Summary", _SUMMARY)  # type: ignore[misc]


def summaries(session: Session, condition: ColumnElement[bool], now: float) -> dict[int, ArmSummary]:
    """By id, in order. Plain rows, since the ORM's objects would take most of the time."""
    columns = (getattr(Arm, name) for name in _SUMMARY)
    rows = session.connection().execute(
        select(Campaign.name, *columns).join(Campaign).where(condition).order_by(Arm.id)
    )
    return {row[1]: summary(_Summary(*row[1:]), now, row[0]) for row in rows.all()}


def summary(arm: Any, now: float, campaign: str | None = None) -> ArmSummary:
    left = None
    if State(arm.state).moving and arm.until and arm.seconds_per_update:
        left = round(max(0, arm.until - arm.last_update) * arm.seconds_per_update, 1)
    return ArmSummary(
        campaign=campaign or arm.campaign.name,
        name=arm.name,
        state=State(arm.state),
        reason=arm.reason,
        update=arm.last_update,
        until=arm.until,
        metrics=arm.metrics,
        seconds_left=left,
        after=AfterView(state=State(arm.after_state), reason=arm.after_reason or "") if arm.after_state else None,
        next_step=arm.next_step,
        gpu_hours=round((arm.gpu_seconds + arm.gpus * (now - arm.changed_at)) / 3600, 3),
        updated_at=datetime.fromtimestamp(arm.updated_at, UTC) if arm.updated_at else None,
        changed_at=datetime.fromtimestamp(arm.changed_at, UTC),
        active=arm.active,
    )


def detail(session: Session, arm: Arm, now: float) -> ArmDetail:
    spec = ArmSpec.model_validate(arm.spec)
    attempt, mask = arm.attempts[-1], Masker([spec])
    warned = (Event.arm_id == arm.id, Event.attempt == attempt.number, Event.kind == "warning")
    newest = select(Event.message).where(*warned).group_by(Event.message).order_by(func.max(Event.id).desc())
    return ArmDetail(
        **dict(summary(arm, now)),
        id=arm.record["id"],
        campaign_id=arm.record["campaign_id"],
        digest=arm.digest,
        code_digest=spec.code_digest or None,
        duplicate_reason=arm.record["duplicate_reason"],
        directory=arm.directory,
        output=str(ArmPaths(spec.directory).attempt(attempt.number).output),
        submit=shown_submit(spec),
        cluster=spec.cluster,
        seed=spec.seed,
        params=mask.within(spec.params),
        command=mask.within(spec.command),
        env=shown_env(spec),
        logs=spec.processes,
        resources=mask.within(arm.spec["resources"]),
        attempts=[
            AttemptView(
                number=each.number,
                contract=mask.within(each.contract),
                metric_names=each.metric_names,
                allocations=[*map(_allocation, each.allocations)],
            )
            for each in arm.attempts
        ],
        checkpoints=[
            CheckpointView.model_validate({**_columns(row, "path", "status", "size", "problems"), "update": row.number})
            for row in attempt.checkpoints
        ],
        warnings=session.scalars(newest.limit(_WARNINGS)).all()[::-1],
    )


def attempt_of(arm: Arm, number: int | None) -> Attempt:
    if number and number > len(arm.attempts):
        raise NotFoundError(f"{arm.full_name} has no attempt {number}. `trainonce show` lists them.")
    return arm.attempts[(number or 0) - 1]


def updates(session: Session, arm: Arm, which: UpdateQuery, cursor: str | None, limit: int) -> Page[UpdateView]:
    attempt = attempt_of(arm, which.attempt)
    if which.points:
        return Page(items=curves.sampled_updates(session, attempt, which, which.points, redone=which.redone))
    after, rows = tuple(parse_cursor(cursor, 2)), list[tuple[Any, ...]]()
    # One allocation at a time, along its index: a page of a long run must not sort all of it.
    for row in sorted(attempt.allocations, key=lambda row: row.first_update or 0):
        kept = row.last_update if row.counts_until is None else row.counts_until
        first = max(which.first, after[0] + ((after[0], row.number) <= after))
        last = min(n for n in (row.last_update or 0, which.last, None if which.redone else kept) if n is not None)
        last = min(last, rows[limit][0]) if rows[limit:] else last
        if max(first, row.first_update or 0) <= last:
            query = select(Update.number, Update.time, Update.metrics).where(Update.allocation_id == row.id)
            found = session.execute(
                query.where(Update.number.between(first, last)).order_by(Update.number).limit(limit + 1)
            )
            rows += [(n, row.number, time, curves.only(which, metrics), n <= (kept or 0)) for n, time, metrics in found]
            rows.sort(key=lambda each: each[:2])
    items = [*map(curves.as_view, rows[:limit])]
    return Page(items=items, cursor=f"{items[-1].update}:{items[-1].allocation}" if rows[limit:] else None)


def events(session: Session, arm: Arm | None, which: EventQuery, cursor: str | None, limit: int) -> Page[EventView]:
    """Of one arm, or of all."""
    (after,) = parse_cursor(cursor, 1)
    wanted = [
        *([Event.arm_id == arm.id] if arm else []),
        *([Event.kind.in_([*filter(storable, which.kind)])] if which.kind else []),
    ]
    if which.tail and cursor is None:
        after = (
            session.scalar(select(Event.id).where(*wanted).order_by(Event.id.desc()).offset(which.tail).limit(1)) or 0
        )
    query = select(Event, Campaign.name + "/" + Arm.name).select_from(Event).join(Arm).join(Campaign)
    rows = session.execute(query.where(*wanted, Event.id > after).order_by(Event.id).limit(limit + 1)).all()
    names = [name for name in EventView.model_fields if name != "arm"]
    items = [EventView.model_validate({**_columns(row, *names), "arm": name}) for row, name in rows[:limit]]
    return Page(items=items, cursor=str(items[-1].id) if rows[limit:] else None)


def parse_cursor(cursor: str | None, size: int) -> Sequence[Any]:
    parts = cursor.split(":") if cursor else ["0"] * size
    if len(parts) != size or not all(part.isascii() and part.isdigit() and len(part) < 16 for part in parts):
        raise BadInputError(f"{cursor!r} is not a cursor. Take it from the Link header of the page before.")
    return [int(part) for part in parts]


def _allocation(row: Allocation) -> AllocationView:
    # A script with no hook may log only some of its updates.
    first = (row.resumed_from or 0) + 1 if row.first_update else None
    redone = 0
    if first and row.last_update and row.counts_until is not None:
        redone = max(0, row.last_update - max(row.counts_until, first - 1))
    names = (name for name in AllocationView.model_fields if name != "redone")
    return AllocationView.model_validate({**_columns(row, *names), "first_update": first, "redone": redone})


def _columns(row: object, *names: str) -> dict[str, Any]:
    return {name: getattr(row, name) for name in names}
