"""Many arms at a glance. The database searches, sorts and sums, so the cost hardly grows with their number."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Double, Select, case, cast, false, func, or_, select
from sqlalchemy.orm import Session, contains_eager

from orchestrator.errors import NotFoundError
from orchestrator.model.records import State
from orchestrator.schemas.bodies import Search
from orchestrator.schemas.views import ArmSummary, CampaignDetail, CampaignSummary, ComparedArm, Overview
from orchestrator.service.context import Context
from orchestrator.store.queries import storable, summary
from orchestrator.store.selection import leaves
from orchestrator.store.tables import AllocationRow, ArmRow, AttemptRow, CampaignRow

_MOVING = ArmRow.state.in_([state.value for state in State if state.moving])
_NEEDS_SOMEONE = ArmRow.next_step.is_not(None)
_PROGRESS = case(
    (ArmRow.state == State.COMPLETED.value, 1.0),
    (ArmRow.until > ArmRow.last_update, cast(ArmRow.last_update, Double) / ArmRow.until),
    (ArmRow.until.is_not(None), 1.0),
    else_=0.0,
)
_LEFT = case(
    (_MOVING & (ArmRow.until >= ArmRow.last_update), (ArmRow.until - ArmRow.last_update) * ArmRow.seconds_per_update)
)
_URGENCY = case(
    (ArmRow.state.in_(["running", "stopping"]), 0),
    (ArmRow.state == "queued", 1),
    (_NEEDS_SOMEONE, 2),
    (ArmRow.state == "held", 4),
    else_=3,
)
_ABSENT = object()


@dataclass(frozen=True)
class Statistics:
    """The figures that monitoring asks for."""

    states: dict[str, int]
    needing_attention: int
    outcomes: dict[str, int]
    gpu_seconds: dict[str, float]  # by campaign
    running: list[ArmSummary]


def overview(context: Context, search: Search) -> Overview:
    with context.database.read() as session:
        return _overview(session, search, context.clock.now())


def campaign(context: Context, name: str, search: Search) -> CampaignDetail:
    with context.database.read() as session:
        return _campaign_detail(session, name, search, context.clock.now())


def statistics(context: Context) -> Statistics:
    with context.database.read() as session:
        return _statistics(session, context.clock.now())


def _overview(session: Session, search: Search, now: float) -> Overview:
    wanted = _conditions(search)
    states = session.execute(
        select(ArmRow.state, func.count(), func.count(ArmRow.next_step)).where(~ArmRow.archived).group_by(ArmRow.state)
    ).all()
    searched = (
        [ArmRow.campaign_id.in_(_arms(ArmRow.campaign_id).where(*wanted))] if search.search or search.state else []
    )
    campaigns = _campaigns(session, [*searched, *([] if search.archived else [~ArmRow.archived])], now)
    newest = _rows().where(*wanted, _NEEDS_SOMEONE).order_by(ArmRow.changed_at.desc(), ArmRow.id).limit(search.limit)
    return Overview(
        states={State(state): count for state, count, _ in states},
        needing_attention=sum(count for *_, count in states),
        attention=[summary(arm, now) for arm in session.scalars(newest)],
        campaigns=_sorted(campaigns, search)[: search.limit],
        arms=[summary(arm, now) for arm in session.scalars(_listing(wanted, search, now))],
        matching={
            "attention": _count(session, [*wanted, _NEEDS_SOMEONE]),
            "campaigns": len(campaigns),
            "arms": _count(session, wanted),
        },
    )


def _campaign_detail(session: Session, name: str, search: Search, now: float) -> CampaignDetail:
    own = [CampaignRow.name == name if storable(name) else false()]
    found = _campaigns(session, own, now)
    if not found:
        raise NotFoundError(f"There is no campaign {name!r}. The overview lists them.")
    every = select(ArmRow.id, ArmRow.params).join(CampaignRow).where(*own)
    params = {arm_id: leaves(each) for arm_id, each in session.execute(every)}
    first = next(iter(params.values()))
    names = dict.fromkeys(key for each in params.values() for key in each)
    differing = [
        key for key in names if any(each.get(key, _ABSENT) != first.get(key, _ABSENT) for each in params.values())
    ]
    wanted = [*own, *_conditions(search)]
    arms = session.scalars(_listing(wanted, search, now)).all()
    reported = session.scalars(select(AttemptRow.metric_names).where(AttemptRow.arm_id.in_([arm.id for arm in arms])))
    return CampaignDetail(
        summary=found[0],
        params=differing,
        shared={key: value for key, value in first.items() if key not in differing},
        metric_names=sorted({metric for each in reported for metric in each}),
        arms=[
            ComparedArm(
                **dict(summary(arm, now)), params={k: v for k, v in params.get(arm.id, {}).items() if k in differing}
            )
            for arm in arms
        ],
        matching=_count(session, wanted),
    )


def gpu_seconds(now: float) -> ColumnElement[float]:
    return ArmRow.gpu_seconds + ArmRow.gpus * (now - ArmRow.changed_at)


def _arms(*columns: Any) -> Select[Any]:
    return select(*columns).select_from(ArmRow).join(CampaignRow).correlate(None)


def _rows() -> Select[Any]:
    return _arms(ArmRow).options(contains_eager(ArmRow.campaign))


def _count(session: Session, conditions: list[ColumnElement[bool]]) -> int:
    return int(session.scalars(_arms(func.count()).where(*conditions)).one())


def _conditions(search: Search) -> list[ColumnElement[bool]]:
    conditions: list[ColumnElement[bool]] = [] if search.archived else [~ArmRow.archived]
    for word in search.search.split()[:10]:
        texts = (CampaignRow.name + "/" + ArmRow.name, ArmRow.reason, ArmRow.after_reason)
        by_job = ArmRow.id.in_(select(AttemptRow.arm_id).join(AllocationRow).where(AllocationRow.job_id == word))
        conditions.append(
            or_(*(text.icontains(word, autoescape=True) for text in texts), by_job) if storable(word) else false()
        )
    if search.state:
        conditions.append(_NEEDS_SOMEONE if search.state == "attention" else ArmRow.state == search.state.value)
    return conditions


def _listing(conditions: list[ColumnElement[bool]], search: Search, now: float) -> Select[Any]:
    keys: dict[str, tuple[Any, ...]] = {
        # Arms that are training keep their places, though each changes all the time.
        "activity": (_URGENCY, case((_MOVING, ArmRow.id), else_=-ArmRow.changed_at)),
        "name": (CampaignRow.name, ArmRow.name),
        "progress": (-_PROGRESS,),
        "loss": (ArmRow.loss,),
        "left": (_LEFT,),
        "gpu_hours": (-gpu_seconds(now),),
    }
    order = ((key.desc() if search.reverse else key.asc()).nulls_last() for key in keys[search.sort])
    return _rows().where(*conditions).order_by(*order, ArmRow.id).limit(search.limit)


def _campaigns(session: Session, conditions: list[ColumnElement[bool]], now: float) -> list[CampaignSummary]:
    sums = (
        func.count(ArmRow.next_step),
        func.sum(_PROGRESS),
        func.sum(gpu_seconds(now)),
        func.max(_LEFT),
        func.count(_LEFT),
        func.max(ArmRow.changed_at),
    )
    groups: dict[str, list[Any]] = defaultdict(list)
    for row in session.execute(
        _arms(CampaignRow.name, ArmRow.state, func.count(), *sums)
        .where(*conditions)
        .group_by(CampaignRow.name, ArmRow.state)
    ):
        groups[row[0]].append(row[1:])
    place = (
        func.row_number()
        .over(partition_by=ArmRow.campaign_id, order_by=(ArmRow.updated_at.desc(), ArmRow.id))
        .label("place")
    )
    ranked = _arms(CampaignRow.name, ArmRow.loss, place).where(*conditions, ArmRow.loss.is_not(None)).subquery()
    losses = dict(session.execute(select(ranked.c.name, ranked.c.loss).where(ranked.c.place == 1)).all())
    summaries = []
    for name, rows in groups.items():
        states, counts, attention, progress, seconds, left, estimated, changed = zip(*rows, strict=True)
        moving = sum(count for state, count in zip(states, counts, strict=True) if State(state).moving)
        fields = {
            "name": name,
            "arms": sum(counts),
            "states": dict(zip(states, counts, strict=True)),
            "attention": sum(attention),
            "progress": sum(progress) / sum(counts),
            "loss": losses.get(name),
            "seconds_left": max((each for each in left if each is not None), default=None),
            "left_is_a_minimum": State.QUEUED in states or moving > sum(estimated),
            "gpu_hours": round(sum(seconds) / 3600, 3),
            "changed_at": max(changed),
        }
        summaries.append(CampaignSummary.model_validate(fields))
    return summaries


def _sorted(campaigns: list[CampaignSummary], search: Search) -> list[CampaignSummary]:
    def key(each: CampaignSummary) -> Any:
        moving = any(state.moving for state in each.states)
        return {
            "activity": (State.RUNNING not in each.states, not moving, 0 if moving else -each.changed_at.timestamp()),
            "name": each.name,
            "progress": -each.progress,
            "loss": each.loss,
            "left": each.seconds_left,
            "gpu_hours": -each.gpu_hours,
        }[search.sort]

    campaigns = sorted(campaigns, key=lambda each: each.name)
    known = sorted((each for each in campaigns if key(each) is not None), key=key, reverse=search.reverse)
    return known + [each for each in campaigns if key(each) is None]


def _statistics(session: Session, now: float) -> Statistics:
    outcomes = select(AllocationRow.outcome, func.count()).group_by(AllocationRow.outcome)
    used = select(CampaignRow.name, func.sum(gpu_seconds(now))).join(ArmRow).group_by(CampaignRow.name)
    return Statistics(
        states=dict(session.execute(select(ArmRow.state, func.count()).group_by(ArmRow.state)).all()),
        needing_attention=session.scalars(select(func.count(ArmRow.next_step))).one(),
        outcomes={outcome: count for outcome, count in session.execute(outcomes) if outcome},
        gpu_seconds=dict(session.execute(used).all()),
        running=[summary(arm, now) for arm in session.scalars(select(ArmRow).where(ArmRow.state == "running"))],
    )
