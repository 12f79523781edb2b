"""The `Backend` for several installations. Lists come from all of them, and a verb goes to the one that has the arm."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from orchestrator.errors import BadInputError, ConflictError, UnreachableError
from orchestrator.progress import Progress, unwatched
from orchestrator.schemas import bodies, filters, views
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.paging import PAGE
from orchestrator.sdk.fleet.roster import Member, Roster
from orchestrator.sdk.fleet.survey import Surveyor, place

if TYPE_CHECKING:
    from orchestrator.schemas.station import Station

T = TypeVar("T")
ChangeT = TypeVar("ChangeT", bodies.AmendBody, bodies.RestartBody, bodies.RollbackBody)
_STILL_SENT = 10.0  # seconds, within which a verb for many arms does not send the same files again


class Fleet:
    """`progress` is told of the files that are sent for verbs which take no such argument."""

    def __init__(self, roster: Roster) -> None:
        self.roster, self.surveyor = roster, Surveyor(roster)
        self.progress: Progress = unwatched
        self._listing: tuple[object, list[views.ArmSummary]] = None, []
        self._sent: dict[tuple[Member, str], float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.roster.close()

    def arms(
        self, names: Sequence[str] = (), cursor: str | None = None, limit: int = PAGE, which: Selection | None = None
    ) -> views.Page[views.ArmSummary]:
        if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
            raise BadInputError("That cursor was not made by this service. Start again without it.")
        asked, arms = self._listing
        if not cursor or asked != (list(names), which):
            arms = [arm for _, arm in self.surveyor.look(names, which).arms]
            self._listing = (list(names), which), arms
        end = int(cursor or 0) + limit
        return views.Page(items=arms[end - limit : end], cursor=str(end) if arms[end:] else None)

    def results(self, names: Sequence[str] = (), query: filters.ResultQuery | None = None) -> list[views.ArmResult]:
        from orchestrator.service.reports.results import results

        return results(self._rows(names, query), query or filters.ResultQuery())

    def result_groups(
        self, names: Sequence[str] = (), query: filters.ResultQuery | None = None
    ) -> list[views.ResultGroup]:
        from orchestrator.service.reports.results import groups

        return groups(self._rows(names, query), query or filters.ResultQuery())

    def names(self, start: str = "") -> list[str]:
        """From memory, since a shell's completion can wait for no cluster and for no password."""
        known = set[str]()
        for member in self.roster.chosen:
            for name in member.memory.names() if member.remote else ():
                known.update([*name.split("/"), name] if start else name.split("/")[:1])
            known.update(() if member.remote else member.station.names(start))
        return sorted(name for name in known if name.startswith(start))[:PAGE]

    def show(self, campaign: str, arm: str) -> views.ArmDetail:
        member = self.surveyor.place_of(campaign, arm)
        detail = member.ask(lambda station: station.show(campaign, arm))
        detail.submit = detail.submit and member.in_our_paths(detail.submit)
        if detail.state == "handed_off":
            left = member.ask(lambda station: station.whereabouts(campaign, arm))
            detail.moving_to = left.to if left else None
        named = detail.cluster
        place(detail, member)
        detail.cluster = member.name if member.remote else named
        return detail

    def events(
        self,
        campaign: str,
        arm: str,
        cursor: str | None = None,
        limit: int = PAGE,
        which: filters.EventQuery | None = None,
    ) -> views.Page[views.EventView]:
        return self.at(campaign, arm, lambda station: station.events(campaign, arm, cursor, limit, which))

    def stream_events(self, after: int | None = None) -> Iterator[views.EventView]:
        from orchestrator.sdk.fleet.events import follow_events

        return follow_events(self.roster, after)

    def updates(
        self, campaign: str, arm: str, which: filters.UpdateQuery, cursor: str | None = None, limit: int = PAGE
    ) -> views.Page[views.UpdateView]:
        return self.at(campaign, arm, lambda station: station.updates(campaign, arm, which, cursor, limit))

    def curves(self, campaign: str, arm: str, query: filters.CurveQuery) -> list[views.Curve]:
        return self.at(campaign, arm, lambda station: station.curves(campaign, arm, query))

    def logs(self, campaign: str, arm: str, query: filters.LogQuery) -> views.LogPiece:
        """They go on where the arm has moved to."""
        member = self.surveyor.place_of(campaign, arm)
        piece = member.ask(lambda station: station.logs(campaign, arm, query))
        if piece.ended:
            found = self.surveyor.look([f"{campaign}/{arm}"], Selection(archived=True)).arms
            piece.ended = all(at is member and not each.moving_to for at, each in found) or bool(query.allocation)
        return piece

    def timeline(self, campaign: str, arm: str) -> views.Timeline:
        return self.at(campaign, arm, lambda station: station.timeline(campaign, arm))

    def overview(self, search: filters.Search) -> views.Overview:
        from orchestrator.sdk.fleet.overview import overview

        return overview(self.roster, self.surveyor, search)

    def campaign(self, campaign: str, search: filters.Search) -> views.CampaignDetail:
        from orchestrator.sdk.fleet.comparison import campaign_detail

        return campaign_detail(self.roster, self.surveyor, campaign, search)

    def submit(self, body: bodies.SubmitBody) -> views.Plan:
        from orchestrator.sdk.fleet.submitting import submit

        return submit(self.roster, self.surveyor, body, self.progress)

    def rehearse(self, body: bodies.RehearseBody, progress: Progress = unwatched) -> list[views.Rehearsed]:
        from orchestrator.sdk.fleet.submitting import rehearse

        return rehearse(self.roster, body, progress)

    def cancel(self, campaign: str, arm: str, now: bool = False) -> views.Change:
        return self._change(campaign, arm, lambda station: station.cancel(campaign, arm, now))

    def resume(self, campaign: str, arm: str) -> views.Change:
        with suppress(BadInputError), self._todays_files(campaign, arm, (), None, with_inputs=False):
            pass  # they are only compared with what it runs
        return self._change(campaign, arm, lambda station: station.resume(campaign, arm))

    def amend(self, campaign: str, arm: str, body: bodies.AmendBody) -> views.Change:
        anew = body.accept is not None
        return self._revise(campaign, arm, body, lambda station, there: station.amend(campaign, arm, there), anew=anew)

    def restart(self, campaign: str, arm: str, body: bodies.RestartBody) -> views.Change:
        return self._revise(
            campaign, arm, body, lambda station, there: station.restart(campaign, arm, there), anew=True
        )

    def rollback(self, campaign: str, arm: str, body: bodies.RollbackBody) -> views.Change:
        anew = body.accept is not None
        return self._revise(
            campaign, arm, body, lambda station, there: station.rollback(campaign, arm, there), anew=anew
        )

    def branch(self, campaign: str, arm: str, body: bodies.BranchBody) -> views.Plan:
        with self._todays_files(campaign, arm, (), None, with_inputs=False):
            return self.at(campaign, arm, lambda station: station.branch(campaign, arm, body))

    def label(self, campaign: str, arm: str, body: bodies.LabelBody) -> views.Change:
        return self._change(campaign, arm, lambda station: station.label(campaign, arm, body))

    def rename(self, campaign: str, arm: str, body: bodies.RenameBody) -> views.Change:
        member, old, new = self.surveyor.place_of(campaign, arm), f"{campaign}/{arm}", f"{campaign}/{body.name}"
        found = self.surveyor.look([f"{campaign}/"], Selection(archived=True), members=self.roster.everyone)
        for other, there in (each for each in found.arms if each[1].full_name == new and each[0] is not member):
            ours = member.ask(lambda station: station.whereabouts(campaign, arm))
            theirs = other.ask(lambda station: station.whereabouts(campaign, body.name))
            if not (ours and theirs and ours.id == theirs.id):  # or else it has left that behind
                archived = ", archived" * there.archived
                raise ConflictError(f"{new} exists already, on {other.name}{archived}. Choose another name.")
        change = self._change(campaign, arm, lambda station: station.rename(campaign, arm, body))
        if member.remote:
            member.memory.forget([old])
        self.surveyor.forget_places()
        return change

    def delete(self, body: bodies.DeleteBody) -> list[views.Deleted]:
        """With what they have left on the clusters that they have moved from, which would still count as twins."""
        found = self.surveyor.look(body.names, Selection(archived=True))
        for _, arm in (each for each in found.arms if each[1].moving_to):
            raise ConflictError(f"{arm.full_name}: {arm.reason} {arm.next_step} Nothing was deleted.")
        arms = found.by_member(with_left_behind=True)
        if len(arms) > 1 and not body.dry_run:  # all is checked before anything is removed
            self._each(arms, lambda station, names: station.delete(bodies.DeleteBody(names=names, dry_run=True)))
        deleted = self._each(arms, lambda station, names: station.delete(body.model_copy(update={"names": names})))
        for member in (each for each in arms if each.remote and not body.dry_run):
            member.memory.forget(arms[member])
        self.surveyor.forget_places()
        return deleted

    def disk_usage(self, names: Sequence[str] = ()) -> list[views.Usage]:
        usage = self._each(self._with_copies(names), lambda station, names: station.disk_usage(names))
        return sorted(usage, key=lambda each: -each.total)

    def clean(self, body: bodies.CleanBody) -> list[views.Freed]:
        arms = self._with_copies(body.names)
        freed = self._each(arms, lambda station, names: station.clean(body.model_copy(update={"names": names})))
        roots = {member: [member.grounds().root] for member in arms if member.remote and not body.names}
        return freed + self._each(roots, lambda station, root: station.clean_abandoned(root[0], body))

    def verify(self, campaign: str, arm: str, quick: bool = False) -> list[views.VerifiedCheckpoint]:
        return self.at(campaign, arm, lambda station: station.verify(campaign, arm, quick))

    def reseal(self, campaign: str, arm: str, body: bodies.ResealBody) -> views.Change:
        return self._change(campaign, arm, lambda station: station.reseal(campaign, arm, body))

    def export(self, body: bodies.ExportBody) -> list[views.Exported]:
        from orchestrator.sdk.fleet.fetching import export

        return export(self.surveyor.look(body.names).by_member(), body, self.progress)

    def installation(self) -> views.InstallationView:
        return self._one().ask(lambda station: station.installation())

    def handoff(
        self, campaign: str, arm: str, body: bodies.HandoffBody, progress: Progress = unwatched
    ) -> views.HandedOff:
        return self.at(campaign, arm, lambda station: station.handoff(campaign, arm, body, progress))

    def adopt(self, body: bodies.AdoptBody, progress: Progress = unwatched) -> views.Adopted:
        from orchestrator.sdk.fleet.project import Project

        member, home = self._one(), self.roster.settings.home
        if member.remote:
            with member.sending():
                sent = Project(home, folders={home}).send(member, progress)
            body = body.model_copy(update={"set_dir": f"{sent}{home}"})
        return member.ask(lambda station: station.adopt(body, progress))

    def reclaim(self, campaign: str, arm: str, body: bodies.ReclaimBody) -> views.Change:
        member = self.surveyor.place_of(campaign, arm)
        for other, copy in self.surveyor.look([f"{campaign}/{arm}"], members=self.roster.everyone, patient=True).arms:
            if other is not member:
                raise ConflictError(
                    f"{copy.full_name} has gone on at {other.name}. Bring it back with `trainonce move`."
                )
        return self._change(campaign, arm, lambda station: station.reclaim(campaign, arm, body))

    def move(self, campaign: str, arm: str, body: bodies.MoveBody, progress: Progress = unwatched) -> views.Moved:
        from orchestrator.sdk.fleet.trips import Trips

        return Trips(self.roster, self.surveyor).move(campaign, arm, body, progress)

    def reindex(self, root: str) -> views.Pass:
        return self._one().ask(lambda station: station.reindex(root))

    def tick(self, names: Sequence[str] = ()) -> views.Pass:
        """With no names, it also moves waiting arms to where they would start much sooner."""
        from orchestrator.sdk.fleet.trips import Trips

        arms = self.surveyor.look(names).by_member() if names else {member: [] for member in self.roster.chosen}
        said = self.roster.side_by_side(arms, lambda member: member.ask(lambda station: station.tick(arms[member])))
        done = views.Pass(arms=[], problems=[])
        for member, each in said.items():
            if isinstance(each, views.Pass):
                for arm in each.arms:
                    place(arm, member)
                done.arms += each.arms
                done.problems += (
                    f"{member.name}: {problem}" if member.remote else problem for problem in each.problems
                )
            else:
                done.problems.append(str(each))
        if not names:
            done.moves, problems = Trips(self.roster, self.surveyor).move_those_that_wait()
            done.problems += problems
        return done

    def at(self, campaign: str, arm: str, question: "Callable[[Station], T]") -> T:
        return self.surveyor.place_of(campaign, arm).ask(question)

    def _one(self) -> Member:
        return self.roster.only or self.roster.local

    def _rows(self, names: Sequence[str], query: filters.ResultQuery | None) -> list[views.ResultRow]:
        which = Selection(**query.model_dump(include=set(Selection.model_fields))) if query else None
        return self.surveyor.look(names, which, with_results=True).results

    def _with_copies(self, names: Sequence[str]) -> dict[Member, list[str]]:
        """With no names, every cluster that answers, and all its arms."""
        found = self.surveyor.look(names, Selection(archived=True))
        if names:
            return found.by_member(with_left_behind=True)
        return {member: [] for member in self.roster.chosen if member not in found.failures}

    def _each(self, arms: dict[Member, list[str]], ask: "Callable[[Station, list[str]], list[T]]") -> list[T]:
        said = self.roster.side_by_side(arms, lambda member: member.ask(lambda station: ask(station, arms[member])))
        found: list[Any] = []
        for member, each in said.items():
            if not isinstance(each, list):
                raise each
            found += (item.model_copy(update={"cluster": member.name}) for item in each)  # type: ignore[attr-defined]
        return found

    def _change(self, campaign: str, arm: str, act: "Callable[[Station], views.Change]") -> views.Change:
        member = self.surveyor.place_of(campaign, arm)
        try:
            change = member.ask(act)
        except UnreachableError as error:
            if not error.cut:
                raise
            raise UnreachableError(
                f"{error} When it is back, `trainonce events` shows whether this was done."
            ) from None
        place(change.arm, member)
        change.message, change.notes = member.in_our_paths(change.message), [*map(member.in_our_paths, change.notes)]
        if member.remote:
            member.memory.note_arm(change.arm)
        return change

    def _revise(
        self, campaign: str, arm: str, body: ChangeT, act: "Callable[[Station, ChangeT], views.Change]", *, anew: bool
    ) -> views.Change:
        """An arm that is taken `anew` gets today's code and inputs."""
        with self._todays_files(campaign, arm, body.set, body.set_dir, with_inputs=anew, with_code=anew) as folder:
            there = body.model_copy(update={"set_dir": folder})
            return self._change(campaign, arm, lambda station: act(station, there))

    @contextmanager
    def _todays_files(
        self,
        campaign: str,
        arm: str,
        changes: Sequence[str],
        folder: str | None,
        *,
        with_inputs: bool,
        with_code: bool = True,
    ) -> Iterator[str | None]:
        """Of an arm that this machine has submitted. Yields the place there of `folder`, which `changes` start from."""
        member = self.surveyor.place_of(campaign, arm)
        if member.remote is None:
            yield folder
            return
        from orchestrator.sdk.fleet.project import Project
        from orchestrator.spec.parsing.documents import parse_overrides

        project, sent = Project(self.roster.settings.home), member.grounds().sent
        here = Path(folder).resolve() if folder else None
        if here:
            project.add_settings(parse_overrides(list(changes), here))
        sources = member.ask(lambda station: station.sources(campaign, arm))
        put_back = project.add_those_put_back(sources, sent)
        if with_code:
            project.add_recorded(sources, sent, with_inputs=with_inputs)
        with member.sending():
            key = member, repr([sorted(each) for each in (project.code, project.files, project.inputs)])
            if (project.code or project.files or project.inputs) and (
                with_inputs or put_back or self._sent.get(key, 0.0) < time.monotonic()
            ):
                project.send(member, self.progress)
                self._sent[key] = time.monotonic() + _STILL_SENT
            yield f"{sent}{here}" if here else None
