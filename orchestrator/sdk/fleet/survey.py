"""One list of arms from all clusters: what each name means among them, and which copy of an arm counts."""

import logging
import shlex
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from orchestrator.clock import format_age
from orchestrator.errors import BadInputError, NotFoundError, listed
from orchestrator.model.fields import composed
from orchestrator.model.records import State
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.station import Sight
from orchestrator.schemas.views import ArmSummary, ResultRow
from orchestrator.sdk.fleet.roster import Member, Roster
from trainonce.errors import TrainonceError

log = logging.getLogger(__name__)
_STILL_THERE = 10.0  # seconds, for which an arm is taken to be where it was seen
_BY_JOB = 3
_FEW = 200  # arms, whose results are fetched unasked, to be remembered


@dataclass
class Findings:
    arms: list[tuple[Member, ArmSummary]] = field(default_factory=list)
    results: list[ResultRow] = field(default_factory=list)
    left_behind: list[tuple[Member, ArmSummary]] = field(default_factory=list)  # by arms that have moved on
    failures: dict[Member, TrainonceError] = field(default_factory=dict)

    def by_member(self, *, with_left_behind: bool = False) -> dict[Member, list[str]]:
        names: dict[Member, list[str]] = {}
        for member, arm in (*self.arms, *(self.left_behind if with_left_behind else ())):
            names.setdefault(member, []).append(arm.full_name)
        return names


class Surveyor:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._places: dict[str, tuple[float, list[Member]]] = {}
        self._reported: set[Member] = set()

    def look(
        self,
        names: Sequence[str] = (),
        which: Selection | None = None,
        *,
        with_results: bool = False,
        patient: bool = False,
        members: Iterable[Member] | None = None,
    ) -> Findings:
        """A cluster that does not answer is shown as it was last seen."""
        names, which, roster = list(names), which or Selection(), self._roster
        sights, failures = self._ask(names, which, with_results, patient, roster.chosen if members is None else members)
        if not patient and any(all(name not in each.meanings for each in sights.values()) for name in names):
            more, still = self._ask(names, which, with_results, True, failures)  # it may be on one that is only slow
            sights, failures = sights | more, still
        self.report(failures, sights)
        if (objection := next(filter(None, (each.objection for each in sights.values())), None)) and not any(
            each.knows_the_params for each in sights.values()
        ):
            raise BadInputError(objection)
        meant = {each for name in names for each in _meaning(name, sights, failures, archived=which.archived)}
        wanted = {name for _, name in meant}
        found = _without_copies(
            [
                (member, arm)
                for member, sight in sights.items()
                for arm in sight.arms
                if not names or (member, arm.full_name) in meant or (arm.full_name in wanted and _has_left(arm))
            ]
        )
        counting = {(member, arm.full_name) for member, arm in found.arms}
        for member, sight in sights.items():
            for row in (
                each for each in sight.results or () if (member, f"{each[0].campaign}/{each[0].name}") in counting
            ):
                row[0].cluster = member.name
                found.results.append(row)
        if not (which.state or which.tag or which.where) and members is None:
            self._note_places(found)
        found.failures = failures
        return found

    def place_of(self, campaign: str, arm: str) -> Member:
        name = composed(f"{campaign}/{arm}")
        if self._places.get(name, (0.0,))[0] < time.monotonic():
            self._places.pop(name, None)
            self.look([name], Selection(archived=True))
        _, members = self._places.get(name, (0.0, []))
        if not members:
            raise NotFoundError(f"No arm is called {name!r}. `trainonce status` lists them.")
        if members[1:]:
            raise BadInputError(
                f"{' and '.join(each.name for each in members)} each have an arm {name}. Choose one, as in "
                f"`trainonce --cluster {members[0].name} ...`."
            )
        return members[0]

    def forget_places(self) -> None:
        self._places = {}

    def report(self, failures: dict[Member, TrainonceError], asked: Iterable[Member]) -> None:
        """Once for each outage."""
        for member in failures.keys() - self._reported:
            seen = member.memory.seen_at if member.remote else None
            known = f"It was last seen {format_age(seen)} ago." if seen else "Nothing is known of its arms."
            log.warning("%s %s", failures[member], known)
        self._reported = (self._reported - set(asked)) | failures.keys()

    def _ask(
        self, names: list[str], which: Selection, with_results: bool, patient: bool, members: Iterable[Member]
    ) -> tuple[dict[Member, Sight], dict[Member, TrainonceError]]:
        def look(member: Member) -> Sight:
            wanted = (
                sys.maxsize if with_results else _FEW if member.remote and member.memory.wants_results(names) else 0
            )
            waits = patient or member is self._roster.only
            sight = member.ask(lambda station: station.look(names, which, wanted), patient=waits)
            if member.remote:
                member.memory.note(names, which, sight)
            return sight

        sights, failures = {}, {}
        for member, said in self._roster.side_by_side(members, look).items():
            if isinstance(said, BadInputError) or (isinstance(said, TrainonceError) and not member.remote):
                raise said
            if isinstance(said, TrainonceError):
                failures[member] = said
            sights[member] = said if isinstance(said, Sight) else member.memory.recall(names, which)
            for arm in sights[member].arms:
                place(arm, member)
        return sights, failures

    def _note_places(self, found: Findings) -> None:
        until, places = time.monotonic() + _STILL_THERE, dict[str, list[Member]]()
        for member, arm in found.arms:
            places.setdefault(arm.full_name, []).append(member)
        self._places |= {name: (until, members) for name, members in places.items()}


