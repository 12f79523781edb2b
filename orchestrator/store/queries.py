"""Finds arms by the names that people type, and turns rows into views."""

import re
import secrets
import socket
from collections import namedtuple
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, bindparam, func, or_, select
from sqlalchemy.orm import Session

from orchestrator.errors import BadInputError, NotFoundError, listed, suggest
from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import answers_to, composed
from orchestrator.model.paths import ArmPaths
from orchestrator.model.records import State
from orchestrator.model.secrets import Masker, shown_env, shown_submit
from orchestrator.schemas.filters import EventQuery
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.views import (
    AfterView,
    AllocationView,
    ArmDetail,
    ArmSummary,
    AttemptView,
    CheckpointView,
    EvaluationView,
    EventView,
    OriginView,
    Page,
)
from orchestrator.store.database import Database
from orchestrator.store.forecasts import expected
from orchestrator.store.shapes import shape_views
from orchestrator.store.tables import (
    AllocationRow,
    ArmRow,
    AttemptRow,
    CampaignRow,
    EvaluationRow,
    EventRow,
    InstallationRow,
)

_WARNINGS = 10
_WHEN_SILENT = "It reports no updates. Read its log. If it hangs, cancel it without waiting for a save, and resume."
_SUMMARY = (
    *("id", "name", "state", "reason", "last_update", "until", "metrics", "seconds_per_update", "after_state"),
    *("after_reason", "next_step", "gpu_seconds", "gpus", "updated_at", "changed_at", "active"),
    *("tags", "note", "archived", "evaluations", "setback", "heard_at", "silent_at"),
    *("scheduler_start", "forecast_from", "forecast_seconds"),
)
_Summary = namedtuple("_Summary", _SUMMARY)  # type: ignore[misc]
INSTALLATION_NAME = re.compile(r"[a-z0-9-]+-[0-9a-f]{10}")


def get_arm(session: Session, campaign: str, name: str) -> ArmRow:
    arms = _where(session, f"{campaign}{name}", CampaignRow.name == composed(campaign), ArmRow.name == composed(name))
    if not arms:
        raise _not_found(session, f"{campaign}/{name}")
    return arms[0]


def find_arms(session: Session, word: str) -> Sequence[ArmRow]:
    """By CAMPAIGN/ARM, campaign, short name or job id. A name may leave out its seed, and its grid's values."""
    campaign, _, name = composed(word).rpartition("/")
    within = [CampaignRow.name == campaign] if campaign else []
    if not campaign or not name:
        whole = _where(session, word, CampaignRow.name == (campaign or name))
        if whole:
            return whole
    arms = _where(session, word, *within, ArmRow.name == name)
    if not arms:
        alike = _where(session, word, *within, may_answer_to(name))
        arms = [arm for arm in alike if answers_to(name, arm.name, arm.family)]
    if len({arm.campaign_id for arm in arms}) > 1:
        raise BadInputError(
            f"{word} could be {listed([arm.full_name for arm in arms], joint=' or ')}. Give the full name."
        )
    if arms:
        return arms
    # Ids are reused, so the newest job with this one.
    owner = select(AttemptRow.arm_id).join(AllocationRow).where(AllocationRow.job_id == word)
    arms = _where(session, word, ArmRow.id == owner.order_by(AllocationRow.queued_at.desc()).limit(1).scalar_subquery())
    evaluated = select(AttemptRow.arm_id).join(EvaluationRow).where(EvaluationRow.job_id == word)
    if not (arms := arms or _where(session, word, ArmRow.id.in_(evaluated))[-1:]):
        raise _not_found(session, word)
    return arms


def may_answer_to(name: str) -> ColumnElement[bool]:
    return or_(ArmRow.name == name, ArmRow.name.startswith(f"{name}-", autoescape=True))


def among(column: Any, ids: Sequence[int]) -> ColumnElement[bool]:
    """There may be more than a statement can have parameters."""
    condition: ColumnElement[bool] = column.in_(bindparam(None, list(ids), expanding=True, literal_execute=True))
    return condition


def storable(text: str) -> bool:
    """No name has these characters, and the drivers raise on them."""
    return re.search("[\0\ud800-\udfff]", text) is None


def _where(session: Session, typed: str, *conditions: ColumnElement[bool]) -> Sequence[ArmRow]:
    if not storable(typed):
        return []
    return session.scalars(select(ArmRow).join(CampaignRow).where(*conditions).order_by(ArmRow.id)).all()


def _not_found(session: Session, word: str) -> NotFoundError:
    rows = session.execute(select(CampaignRow.name, ArmRow.name).join(ArmRow).order_by(ArmRow.id.desc()).limit(1000))
    names = {f"{campaign}/{name}" if "/" in word else part for campaign, name in rows for part in (campaign, name)}
    hint = suggest(word, names, "names") if names else "Nothing has been submitted yet."
    return NotFoundError(f"No arm, campaign or job is called {word!r}. {hint}")


