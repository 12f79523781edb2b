"""Many arms at a glance. The database sorts and sums, so the cost hardly grows with their number."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Double, Select, case, cast, func, select
from sqlalchemy.orm import Session, contains_eager

from orchestrator.errors import NotFoundError
from orchestrator.model.placeholders import leaves
from orchestrator.model.records import State
from orchestrator.schemas.filters import Search
from orchestrator.schemas.shares import Statistics
from orchestrator.schemas.views import CampaignDetail, CampaignSummary, ComparedArm, Overview
from orchestrator.service.context import Context
from orchestrator.store.queries import among, storable, summary
from orchestrator.store.search import search_ids
from orchestrator.store.tables import AllocationRow, ArmRow, AttemptRow, CampaignRow

_MOVING = ArmRow.state.in_([state.value for state in State if state.moving])
_PROGRESS = case(
    (ArmRow.state == State.COMPLETED.value, 1.0),
    (ArmRow.until > ArmRow.last_update, cast(ArmRow.last_update, Double) / ArmRow.until),
    (ArmRow.until.is_not(None), 1.0),
    else_=0.0,
)
_ABSENT = object()
Within = Sequence[ColumnElement[bool]]


def overview(context: Context, search: Search) -> Overview:
    with context.database.read() as session:
        found = overview_of(session, search, context.clock.now())
    found.campaigns = in_order(found.campaigns, search)[: search.limit]
    return found


def campaign(context: Context, name: str, search: Search) -> CampaignDetail:
    with context.database.read() as session:
        return _campaign_detail(session, name, search, context.clock.now())


def statistics(context: Context) -> Statistics:
    with context.database.read() as session:
        return statistics_of(session, context.clock.now())


def overview_of(session: Session, search: Search, now: float, within: Within = ()) -> Overview:
    """With all the campaigns that match, in no order."""
    wanted, needy = conditions(session, search, now, within), _needs_someone(now)
    counts = select(ArmRow.state, func.count(), func.count(case((needy, 1))))
    states = session.execute(counts.where(*within, ~ArmRow.archived).group_by(ArmRow.state)).all()
    searched = (
        [ArmRow.campaign_id.in_(_arms(ArmRow.campaign_id).where(*wanted))] if search.search or search.state else []
    )
    campaigns = campaigns_of(session, [*within, *searched, *([] if search.archived else [~ArmRow.archived])], now)
    newest = _rows().where(*wanted, needy).order_by(ArmRow.changed_at.desc(), ArmRow.id).limit(search.limit)
    return Overview(
        states={State(state): count for state, count, _ in states},
        needing_attention=sum(count for *_, count in states),
        archived=_count(session, [*within, ArmRow.archived.is_(True)]),
        attention=[summary(arm, now) for arm in session.scalars(newest)],
        campaigns=campaigns,
        arms=[summary(arm, now) for arm in session.scalars(_listing(wanted, search, now))],
        matching={
            "attention": _count(session, [*wanted, needy]),
            "campaigns": len(campaigns),
            "arms": _count(session, wanted),
        },
    )


def _campaign_detail(session: Session, name: str, search: Search, now: float) -> CampaignDetail:
    whole, own = summary_of(session, name, now), [CampaignRow.name == name]
    every = select(ArmRow.id, ArmRow.params).join(CampaignRow).where(*own).order_by(ArmRow.id)
    params = {arm_id: leaves(each) for arm_id, each in session.execute(every)}
    differing, shared = split_params([*params.values()])
    wanted = conditions(session, search, now, own)
    arms = session.scalars(_listing(wanted, search, now)).all()
    reported = session.scalars(select(AttemptRow.metric_names).where(AttemptRow.arm_id.in_([arm.id for arm in arms])))
    return CampaignDetail(
        summary=whole,
        params=differing,
        shared=shared,
        metric_names=sorted({metric for each in reported for metric in each}),
        arms=[
            ComparedArm(
                **dict(summary(arm, now)), params={k: v for k, v in params.get(arm.id, {}).items() if k in differing}
            )
            for arm in arms
        ],
        matching=_count(session, wanted),
    )


def summary_of(session: Session, campaign: str, now: float) -> CampaignSummary:
    found = campaigns_of(session, [CampaignRow.name == campaign], now) if storable(campaign) else []
    if not found:
        raise no_such_campaign(campaign)
    return found[0]


def no_such_campaign(campaign: str) -> NotFoundError:
    return NotFoundError(f"There is no campaign {campaign!r}. The overview lists them.")


def split_params(arms: Sequence[dict[str, Any]]) -> tuple[list[str], dict[str, Any]]:
    """The names of those that differ between the arms, and the values of those that do not."""
    first = arms[0] if arms else {}
    names = dict.fromkeys(key for each in arms for key in each)
    differing = [key for key in names if any(each.get(key, _ABSENT) != first.get(key, _ABSENT) for each in arms)]
    return differing, {key: value for key, value in first.items() if key not in differing}


def _is_silent(now: float) -> ColumnElement[bool]:
    return func.coalesce(ArmRow.silent_at, now) < now


def _needs_someone(now: float) -> ColumnElement[bool]:
    return ArmRow.next_step.is_not(None) | _is_silent(now)


def seconds_left(now: float) -> ColumnElement[float]:
    goes_on = _MOVING & (ArmRow.until >= ArmRow.last_update) & ~_is_silent(now)
    return case((goes_on, (ArmRow.until - ArmRow.last_update) * ArmRow.seconds_per_update))


def gpu_seconds(now: float) -> ColumnElement[float]:
    return ArmRow.gpu_seconds + ArmRow.gpus * (now - ArmRow.changed_at)


def _arms(*columns: Any) -> Select[Any]:
    return select(*columns).select_from(ArmRow).join(CampaignRow).correlate(None)


def _rows() -> Select[Any]:
    return _arms(ArmRow).options(contains_eager(ArmRow.campaign))


def _count(session: Session, wanted: list[ColumnElement[bool]]) -> int:
    return int(session.scalars(_arms(func.count()).where(*wanted)).one())


def conditions(session: Session, search: Search, now: float, within: Within = ()) -> list[ColumnElement[bool]]:
    wanted = [*within, *([] if search.archived else [~ArmRow.archived])]
    if search.state:
        wanted.append(_needs_someone(now) if search.state == "attention" else ArmRow.state == search.state.value)
    return [among(ArmRow.id, search_ids(session, search.search, wanted))] if search.search.strip() else wanted


def _listing(wanted: list[ColumnElement[bool]], search: Search, now: float) -> Select[Any]:
    urgency = case(
        (ArmRow.state.in_(["running", "stopping"]), 0),
        (ArmRow.state == "queued", 1),
        (_needs_someone(now), 2),
        (ArmRow.state == "held", 4),
        else_=3,
    )
    keys: dict[str, tuple[Any, ...]] = {
        # Arms that are training keep their places, though each changes all the time.
        "activity": (urgency, case((_MOVING, ArmRow.id), else_=-ArmRow.changed_at)),
        "name": (CampaignRow.name, ArmRow.name),
        "progress": (-_PROGRESS,),
        "loss": (ArmRow.loss,),
        "left": (seconds_left(now),),
        "gpu_hours": (-gpu_seconds(now),),
    }
    order = ((key.desc() if search.reverse else key.asc()).nulls_last() for key in keys[search.sort])
    return _rows().where(*wanted).order_by(*order, ArmRow.id).limit(search.limit)


def campaigns_of(session: Session, wanted: list[ColumnElement[bool]], now: float) -> list[CampaignSummary]:
    sums = (
        func.count(case((_needs_someone(now), 1))),
        func.sum(_PROGRESS),
        func.sum(gpu_seconds(now)),
        func.max(seconds_left(now)),
        func.count(seconds_left(now)),
        func.max(ArmRow.changed_at),
    )
    groups: dict[str, list[Any]] = defaultdict(list)
    for row in session.execute(
        _arms(CampaignRow.name, ArmRow.state, func.count(), *sums)
        .where(*wanted)
        .group_by(CampaignRow.name, ArmRow.state)
    ):
        groups[row[0]].append(row[1:])
    place = (
        func.row_number()
        .over(partition_by=ArmRow.campaign_id, order_by=(ArmRow.updated_at.desc(), ArmRow.id))
        .label("place")
    )
    ranked = _arms(CampaignRow.name, ArmRow.loss, place).where(*wanted, ArmRow.loss.is_not(None)).subquery()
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


def in_order(campaigns: list[CampaignSummary], search: Search) -> list[CampaignSummary]:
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


def statistics_of(session: Session, now: float, within: Within = ()) -> Statistics:
    outcomes = select(AllocationRow.outcome, func.count()).group_by(AllocationRow.outcome)
    outcomes = outcomes.join(AttemptRow).join(ArmRow).where(*within) if within else outcomes
    used = select(CampaignRow.name, func.sum(gpu_seconds(now))).join(ArmRow).where(*within).group_by(CampaignRow.name)
    states = select(ArmRow.state, func.count()).where(*within).group_by(ArmRow.state)
    return Statistics(
        states=dict(session.execute(states).all()),
        needing_attention=session.scalars(select(func.count()).where(*within, _needs_someone(now))).one(),
        outcomes={outcome: count for outcome, count in session.execute(outcomes) if outcome},
        gpu_seconds=dict(session.execute(used).all()),
        running=[summary(arm, now) for arm in session.scalars(select(ArmRow).where(ArmRow.state == "running"))],
    )
