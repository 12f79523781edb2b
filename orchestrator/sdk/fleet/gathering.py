"""Each cluster's share of a view, with every arm in just one. Of a cluster out of reach, its remembered arms."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from orchestrator.errors import NotFoundError
from orchestrator.model.records import State
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.shares import Portion
from orchestrator.schemas.station import Station
from orchestrator.schemas.views import ArmSummary, ResultRow
from orchestrator.sdk.fleet.roster import Member, Roster
from orchestrator.sdk.fleet.survey import Findings, Surveyor, place
from trainonce.errors import TrainonceError

T = TypeVar("T")
Recalled = list[tuple[ArmSummary, ResultRow]]


@dataclass
class Gathered(Generic[T]):
    shares: dict[Member, T] = field(default_factory=dict)
    recalled: dict[Member, Recalled] = field(default_factory=dict)
    moving_to: dict[str, str | None] = field(default_factory=dict)  # by full name

    def placed(self, arm: ArmSummary, member: Member) -> ArmSummary:
        if arm.state is State.HANDED_OFF:
            arm.moving_to = arm.moving_to or self.moving_to.get(arm.full_name)
        place(arm, member)
        return arm


def gather(
    roster: Roster, surveyor: Surveyor, ask: Callable[[Station, list[str]], Portion[T]], campaign: str | None = None
) -> Gathered[T]:
    """`ask` is given the arms to leave out. It is one round trip, unless some arm may be on two clusters."""

    def ask_all(left_out: dict[Member, list[str]]) -> dict[Member, Portion[T] | TrainonceError]:
        return roster.side_by_side(left_out, lambda m: m.ask(lambda station: ask(station, left_out[m]), patient=False))

    said = ask_all({member: [] for member in roster.chosen})
    doubtful = {name for each in said.values() if isinstance(each, Portion) for name in each.leaving}
    recalled = {m: _recall(m, each, campaign) for m, each in said.items() if isinstance(each, TrainonceError)}
    for member, arms in recalled.items():
        elsewhere = {name for other in said if other.remote and other is not member for name in other.memory.names()}
        doubtful.update(arm.full_name for arm, _ in arms if arm.full_name in elsewhere)
    found = Findings()
    with suppress(NotFoundError):  # it has just been deleted
        found = surveyor.look(sorted(doubtful), Selection(archived=True)) if doubtful else found
    copies: dict[Member, list[str]] = {}
    for member, arm in (each for each in found.left_behind if not _is_put_away(each[1])):
        copies.setdefault(member, []).append(arm.full_name)
    said |= ask_all({member: names for member, names in copies.items() if member not in recalled})
    gathered = Gathered[T](moving_to={arm.full_name: arm.moving_to for _, arm in found.arms})
    for member, each in said.items():
        if isinstance(each, TrainonceError):
            arms = recalled[member] if member in recalled else _recall(member, each, campaign)
            gathered.recalled[member] = [pair for pair in arms if pair[0].full_name not in copies.get(member, ())]
        else:
            gathered.shares[member] = each.share
    surveyor.report({m: each for m, each in said.items() if isinstance(each, TrainonceError)}, said)
    return gathered


def _recall(member: Member, why: TrainonceError, campaign: str | None) -> Recalled:
    if member.remote is None:
        raise why
    sight = member.memory.recall([] if campaign is None else [f"{campaign}/"], Selection(archived=True))
    pairs = zip(sight.arms, sight.results or (), strict=True)
    return [(arm, row) for arm, row in pairs if campaign in (None, arm.campaign) and not _is_put_away(arm)]


def _is_put_away(arm: ArmSummary) -> bool:
    return arm.archived and arm.state is State.HANDED_OFF