def summaries(session: Session, arm_ids: Sequence[int], now: float) -> dict[int, ArmSummary]:
    """By id."""
    found: dict[int, ArmSummary] = {}
    for start in range(0, len(arm_ids), PAGE):
        found |= summaries_where(session, among(ArmRow.id, arm_ids[start : start + PAGE]), PAGE, now)
    return found


def summaries_where(session: Session, wanted: ColumnElement[bool], limit: int, now: float) -> dict[int, ArmSummary]:
    """From plain rows, since the ORM's objects would take most of the time."""
    query = select(CampaignRow.name, *(getattr(ArmRow, name) for name in _SUMMARY)).join(CampaignRow).where(wanted)
    rows = session.connection().execute(query.order_by(ArmRow.id).limit(limit)).all()
    return {row[1]: summary(_Summary._make(row[1:]), now, row[0]) for row in rows}


def summary(arm: Any, now: float, campaign: str | None = None) -> ArmSummary:
    state = State(arm.state)
    left, silent = None, round(now - arm.heard_at, 1) if arm.silent_at and now > arm.silent_at else None
    if arm.until and arm.seconds_per_update and state.moving and not silent:
        left = round(max(0, arm.until - arm.last_update) * arm.seconds_per_update, 1)
    return ArmSummary(
        campaign=campaign or arm.campaign.name,
        name=arm.name,
        state=state,
        reason=arm.reason,
        update=arm.last_update,
        until=arm.until,
        metrics=arm.metrics,
        seconds_left=left,
        after=AfterView(state=State(arm.after_state), reason=arm.after_reason or "") if arm.after_state else None,
        next_step=arm.next_step or (_WHEN_SILENT if silent else None),
        setback=arm.setback,
        silent_for=silent,
        gpu_hours=round((arm.gpu_seconds + arm.gpus * (now - arm.changed_at)) / 3600, 3),
        updated_at=datetime.fromtimestamp(arm.updated_at, UTC) if arm.updated_at else None,
        changed_at=datetime.fromtimestamp(arm.changed_at, UTC),
        active=arm.active,
        tags=arm.tags,
        note=arm.note,
        archived=arm.archived,
        evaluations=arm.evaluations,
        **(expected(arm, now) if (arm.forecast_from or arm.scheduler_start) and not silent else {}),
    )


def detail(session: Session, arm: ArmRow, now: float) -> ArmDetail:
    spec = ArmSpec.model_validate(arm.spec)
    attempt, mask = arm.attempts[-1], Masker([spec])
    warned = (EventRow.arm_id == arm.id, EventRow.attempt == attempt.number, EventRow.kind == "warning")
    newest = select(EventRow.message).where(*warned).group_by(EventRow.message).order_by(func.max(EventRow.id).desc())
    turns = [*turns_in_the_queue(arm, now)]
    waits = {turn.row.id: turn.waited for turn in turns if not turn.row.in_place}
    return ArmDetail(
        **{key: value for key, value in summary(arm, now) if key != "cluster"},
        id=arm.record["id"],
        campaign_id=arm.record["campaign_id"],
        digest=arm.digest,
        code_digest=spec.code_digest or None,
        duplicate_reason=arm.record["duplicate_reason"],
        directory=arm.directory,
        output=str(ArmPaths(spec.directory).attempt(attempt.number).output),
        submit=shown_submit(spec),
        cluster=spec.cluster,
        origin=OriginView(arm=spec.branch.parent, update=spec.branch.update) if spec.branch else None,
        max_gpu_hours=spec.policy.max_gpu_hours,
        queued_seconds=round(sum(turn.waited for turn in turns if turn.counts), 3),
        queued_ahead_seconds=round(sum(turn.ahead for turn in turns if turn.counts), 3),
        seed=spec.seed,
        params=mask.within(spec.params),
        command=mask.within(spec.command),
        env=shown_env(spec),
        logs=max(map(spec.processes_in, spec.resources.shapes)),
        resources=mask.within(arm.spec["resources"]),
        shapes=shape_views(arm, spec.resources, mask),
        attempts=[
            AttemptView(
                number=each.number,
                contract=mask.within(each.contract),
                metric_names=each.metric_names,
                allocations=[_allocation(row, waits.get(row.id), now) for row in each.allocations],
                evaluations=[*map(_evaluation, sorted(each.evaluations, key=lambda row: row.of_update))],
            )
            for each in arm.attempts
        ],
        checkpoints=[
            CheckpointView.model_validate({**_columns(row, "path", "status", "size", "problems"), "update": row.number})
            for row in attempt.checkpoints
        ],
        warnings=session.scalars(newest.limit(_WARNINGS)).all()[::-1],
    )