def place(arm: ArmSummary, member: Member) -> None:
    arm.cluster = member.name
    if arm.moving_to:
        arm.reason = f"It is on its way to {arm.moving_to}."
        arm.next_step = (
            f"If no `move` is at work, finish it with `trainonce move {shlex.quote(arm.full_name)} "
            f"--to {arm.moving_to}`, or call it off with `--to {member.name}`."
        )


def _has_left(arm: ArmSummary) -> bool:
    return arm.state is State.HANDED_OFF


def _without_copies(arms: list[tuple[Member, ArmSummary]]) -> Findings:
    """Of an arm that has moved, the copy that has not been handed off counts, or else the one that was last."""
    copies: dict[str, list[ArmSummary]] = {}
    for _, arm in arms:
        copies.setdefault(arm.full_name, []).append(arm)
    found = Findings()
    for member, arm in arms:
        others = [each for each in copies[arm.full_name] if each is not arm]
        if _has_left(arm):
            passed = any(not _has_left(each) or each.changed_at > arm.changed_at for each in others)
        else:  # it may have been moved by another machine since we saw it
            passed = bool(arm.as_of) and any(not (each.as_of or _has_left(each)) for each in others)
        (found.left_behind if passed else found.arms).append((member, arm))
    return found


def _meaning(
    word: str, sights: dict[Member, Sight], failures: dict[Member, TrainonceError], *, archived: bool
) -> set[tuple[Member, str]]:
    """As one installation would take it, had it all the arms."""
    found = {
        (member, name): old for member, each in sights.items() for name, old in each.meanings.get(word, {}).items()
    }
    if not found:
        said = [each.unknown[word] for each in sights.values() if word in each.unknown]
        hint = max(said, key=lambda each: ("Did you mean" in each, len(each)), default=f"No arm is called {word!r}.")
        unasked = f" It may be on {listed([each.name for each in failures], joint=' or ')}." if failures else ""
        raise NotFoundError(hint + unasked)
    closest = min(_closeness(word, name) for _, name in found)
    found = {key: old for key, old in found.items() if _closeness(word, key[1]) == closest}
    names = sorted({name for _, name in found})
    if len({name.partition("/")[0] for name in names}) > 1 or (closest == _BY_JOB and names[1:]):
        raise BadInputError(f"{word} could be {listed(names, joint=' or ')}. Give the full name.")
    return {key for key, old in found.items() if archived or not old} or set(found)


def _closeness(word: str, full_name: str) -> int:
    campaign, _, name = full_name.partition("/")
    short = composed(word).rpartition("/")[2]
    ways = (composed(word).rstrip("/") == campaign, short == name, name.startswith(f"{short}-"), True)
    return ways.index(True)
