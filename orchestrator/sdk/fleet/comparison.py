"""A campaign whose arms are on several clusters, and two arms that are."""

import heapq
from collections.abc import Callable, Sequence
from typing import TypeVar

from orchestrator.errors import UnreachableError, listed
from orchestrator.model.placeholders import leaves
from orchestrator.schemas.comparison import CampaignComparison, ComparisonQuery
from orchestrator.schemas.differences import ArmDifferences
from orchestrator.schemas.filters import Search
from orchestrator.schemas.shares import Design, Entrant, Lineup
from orchestrator.schemas.sketches import ArmVersion, Figures, Tracing
from orchestrator.schemas.station import Station
from orchestrator.schemas.views import ArmSummary, CampaignDetail, ComparedArm
from orchestrator.sdk.fleet.gathering import Gathered, Recalled, gather
from orchestrator.sdk.fleet.overview import arms_in_order, found_among, joined, on_its_own
from orchestrator.sdk.fleet.roster import Member, Roster
from orchestrator.sdk.fleet.survey import Surveyor
from orchestrator.service.reports.comparison import compare_from
from orchestrator.service.reports.differences import differences_apart, split_name
from orchestrator.service.reports.overview import no_such_campaign, split_params
from trainonce.errors import TrainonceError

T = TypeVar("T")


def compare(roster: Roster, surveyor: Surveyor, campaign: str, query: ComparisonQuery) -> CampaignComparison:
    try:
        return compare_from(_Scattered(roster, surveyor), campaign, query)
    except UnreachableError:  # it has gone between two round trips, and is remembered this time
        return compare_from(_Scattered(roster, surveyor), campaign, query)


def campaign_detail(roster: Roster, surveyor: Surveyor, campaign: str, search: Search) -> CampaignDetail:
    source = _Scattered(roster, surveyor)
    lineup = source.lineup(campaign, search)
    differing, shared = split_params([each.params for each in lineup.entrants])
    found = [each for each in lineup.entrants if each.matches]
    summaries = source.summaries([each.key for each in found])
    entrants = {id(summaries[each.key.id]): each for each in found if each.key.id in summaries}
    ordered = arms_in_order([summaries[number] for number in sorted(summaries)], search)
    shown = [(arm, entrants[id(arm)]) for arm in ordered[: search.limit]]
    return CampaignDetail(
        summary=lineup.summary,
        params=differing,
        shared=shared,
        metric_names=sorted({name for _, each in shown for name in each.metrics}),
        arms=[
            ComparedArm(**dict(arm), params={key: value for key, value in each.params.items() if key in differing})
            for arm, each in shown
        ],
        matching=len(found),
    )


def differences(surveyor: Surveyor, left: str, right: str, *, with_code: bool) -> ArmDifferences:
    here, there = (surveyor.place_of(*split_name(name)) for name in (left, right))
    if here is there:
        return here.ask(lambda station: station.differences(left, right, with_code=with_code))
    return differences_apart(
        here.ask(lambda station: station.likeness(left)), there.ask(lambda station: station.likeness(right))
    )