class Turn(NamedTuple):
    attempt: AttemptRow
    row: AllocationRow
    waited: float  # for nodes
    ahead: float  # the part of that during which an earlier job ran
    counts: bool  # of jobs that wait side by side, only one does


def turns_in_the_queue(arm: ArmRow, now: float) -> Iterator[Turn]:
    """The allocations that ran, in the order of their starts, and then those that still wait."""
    free_at = 0.0
    for attempt in arm.attempts:
        for row in sorted((row for row in attempt.allocations if row.started_at), key=lambda row: row.started_at or 0):
            start, since = row.started_at or now, row.eligible_at or max(row.queued_at, free_at)
            since = start if row.in_place else min(since, start)
            yield Turn(attempt, row, start - since, max(0.0, min(free_at, start) - since), not row.stood_aside)
            free_at = free_at if row.stood_aside else max(free_at, row.ended_at or now)
        waiting = (row for row in attempt.allocations if not (row.started_at or row.outcome))
        for place, row in enumerate(sorted(waiting, key=lambda row: row.eligible_at or now)):
            since = min(row.eligible_at or now, now)
            yield Turn(attempt, row, now - since, max(0.0, min(free_at, now) - since), place == 0)


def attempt_of(arm: ArmRow, number: int | None) -> AttemptRow:
    if number and number > len(arm.attempts):
        raise NotFoundError(f"{arm.full_name} has no attempt {number}. `trainonce show` lists them.")
    return arm.attempts[(number or 0) - 1]


def events(session: Session, arm: ArmRow | None, which: EventQuery, cursor: str | None, limit: int) -> Page[EventView]:
    """Of one arm, or of all."""
    (after,) = parse_cursor(cursor, 1)
    wanted = [
        *([EventRow.arm_id == arm.id] if arm else []),
        *([EventRow.kind.in_([*filter(storable, which.kind)])] if which.kind else []),
    ]
    if which.tail and cursor is None:
        after = (
            session.scalar(select(EventRow.id).where(*wanted).order_by(EventRow.id.desc()).offset(which.tail).limit(1))
            or 0
        )
    query = select(EventRow, CampaignRow.name + "/" + ArmRow.name).select_from(EventRow).join(ArmRow).join(CampaignRow)
    rows = session.execute(query.where(*wanted, EventRow.id > after).order_by(EventRow.id).limit(limit + 1)).all()
    names = [name for name in EventView.model_fields if name != "arm"]
    items = [EventView.model_validate({**_columns(row, *names), "arm": name}) for row, name in rows[:limit]]
    return Page(items=items, cursor=str(items[-1].id) if rows[limit:] else None)


def parse_cursor(cursor: str | None, size: int) -> Sequence[Any]:
    parts = cursor.split(":") if cursor else ["0"] * size
    if len(parts) != size or not all(part.isascii() and part.isdigit() and len(part) < 16 for part in parts):
        raise BadInputError(f"{cursor!r} is not a cursor. Take it from the Link header of the page before.")
    return [int(part) for part in parts]


def _allocation(row: AllocationRow, waited: float | None, now: float) -> AllocationView:
    # A script with no hook may log only some of its updates.
    first = (row.resumed_from or 0) + 1 if row.first_update else None
    redone = 0
    if first and row.last_update and row.counts_until is not None:
        redone = max(0, row.last_update - max(row.counts_until, first - 1))
    ran = row.started_at and max(0.0, (row.ended_at or now) - row.started_at)
    derived = {"first_update": first, "redone": redone, "waited": waited, "ran": ran, "differs": row.differs or {}}
    names = (name for name in AllocationView.model_fields if name not in derived)
    return AllocationView.model_validate({**_columns(row, *names), **derived})


def _evaluation(row: EvaluationRow) -> EvaluationView:
    names = (name for name in EvaluationView.model_fields if name != "update")
    return EvaluationView.model_validate({**_columns(row, *names), "update": row.of_update})


def _columns(row: object, *names: str) -> dict[str, Any]:
    return {name: getattr(row, name) for name in names}


def installation_name(database: Database) -> str:
    """By which bundles and receipts know this installation. It lies in the database, which owns the arms."""
    with database.read() as session:
        if row := session.get(InstallationRow, 1):
            return row.name
    host = re.sub(r"[^a-z0-9]+", "-", socket.gethostname().partition(".")[0].lower())[:20].strip("-") or "host"
    with database.write() as session:
        row = session.get(InstallationRow, 1) or InstallationRow(number=1, name=f"{host}-{secrets.token_hex(5)}")
        session.add(row)
        return row.name
