"""From rows to views."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import func, or_, select, tuple_
from sqlalchemy.orm import Session

from orchestrator.errors import BadInputError, NotFoundError
from orchestrator.rules.history import State
from orchestrator.service.views import (
    AfterView,
    AllocationView,
    ArmDetail,
    ArmSummary,
    AttemptView,
    CheckpointView,
    EventView,
    Page,
    UpdateQuery,
    UpdateView,
)
from orchestrator.spec.models import ArmSpec
from orchestrator.store.models import Allocation, Arm, Event, Update
from trainonce.layout import ArmPaths

_WARNINGS = 10


def summary(arm: Arm) -> ArmSummary:
    left = None
    if State(arm.state).moving and arm.until and arm.seconds_per_update:
        left = round(max(0, arm.until - arm.last_update) * arm.seconds_per_update, 1)
    return ArmSummary(
        campaign=arm.campaign.name,
        name=arm.name,
        state=State(arm.state),
        reason=arm.reason,
        update=arm.last_update,
        until=arm.until,
        metrics=arm.metrics,
        seconds_left=left,
        after=AfterView(state=State(arm.after_state), reason=arm.after_reason or "") if arm.after_state else None,
        active=arm.active,
    )


def detail(session: Session, arm: Arm) -> ArmDetail:
    spec = ArmSpec.model_validate(arm.spec)
    attempt = arm.attempts[-1]
    warned = (Event.arm_id == arm.id, Event.attempt == attempt.number, Event.kind == "warning")
    newest = select(Event.message).where(*warned).group_by(Event.message).order_by(func.max(Event.id).desc())
    return ArmDetail(
        **dict(summary(arm)),
        id=arm.record["id"],
        campaign_id=arm.campaign_id,
        digest=arm.digest,
        code_digest=spec.code_digest or None,
        duplicate_reason=arm.record["duplicate_reason"],
        directory=arm.directory,
        output=str(ArmPaths(spec.directory).attempt(attempt.number).output),
        cluster=spec.cluster,
        seed=spec.seed,
        params=spec.params,
        resources=arm.spec["resources"],
        attempts=[
            AttemptView(number=each.number, contract=each.contract, allocations=[*map(_allocation, each.allocations)])
            for each in arm.attempts
        ],
        checkpoints=[
            CheckpointView.model_validate({**_columns(row, "path", "status", "size", "problems"), "update": row.number})
            for row in attempt.checkpoints
        ],
        warnings=session.scalars(newest.limit(_WARNINGS)).all()[::-1],
    )


def updates(session: Session, arm: Arm, which: UpdateQuery, cursor: str | None, limit: int) -> Page[UpdateView]:
    if which.attempt and which.attempt > len(arm.attempts):
        raise NotFoundError(f"{arm.full_name} has no attempt {which.attempt}.")
    attempt = arm.attempts[(which.attempt or 0) - 1]
    counts = or_(Allocation.counts_until.is_(None), Update.number <= Allocation.counts_until)
    order = (Update.number, Allocation.number)
    query = select(*order, Update.time, Update.metrics, counts).join(Allocation)
    query = query.where(Allocation.attempt_id == attempt.id, tuple_(*order) > tuple_(*parse_cursor(cursor, 2)))
    rows = session.execute((query if which.redone else query.where(counts)).order_by(*order).limit(limit + 1)).all()
    names = ("update", "allocation", "time", "metrics", "counts")
    items = [UpdateView.model_validate(dict(zip(names, row, strict=True))) for row in rows[:limit]]
    return Page(items=items, cursor=f"{items[-1].update}:{items[-1].allocation}" if rows[limit:] else None)


def events(session: Session, arm: Arm, cursor: str | None, limit: int) -> Page[EventView]:
    (after,) = parse_cursor(cursor, 1)
    rows = session.scalars(
        select(Event).where(Event.arm_id == arm.id, Event.id > after).order_by(Event.id).limit(limit + 1)
    ).all()
    names = [name for name in EventView.model_fields if name != "arm"]
    items = [EventView.model_validate({**_columns(row, *names), "arm": arm.full_name}) for row in rows[:limit]]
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
