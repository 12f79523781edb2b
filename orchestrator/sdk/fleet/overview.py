"""The overview and the statistics of all clusters, as one installation would give them had it all the arms."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from orchestrator.model.records import State
from orchestrator.schemas.filters import Search
from orchestrator.schemas.shares import OverviewShare, Statistics
from orchestrator.schemas.views import ArmSummary, CampaignSummary, Overview
from orchestrator.sdk.fleet.gathering import Recalled, gather
from orchestrator.sdk.fleet.roster import Roster
from orchestrator.sdk.fleet.survey import Surveyor
from orchestrator.service.reports.overview import in_order
from orchestrator.service.reports.shares import matching

KeyT = TypeVar("KeyT")
Dated = tuple[CampaignSummary, float]  # with the time of its `loss`


def overview(roster: Roster, surveyor: Surveyor, search: Search) -> Overview:
    gathered = gather(roster, surveyor, lambda station, left_out: station.overview_share(search, left_out))
    by_member = gathered.shares | {member: _as_recalled(arms, search) for member, arms in gathered.recalled.items()}
    members = [member for member in roster.chosen if member in by_member]
    shares, parts = [by_member[m] for m in members], {m: by_member[m].overview for m in members}
    found, pieces = {name for share in shares for name in share.found}, defaultdict(list)
    for share in shares:
        for each in (each for each in share.overview.campaigns if each.name in found):
            pieces[each.name].append((each, share.trained_at.get(each.name, 0.0)))
    arms = [gathered.placed(arm, member) for member, part in parts.items() for arm in part.arms]
    needy = [gathered.placed(arm, member) for member, part in parts.items() for arm in part.attention]
    counts = _summed(part.matching for part in parts.values())
    return Overview(
        states=_summed(part.states for part in parts.values()),
        needing_attention=sum(part.needing_attention for part in parts.values()),
        archived=sum(part.archived for part in parts.values()),
        attention=sorted(needy, key=lambda arm: arm.changed_at, reverse=True)[: search.limit],
        campaigns=in_order([joined(each)[0] for each in pieces.values()], search)[: search.limit],
        arms=arms_in_order(arms, search)[: search.limit],
        matching={"attention": counts.get("attention", 0), "campaigns": len(pieces), "arms": counts.get("arms", 0)},
    )


def statistics(roster: Roster, surveyor: Surveyor) -> Statistics:
    """A cluster out of reach keeps its last figures, or the counters would fall."""
    gathered = gather(roster, surveyor, lambda station, left_out: station.statistics_share(left_out))
    for member, share in gathered.shares.items():
        if member.remote:
            member.memory.set("outcomes", share.outcomes)
    shares = [*gathered.shares.values()]
    for member, recalled in gathered.recalled.items():
        arms = [arm for arm, _ in recalled]
        shares.append(
            Statistics(
                states=Counter(arm.state.value for arm in arms),
                needing_attention=sum(bool(arm.next_step) for arm in arms),
                outcomes=member.memory.get("outcomes") or {},
                gpu_seconds=_summed({arm.campaign: arm.gpu_hours * 3600} for arm in arms),
                running=[arm for arm in arms if arm.state is State.RUNNING],
            )
        )
    return Statistics(
        states=_summed(each.states for each in shares),
        needing_attention=sum(each.needing_attention for each in shares),
        outcomes=_summed(each.outcomes for each in shares),
        gpu_seconds=_summed(each.gpu_seconds for each in shares),
        running=[*{arm.full_name: arm for each in shares for arm in each.running}.values()],
    )


def joined(pieces: Sequence[Dated]) -> Dated:
    parts, arms = [part for part, _ in pieces], sum(part.arms for part, _ in pieces)
    newest, trained_at = max(pieces, key=lambda each: (each[0].loss is not None, each[1]))
    whole = CampaignSummary(
        name=newest.name,
        arms=arms,
        states=_summed(part.states for part in parts),
        attention=sum(part.attention for part in parts),
        progress=sum(part.progress * part.arms for part in parts) / arms,
        loss=newest.loss,
        seconds_left=max((part.seconds_left for part in parts if part.seconds_left is not None), default=None),
        left_is_a_minimum=any(part.left_is_a_minimum for part in parts),
        gpu_hours=round(sum(part.gpu_hours for part in parts), 3),
        changed_at=max(part.changed_at for part in parts),
    )
    return whole, trained_at


def on_its_own(arm: ArmSummary) -> Dated:
    """As a campaign of one arm."""
    summary = CampaignSummary(
        name=arm.campaign,
        arms=1,
        states={arm.state: 1},
        attention=bool(arm.next_step),
        progress=_progress(arm),
        loss=_loss(arm),
        seconds_left=arm.seconds_left,
        left_is_a_minimum=arm.state is State.QUEUED or (arm.state.moving and arm.seconds_left is None),
        gpu_hours=arm.gpu_hours,
        changed_at=arm.changed_at,
    )
    return summary, arm.updated_at.timestamp() if arm.updated_at else 0.0


def arms_in_order(arms: Sequence[ArmSummary], search: Search) -> list[ArmSummary]:
    """As the database sorts them. Equals stay as they are, so arms that are training keep their places."""

    def key(arm: ArmSummary) -> Any:
        return {
            "activity": (_urgency(arm), 0 if arm.state.moving else -arm.changed_at.timestamp()),
            "name": (arm.campaign, arm.name),
            "progress": -_progress(arm),
            "loss": _loss(arm),
            "left": arm.seconds_left,
            "gpu_hours": -arm.gpu_hours,
        }[search.sort]

    known = sorted((arm for arm in arms if key(arm) is not None), key=key, reverse=search.reverse)
    return known + [arm for arm in arms if key(arm) is None]


def found_among(recalled: Recalled, search: Search) -> list[ArmSummary]:
    return matching([(arm, {**result.params, "seed": result.seed}) for arm, (result, _) in recalled], search)


def _as_recalled(recalled: Recalled, search: Search) -> OverviewShare:
    arms, found = [arm for arm, _ in recalled], found_among(recalled, search)
    needy, pieces = [arm for arm in found if arm.next_step], defaultdict(list)
    for arm in (arm for arm in arms if search.archived or not arm.archived):
        pieces[arm.campaign].append(on_its_own(arm))
    campaigns = [*map(joined, pieces.values())]
    part = Overview(
        states=Counter(arm.state for arm in arms if not arm.archived),
        needing_attention=sum(bool(arm.next_step) for arm in arms if not arm.archived),
        archived=sum(arm.archived for arm in arms),
        attention=needy,
        campaigns=[each for each, _ in campaigns],
        arms=found,
        matching={"attention": len(needy), "arms": len(found)},
    )
    return OverviewShare(part, [arm.campaign for arm in found], {each.name: time for each, time in campaigns})


def _summed(counts: Iterable[Mapping[KeyT, Any]]) -> dict[KeyT, Any]:
    total = Counter[KeyT]()
    for each in counts:
        total.update(each)
    return dict(total)


def _urgency(arm: ArmSummary) -> int:
    if arm.state.moving:
        return int(arm.state is State.QUEUED)
    return 2 if arm.next_step else 4 if arm.state is State.HELD else 3


def _progress(arm: ArmSummary) -> float:
    return 1.0 if arm.state is State.COMPLETED else min(1.0, arm.update / arm.until) if arm.until else 0.0


def _loss(arm: ArmSummary) -> float | None:
    return loss if isinstance(loss := arm.metrics.get("loss"), float) else None