class _Scattered:
    """An `EntrantSource`, for one request. It numbers the arms anew, since each cluster has ids of its own."""

    def __init__(self, roster: Roster, surveyor: Surveyor) -> None:
        self._roster, self._surveyor = roster, surveyor
        self._gathered = Gathered[Lineup | None]()
        self._homes: list[tuple[Member, ArmVersion]] = []  # by our number

    def lineup(self, campaign: str, search: Search) -> Lineup:
        self._gathered = gathered = gather(
            self._roster, self._surveyor, lambda station, out: station.lineup_share(campaign, search, out), campaign
        )
        parts = {member: each for member, each in gathered.shares.items() if each}
        parts |= {member: _as_recalled(arms, search) for member, arms in gathered.recalled.items() if arms}
        if not parts:
            unasked = listed([member.name for member in gathered.recalled], joint=" or ") if gathered.recalled else ""
            unknown = no_such_campaign(campaign)
            raise type(unknown)(f"{unknown} It may be on {unasked}.") if unasked else unknown
        lists = ([(member, each) for each in part.entrants] for member, part in parts.items())
        entrants = [*heapq.merge(*lists, key=lambda pair: (not pair[1].in_reach, pair[1].key.created_at))]
        for number, (member, each) in enumerate(entrants):
            self._homes.append((member, each.key))
            each.key = each.key._replace(id=number)
        summary, trained_at = joined([(part.summary, part.trained_at) for part in parts.values()])
        return Lineup(summary, trained_at, [each for _, each in entrants], sum(p.checkpoints for p in parts.values()))

    def figures(self, arms: Sequence[ArmVersion], metric: str) -> dict[int, Figures]:
        found = self._ask(arms, lambda station, member: station.figures(self._keys(arms, member), metric))
        for member, recalled in self._gathered.recalled.items():
            lasts = (result.metrics.get(metric) for _, (result, _) in recalled)
            found[member] = {place: Figures(last, None, None, None, None) for place, last in enumerate(lasts)}
        return self._renumbered(arms, found)

    def summaries(self, arms: Sequence[ArmVersion]) -> dict[int, ArmSummary]:
        found = self._ask(arms, lambda station, member: station.summaries(self._keys(arms, member)))
        found |= {m: {n: arm for n, (arm, _) in enumerate(each)} for m, each in self._gathered.recalled.items()}
        return {n: self._gathered.placed(arm, self._homes[n][0]) for n, arm in self._renumbered(arms, found).items()}

    def tracings(self, groups: Sequence[tuple[list[ArmVersion], str]], first: int, last: int | None) -> list[Tracing]:
        def trace(station: Station, member: Member) -> list[Tracing]:
            return station.tracings([(self._keys(arms, member), metric) for arms, metric in groups], first, last)

        found = self._ask([arm for arms, _ in groups for arm in arms], trace).values()
        return [
            Tracing(
                [outline for each in found for outline in each[place].outlines],
                sorted({update for each in found for update in each[place].evaluated}),
            )
            for place in range(len(groups))
        ]

    def _keys(self, arms: Sequence[ArmVersion], member: Member) -> list[ArmVersion]:
        return [key for home, key in (self._homes[arm.id] for arm in arms) if home is member]

    def _ask(self, arms: Sequence[ArmVersion], question: Callable[[Station, Member], T]) -> dict[Member, T]:
        """The clusters in reach that have any of the arms."""
        homes = {self._homes[arm.id][0] for arm in arms}
        members = [member for member in self._gathered.shares if member in homes]
        said = self._roster.side_by_side(members, lambda m: m.ask(lambda station: question(station, m), patient=False))
        answers = {}
        for member, each in said.items():
            if isinstance(each, TrainonceError):
                raise each
            answers[member] = each
        return answers

    def _renumbered(self, arms: Sequence[ArmVersion], found: dict[Member, dict[int, T]]) -> dict[int, T]:
        homes = ((arm.id, *self._homes[arm.id]) for arm in arms)
        return {number: found[member][key.id] for number, member, key in homes if key.id in found[member]}


def _as_recalled(recalled: Recalled, search: Search) -> Lineup:
    found, entrants = {arm.name for arm in found_among(recalled, search)}, []
    for place, (arm, (result, facts)) in enumerate(recalled):
        entrants.append(
            Entrant(
                key=ArmVersion(place, 0.0, 0),
                name=arm.name,
                seed=result.seed,
                design=Design(result.seed, facts["setting"], facts["best"], None, {}),
                params=leaves({**result.params, "seed": result.seed}),
                metrics=[*result.metrics],
                cells={"state": arm.state, "update": arm.update, "left": arm.seconds_left, "gpu_hours": arm.gpu_hours},
                matches=arm.name in found,
                in_reach=False,
            )
        )
    return Lineup(*joined([on_its_own(arm) for arm, _ in recalled]), entrants, 0)
