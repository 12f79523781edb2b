"""Moving arms among the clusters that this machine knows: when the user says so, and when one would start sooner."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from orchestrator.errors import BadInputError, ConflictError, NotFoundError, UnreachableError
from orchestrator.model.fields import format_duration
from orchestrator.progress import Progress, unwatched
from orchestrator.rules import placement
from orchestrator.schemas.bodies import MoveBody
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.transfers import Landing, Prospectus, WaitingArm, Whereabouts
from orchestrator.schemas.views import Moved
from orchestrator.sdk.fleet.moving import Courier, Passage, Terminus
from orchestrator.sdk.fleet.project import Project
from orchestrator.sdk.fleet.roster import Member, Roster
from orchestrator.sdk.fleet.survey import Surveyor
from trainonce.errors import TrainonceError

if TYPE_CHECKING:
    from orchestrator.schemas.station import Station

T = TypeVar("T")
_USUAL_RATE = 10e6  # bytes a second, until a copy to that cluster has been timed
_WORTH_TIMING = 50e6
_MOST_MOVES = 20  # in one pass


@dataclass(frozen=True)
class _End:
    member: Member
    name: str  # of the cluster, which for this machine's installation may be any of its own

    @property
    def installation(self) -> str:
        return self.member.grounds(self.name).installation

    @property
    def root(self) -> str:
        return self.member.grounds(self.name).root

    def ask(self, question: "Callable[[Station], T]") -> T:
        return self.member.ask(question)


class Trips:
    def __init__(self, roster: Roster, surveyor: Surveyor) -> None:
        self._roster, self._surveyor = roster, surveyor

    def move(self, campaign: str, arm: str, body: MoveBody, progress: Progress = unwatched) -> Moved:
        name, target = f"{campaign}/{arm}", self._roster.named(body.to)
        try:
            passage = self._move(campaign, arm, body, progress, unasked=False)
        except TrainonceError as error:
            raise self._with_advice(error, name, body) from None
        finally:
            self._surveyor.forget_places()
        self._surveyor.look([name], Selection(archived=True))  # so that both sides are remembered as they are now
        found = self._surveyor.look([name], Selection(archived=True), members=[target], patient=True)
        adopted, notes = (
            passage.adopted,
            [f"The move to {passage.called_off} was called off."] * bool(passage.called_off),
        )
        return Moved(
            changed=bool(adopted or passage.called_off),
            arm=next(each for _, each in found.arms if each.full_name == name),
            source=passage.source,
            checkpoints=adopted.checkpoints if adopted else [],
            copied_ahead=passage.copied_ahead,
            copied_in_the_pause=passage.copied_in_the_pause,
            pause=round(passage.pause, 1),
            notes=[*notes, *map(target.in_our_paths, adopted.notes if adopted else ())],
        )

    def move_those_that_wait(self) -> tuple[list[str], list[str]]:
        """Return what was done, and what went wrong. Each move lengthens the other's queue, which is asked anew."""
        answers, _ = self._roster.ask_all(lambda station: station.waiting())
        done, problems, hopeless = list[str](), list[str](), set[tuple[Member, str, str]]()
        for member, (queued, leaving) in answers.items():
            for left in leaving:
                self._move_unasked(member, left, left.to or "", "", done, problems)
            for arm in reversed(queued):  # the last in the queue has most to gain
                ahead = placement.wait_ahead(arm.starts_in, arm.waited)
                if len(done) < _MOST_MOVES and placement.may_move(ahead, arm.since_arrival):
                    if (member, arm.campaign, arm.asks_for) in hopeless:
                        continue
                    if to := self._sooner(member, arm, ahead):
                        why = f", where it would have waited {format_duration(round(ahead / 60) * 60)} more"
                        self._move_unasked(member, arm, to, why, done, problems)
                    else:
                        hopeless.add((member, arm.campaign, arm.asks_for))
        return done, problems

    def _sooner(self, member: Member, arm: WaitingArm, ahead: float) -> str | None:
        """A cluster that cannot be asked or cannot run it is passed over."""
        starts, copying = {}, {}
        for name in arm.among:
            with suppress(TrainonceError):
                if (other := self._roster.named(name)) is not member:
                    body = MoveBody(to=name)
                    outline = member.ask(partial(_prospectus, arm, body))
                    landing = self._landing(
                        arm.campaign, arm.name, _End(other, name), body, self._end(member), sending=False
                    )
                    starts[name] = other.ask(partial(_foresee, outline, landing))
                    copying[name] = outline.size / min(map(_rate_of, (member, other)))
        return placement.much_sooner(ahead, starts, copying)

    def _move_unasked(
        self, source: Member, arm: WaitingArm | Whereabouts, to: str, why: str, done: list[str], problems: list[str]
    ) -> None:
        name = f"{arm.campaign}/{arm.name}"
        try:
            self._move(arm.campaign, arm.name, MoveBody(to=to), unwatched, unasked=True)
            done.append(f"{name} was moved to {to} from {source.name}{why}.")
        except TrainonceError as error:
            problems.append(f"{name} was not moved to {to}. {error}")
            if not isinstance(error, UnreachableError):  # nobody is there to mend it, so it goes back into its queue
                with suppress(TrainonceError):
                    self._move(
                        arm.campaign, arm.name, MoveBody(to=source.name), unwatched, unasked=True, only_back=True
                    )
        self._surveyor.forget_places()

    def _move(
        self, campaign: str, arm: str, body: MoveBody, progress: Progress, *, unasked: bool, only_back: bool = False
    ) -> Passage:
        roster = self._roster
        target = _End(roster.named(body.to), body.to)
        ends = {member: self._end(member) for member in roster.everyone} | {target.member: target}
        answers, failures = roster.ask_all(lambda station: station.whereabouts(campaign, arm), ends)
        holder = self._surveyor.place_of(campaign, arm)
        for member in (each for each in (holder, target.member) if each in failures):
            raise failures[member]
        if (held := answers[holder]) is None:
            raise NotFoundError(f"No arm is called {campaign}/{arm} any more.")
        copies: dict[Terminus, Whereabouts] = {
            ends[m]: each for m, each in answers.items() if each and each.id == held.id
        }
        latest = next(
            m for m, each in answers.items() if each and each == max(copies.values(), key=lambda c: c.requests)
        )
        if only_back and latest is not target.member:
            return Passage(latest.name)
        for remote in (each.remote for each in (latest, target.member) if each.remote and latest is not target.member):
            remote.require_our_release("no arm is moved from or to it")

        def land(source: Terminus) -> Landing:
            assert isinstance(source, _End)
            return self._landing(campaign, arm, target, body, source, sending=True, progress=progress)

        passage = Courier(copies, [*ends.values()], target, body, land, progress, unasked).run()
        if (size := passage.copied_ahead + passage.copied_in_the_pause) > _WORTH_TIMING:
            for member in (each for each in (latest, target.member) if each.remote):
                member.memory.set("rate", size / passage.seconds_copying)
        return passage

    def _end(self, member: Member) -> _End:
        return _End(member, member.name)

    def _landing(
        self,
        campaign: str,
        arm: str,
        target: _End,
        body: MoveBody,
        source: _End,
        *,
        sending: bool,
        progress: Progress = unwatched,
    ) -> Landing:
        """An arm that came from this machine goes on taking its code from here, so the target gets a copy of that."""
        home, old, new = self._roster.settings.home, source.member.grounds(), target.member.grounds(target.name)
        shared = old.paths.keys() & new.paths.keys()
        paths = {path: new.paths[name][0] for name in shared for path in old.paths[name]}
        project, ours = Project(home, folders={home}), {}
        if sending:
            sources = source.ask(lambda station: station.sources(campaign, arm))
            if source.member.remote and (mended := Project(home)).add_those_put_back(sources, old.sent):
                with source.member.sending():
                    mended.send(source.member, progress)
            ours = project.add_recorded(sources, old.sent, with_inputs=source.member.remote is not None)
        if target.member.remote:
            with target.member.sending():
                try:
                    project.send(target.member, progress)
                except (BadInputError, ConflictError):  # the bundle has what the arm needs
                    ours = {}
                    Project(home, folders={home}).send(target.member, progress)
        paths |= {there: f"{new.sent}{here}" for there, here in ours.items()}
        return Landing(move=body, root=new.root, folder=f"{new.sent}{home}", paths=paths)

    def _with_advice(self, error: TrainonceError, name: str, body: MoveBody) -> TrainonceError:
        again = f"`trainonce move {shlex.quote(name)} --to {body.to}`"
        if isinstance(error, UnreachableError):
            return UnreachableError(f"{error}\nNothing is lost. Run {again} again, with the same options, to go on.")
        self._surveyor.forget_places()
        with suppress(TrainonceError):
            for member, arm in self._surveyor.look([name]).arms:
                if arm.moving_to == body.to:
                    return ConflictError(
                        f"{error}\nIt has stopped on {member.name}, and nothing is lost. Mend that and run {again} "
                        f"again, or have it go on where it was with `--to {member.name}`."
                    )
        return error


def _prospectus(arm: WaitingArm, body: MoveBody, station: "Station") -> "Prospectus":
    return station.prospectus(arm.campaign, arm.name, body)


def _foresee(arm: "Prospectus", landing: Landing, station: "Station") -> float | None:
    return station.foresee(arm, landing, False)


def _rate_of(member: Member) -> float:
    return float(member.memory.get("rate") or _USUAL_RATE) if member.remote else float("inf")
