"""Many arms at a glance. The database searches, sorts and sums, so the cost hardly grows with their number."""

from collections import defaultdict
from typing import Any

from sqlalchemy import ColumnElement, Double, Select, case, cast, false, func, or_, select
from sqlalchemy.orm import Session, contains_eager

from orchestrator.errors import NotFoundError
from orchestrator.model.placeholders import flatten
from orchestrator.model.records import State
from orchestrator.schemas.bodies import Search
from orchestrator.schemas.reports import CampaignDetail, CampaignSummary, ComparedArm, Overview
from orchestrator.service.queries import summary
from orchestrator.store.lookup import storable
from orchestrator.store.models import Allocation, Arm, Attempt, Campaign

_MOVING = Arm.state.in_([state.value for state in State if state.moving])
_NEEDS_SOMEONE = Arm.next_step.is_not(None)
_PROGRESS = case(
    (Arm.state == State.COMPLETED.value, 1.0),
    (Arm.until > Arm.last_update, cast(Arm.last_update, Double) / Arm.until),
    (Arm.until.is_not(None), 1.0),
    else_=0.0,
)
_LEFT = case((_MOVING & (Arm.until >= Arm.last_update), (Arm.until - Arm.last_update) * Arm.seconds_per_update))
_URGENCY = case(
    (Arm.state.in_(["running", "stopping"]), 0),
    (Arm.state == "queued", 1),
    (_NEEDS_SOMEONE, 2),
    (Arm.state == "held", 4),
    else_=3,
)
_ABSENT = object()


def overview(session: Session, search: Search, now: float) -> Overview:
    wanted = _conditions(search)
    states = session.execute(select(Arm.state, func.count(), func.count(Arm.next_step)).group_by(Arm.state)).all()
    campaigns = _campaigns(session, [Arm.campaign_id.in_(_arms(Arm.campaign_id).where(*wanted))] if wanted else [], now)
    newest = _rows().where(*wanted, _NEEDS_SOMEONE).order_by(Arm.changed_at.desc(), Arm.id).limit(search.limit)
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


def campaign_detail(session: Session, name: str, search: Search, now: float) -> CampaignDetail:
    own = [Campaign.name == name if storable(name) else false()]
    found = _campaigns(session, own, now)
    if not found:
        raise NotFoundError(f"There is no campaign {name!r}. The overview lists them.")
    every = select(Arm.id, Arm.params).join(Campaign).where(*own)
    params = {arm_id: _leaves(each) for arm_id, each in session.execute(every)}
    first = next(iter(params.values()))
    names = dict.fromkeys(key for each in params.values() for key in each)
    differing = [
        key for key in names if any(each.get(key, _ABSENT) != first.get(key, _ABSENT) for each in params.values())
    ]
    wanted = [*own, *_conditions(search)]
    arms = session.scalars(_listing(wanted, search, now)).all()
    reported = session.scalars(select(Attempt.metric_names).where(Attempt.arm_id.in_([arm.id for arm in arms])))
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
    return Arm.gpu_seconds + Arm.gpus * (now - Arm.changed_at)


def _arms(*columns: Any) -> Select[Any]:
    return select(*columns).select_from(Arm).join(Campaign).correlate(None)


def _rows() -> Select[Any]:
    return _arms(Arm).options(contains_eager(Arm.campaign))


def _count(session: Session, conditions: list[ColumnElement[bool]]) -> int:
    return int(session.scalars(_arms(func.count()).where(*conditions)).one())


def _conditions(search: Search) -> list[ColumnElement[bool]]:
    conditions: list[ColumnElement[bool]] = []
    for word in search.search.split()[:10]:
        texts = (Campaign.name + "/" + Arm.name, Arm.reason, Arm.after_reason)
        by_job = Arm.id.in_(select(Attempt.arm_id).join(Allocation).where(Allocation.job_id == word))
        conditions.append(
            or_(*(text.icontains(word, autoescape=True) for text in texts), by_job) if storable(word) else false()
        )
    if search.state:
        conditions.append(_NEEDS_SOMEONE if search.state == "attention" else Arm.state == search.state.value)
    return conditions


def _listing(conditions: list[ColumnElement[bool]], search: Search, now: float) -> Select[Any]:
    keys: dict[str, tuple[Any, ...]] = {
        # Arms that are training keep their places, though each changes all the time.
        "activity": (_URGENCY, case((_MOVING, Arm.id), else_=-Arm.changed_at)),
        "name": (Campaign.name, Arm.name),
        "progress": (-_PROGRESS,),
        "loss": (Arm.loss,),
        "left": (_LEFT,),
        "gpu_hours": (-gpu_seconds(now),),
    }
    order = ((key.desc() if search.reverse else key.asc()).nulls_last() for key in keys[search.sort])
    return _rows().where(*conditions).order_by(*order, Arm.id).limit(search.limit)


def _campaigns(session: Session, conditions: list[ColumnElement[bool]], now: float) -> list[CampaignSummary]:
    sums = (
        func.count(Arm.next_step),
        func.sum(_PROGRESS),
        func.sum(gpu_seconds(now)),
        func.max(_LEFT),
        func.count(_LEFT),
        func.max(Arm.changed_at),
    )
    groups: dict[str, list[Any]] = defaultdict(list)
    for row in session.execute(
        _arms(Campaign.name, Arm.state, func.count(), *sums).where(*conditions).group_by(Campaign.name, Arm.state)
    ):
        groups[row[0]].append(row[1:])
    place = (
        func.row_number().over(partition_by=Arm.campaign_id, order_by=(Arm.updated_at.desc(), Arm.id)).label("place")
    )
    ranked = _arms(Campaign.name, Arm.loss, place).where(*conditions, Arm.loss.is_not(None)).subquery()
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


def _leaves(params: dict[str, Any]) -> dict[str, Any]:
    return {name[1:]: value for name, value in flatten("", params) if not isinstance(value, dict)}
