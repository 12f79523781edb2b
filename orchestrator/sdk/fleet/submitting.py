"""A campaign file for several clusters: where each of its arms belongs, and one plan from those of the clusters."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.errors import BadInputError, ConflictError, NotFoundError, UnreachableError, listed
from orchestrator.model.fields import answers_to, composed, format_duration
from orchestrator.progress import Progress, unwatched
from orchestrator.rules.placement import first_to_start
from orchestrator.schemas.bodies import CampaignBody, RehearseBody, SubmitBody
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.views import Plan, Rehearsed
from orchestrator.sdk.fleet.project import Project
from orchestrator.sdk.fleet.roster import Member, Roster
from orchestrator.sdk.fleet.survey import Findings, Surveyor
from orchestrator.spec.arms import Stacked, stack_arms
from orchestrator.spec.parsing.documents import parse_document, parse_overrides
from orchestrator.spec.parsing.layers import Clusters, is_of_the_cluster, with_includes
from orchestrator.spec.parsing.nodes import Node, Origin
from orchestrator.spec.resolve import select_named
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json

BodyT = TypeVar("BodyT", bound=CampaignBody)
T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """The arms of a file that go to one cluster."""

    member: Member
    cluster: str | None  # None for this machine's own, whichever of them each arm names
    arms: tuple[str, ...]


class CampaignOnItsWay:
    def __init__(self, roster: Roster, body: CampaignBody, progress: Progress = unwatched) -> None:
        self._roster, self._progress = roster, progress
        if not (os.path.isabs(body.base_dir) and os.path.isdir(body.base_dir)):
            raise BadInputError(
                f"The campaign's folder (base_dir) must be a folder on this host, and {body.base_dir!r} is not."
            )
        self._folder, self._set_dir = Path(body.base_dir).resolve(), Path(body.base_dir, body.set_dir or "").resolve()
        self._spec, named = body.spec, body.file
        match body.spec:
            case {"include": [str(file)], **rest} if not rest:  # as the dashboard names a file
                self._spec, named = {"include": [os.path.relpath(self._folder / file, self._folder)]}, file
        path = self._folder / named
        self._file = path.parent.resolve() / path.name if os.path.isfile(path) else None
        origin = Origin(body.file, 1 if isinstance(self._spec, str) else None, self._folder)
        self._document = (
            parse_document(self._spec, origin) if isinstance(self._spec, str) else Node.wrap(self._spec, origin)
        )
        self._clusters = Clusters.load(roster.settings.home, self._folder)
        self.all = stack_arms(with_includes(self._document, []), parse_overrides(body.set, self._set_dir))
        if (name := self.all[0].tree.get("campaign")) is None:
            raise origin.error("campaign is required. Add a line such as `campaign: ablation`.")
        self.name = composed(name.string("campaign"))
        self.arms = select_named(self.all, self.name, body.arms)
        self.notes: list[str] = []
        self.size = 0  # how many of its arms are on record, anywhere

    def listed_for(self, arm: Stacked) -> tuple[str, ...]:
        names, only = self._clusters.listed_in(arm.tree), self._roster.only
        if only is None:
            return tuple(names)
        named = tuple(name for name in names if self._member(name) is only)
        if named or (only.remote and arm.tree.get("cluster") is None):
            return named or (only.name,)
        raise arm.tree.nearest(["cluster"]).origin.error(
            f"{arm.name} is for {' or '.join(names)}, and not for {only.name}. Add --set cluster={only.name}."
        )

    def share(self, cluster: str, arms: Sequence[str]) -> Share:
        return Share(self._member(cluster), cluster, tuple(arms))

    def shares(self, places: dict[str, str]) -> list[Share]:
        """`places` has each arm's cluster."""
        groups: dict[str, list[str]] = {}
        for arm, cluster in places.items():
            groups.setdefault(cluster, []).append(arm)
        plainly_ours = (
            self._member(name).remote is None for arm in self.all for name in self._clusters.listed_in(arm.tree)
        )
        if all(plainly_ours) and all(self._member(cluster).remote is None for cluster in groups):
            return [Share(self._roster.local, None, tuple(places))] if places else []
        return [self.share(cluster, arms) for cluster, arms in groups.items()]

    @contextmanager
    def sent(self, share: Share, body: BodyT) -> Iterator[BodyT]:
        """The body for that cluster, while its copy of our files is as they are now."""
        member, everything = share.member, len(share.arms) == len(self.all)
        changes: dict[str, Any] = {"arms": [] if everything else list(share.arms), "cluster": share.cluster}
        if member.remote is None:
            unchanged = share.cluster is None and len(share.arms) == len(self.arms)
            yield body if unchanged else body.model_copy(update=changes)
            return
        member.remote.require_our_release("it would not give an experiment the digests that the other clusters do")
        project = Project(self._roster.settings.home, folders={self._folder})
        project.add_document(self._document, self._file)
        project.not_code.update(path.parent.resolve() / path.name for path in self._clusters.files)
        project.add_arms(self.all, share.arms)
        if (start := getattr(body, "start_from", None)) and not is_of_the_cluster(start):
            for arm in (each for each in self.arms if each.name in share.arms):
                project.add_input(Node(start, Origin("--from", None, self._set_dir)), arm.tree)
        with member.sending():
            top = project.send(member, self._progress)
            changes |= {"spec": self._spec, "base_dir": f"{top}{self._folder}", "set_dir": f"{top}{self._set_dir}"}
            changes |= {"file": f"{top}{self._file}"} if self._file and isinstance(self._spec, str) else {}
            self.notes += project.notes
            yield body.model_copy(update=changes)

    def _member(self, cluster: str) -> Member:
        return self._roster.remotes.get(cluster, self._roster.local)


def submit(roster: Roster, surveyor: Surveyor, body: SubmitBody, progress: Progress = unwatched) -> Plan:
    campaign = CampaignOnItsWay(roster, body, progress)
    shares = campaign.shares(_places(roster, surveyor, campaign, body))
    if not shares:
        raise UnreachableError(" ".join(campaign.notes))

    def plan(share: Share, **options: Any) -> Plan:
        with campaign.sent(share, body.model_copy(update=options)) as there:
            return _as_told_here(share.member.ask(lambda station: station.submit(there)), share.member)

    plans: list[Plan] = []
    if shares[1:] or body.dry_run:  # so that a mistake or a conflict leaves nothing half done
        plans = [plan(share, dry_run=True, confirm=None) for share in shares]
        _require_no_twins(plans, body.duplicate)
        if body.confirm not in (None, _joined(plans).fingerprint):
            raise ConflictError("The campaign or its clusters have changed since the plan was made. Look at it again.")
    if not body.dry_run:
        plans = []
        for share in shares:
            try:
                plans.append(plan(share, confirm=None if shares[1:] else body.confirm))
            except TrainonceError as error:
                if not (plans or isinstance(error, UnreachableError)):
                    raise
                done = listed([each.member.name for each in shares[: len(plans)]])
                kind = UnreachableError if isinstance(error, UnreachableError) else ConflictError
                said = f"The arms for {done} are submitted. " * bool(done)
                raise kind(f"{error}\n{said}Submit again, which queues nothing twice.") from None
        with suppress(NotFoundError):
            surveyor.look([f"{campaign.name}/"], members=dict.fromkeys(each.member for each in shares))  # to remember
    whole = _joined(plans)
    whole.notes += dict.fromkeys(campaign.notes)
    whole.campaign_size = campaign.size + sum(arm.new and not body.dry_run for arm in whole.arms)
    return whole


def rehearse(roster: Roster, body: RehearseBody, progress: Progress) -> list[Rehearsed]:
    return on_each_cluster(
        roster, body, progress, lambda share, there: share.member.station.rehearse(there, progress), first=True
    )


def on_each_cluster(
    roster: Roster, body: BodyT, progress: Progress, work: Callable[[Share, BodyT], list[T]], *, first: bool
) -> list[T]:
    """Those that the file names; of a list, only the `first` or all."""
    campaign, found = CampaignOnItsWay(roster, body, progress), list[T]()
    lists = {arm.name: campaign.listed_for(arm) for arm in campaign.arms}
    for place in range(1 if first else max(map(len, lists.values()))):
        for share in campaign.shares({arm: names[place] for arm, names in lists.items() if names[place:]}):
            with campaign.sent(share, body) as there:
                pass  # the work may wait in the queue for hours, which must not hold up other commands
            found += share.member.ask(lambda _, share=share, there=there: work(share, there))  # type: ignore[misc]
    return found


def _places(roster: Roster, surveyor: Surveyor, campaign: CampaignOnItsWay, body: SubmitBody) -> dict[str, str]:
    """An arm that is on record stays where it is, and a branch goes where its parent is."""
    lists = {arm.name: campaign.listed_for(arm) for arm in campaign.arms}
    origins = {arm.name: origin for arm in campaign.arms if (origin := _origin_of(arm, campaign.name))}
    recorded: dict[str, Member] = {}
    for name in dict.fromkeys([campaign.name, *(origin.partition("/")[0] for origin in origins.values())]):
        found = Findings()
        with suppress(NotFoundError):
            found = surveyor.look([f"{name}/"], Selection(archived=True), patient=True, members=roster.everyone)
        campaign.size += len(found.arms) * (name == campaign.name)
        for member, arm in sorted(found.arms, key=lambda each: each[0].name in lists.get(each[1].name, ())):
            recorded[arm.full_name] = member
            if arm.as_of and arm.campaign == campaign.name and lists.pop(arm.name, None):
                campaign.notes.append(
                    f"{arm.full_name} is on {member.name}, which cannot be reached. It was left alone."
                )

    def cluster_of(member: Member, arm: str) -> str:
        return (
            member.name
            if member.remote
            else next((each for each in lists[arm] if each not in roster.remotes), member.name)
        )

    known = [*dict.fromkeys([*recorded, *(f"{campaign.name}/{name}" for name in lists)])]
    branches = (arm for arm in campaign.arms if arm.name in origins and f"{campaign.name}/{arm.name}" not in recorded)
    families = {origin: _Parents(origin, known) for origin in {*origins.values()}}
    parents = {arm.name: parent for arm in branches if (parent := families[origins[arm.name]].of(arm))}
    places, open_lists = {}, dict[tuple[str, ...], list[str]]()
    for name, listed_here in lists.items():
        line = [f"{campaign.name}/{name}"]
        while line[-1] not in recorded and (above := parents.get(line[-1].partition("/")[2])) and above not in line:
            line.append(above)
        if holder := recorded.get(line[-1]):
            places[name] = cluster_of(holder, name)
        else:
            open_lists.setdefault(lists.get(line[-1].partition("/")[2], listed_here), []).append(name)
    for clusters, arms in open_lists.items():
        places |= dict.fromkeys(arms, _first_of(campaign, clusters, arms, body) if clusters[1:] else clusters[0])
    return {name: places[name] for name in lists}


def _origin_of(arm: Stacked, campaign: str) -> str | None:
    """CAMPAIGN/ARM, as far as it is written out."""
    line = arm.tree.get("from")
    named = re.split(r"@|\{\{", line.value)[0].strip() if line and isinstance(line.value, str) else ""
    return (named if "/" in named else f"{campaign}/{named}") if named else None


class _Parents:
    """The arms that one `from` may mean. Seeds and a grid's values pair up by name; the cluster checks the values."""

    def __init__(self, origin: str, known: Sequence[str]) -> None:
        self._origin = origin
        names = [origin] if origin in known else [each for each in known if answers_to(origin.rstrip("-="), each, "")]
        self._parts = {each: {*each.split("-")[1:]} for each in names}
        self._by_seed: dict[str, list[str]] = {}
        for each in names:
            self._by_seed.setdefault("".join(re.findall(r"-s([0-9]+)$", each)), []).append(each)

    def of(self, arm: Stacked) -> str | None:
        seed, parts, fitting = arm.tree.get("seed"), {*arm.name.split("-")[1:]}, [*self._parts]
        if len(self._by_seed) > 1:
            fitting = [*self._by_seed.get(str(seed.plain() if seed else 0), ()), *self._by_seed.get("", ())]
            if not fitting:
                raise arm.tree.nearest(["from"]).origin.error(
                    f"from: for {arm.name}, {self._origin} has no arm with its seed, only {listed([*self._parts])}. "
                    "Give both the same, or name one."
                )
        return max(fitting, key=lambda each: len(self._parts[each] & parts), default=None)


def _first_of(campaign: CampaignOnItsWay, clusters: Sequence[str], arms: Sequence[str], body: SubmitBody) -> str:
    """Each is given a dry run, which also shows whether it has the inputs."""
    trial = body.model_copy(update={"dry_run": True, "hold": False, "confirm": None})
    starts, errors = dict[str, float | None](), dict[str, TrainonceError]()
    for cluster in clusters:
        share = campaign.share(cluster, arms)
        try:
            with campaign.sent(share, trial) as there:
                plan = share.member.ask(lambda station, there=there: station.submit(there))  # type: ignore[misc]
        except (BadInputError, UnreachableError) as error:
            errors[cluster] = error
        else:
            times = [arm.expected_start.timestamp() for arm in plan.arms if arm.expected_start]
            starts[cluster] = max(0.0, min(times) - time.time()) if times else None
    if not starts:
        raise next(iter(errors.values()))
    chosen, said = first_to_start(starts), (f"{name} {_when(seconds)}" for name, seconds in starts.items())
    campaign.notes.append(f"{chosen} was chosen: {', and '.join(said)}.")
    campaign.notes += [f"{name} was passed over. {error}" for name, error in errors.items()]
    return chosen


def _when(seconds: float | None) -> str:
    if seconds is None:
        return "gives no estimate"
    return f"would start it in {format_duration(round(seconds / 60) * 60)}" if seconds >= 60 else "would start it now"


def _as_told_here(plan: Plan, member: Member) -> Plan:
    for arm in plan.arms:
        arm.notes = [*map(member.in_our_paths, arm.notes)]
    if plan.wants_a_tick and member.remote:
        plan.wants_a_tick = False
        plan.notes.append(f"Install the tick there with `trainonce --cluster {member.name} tick --install`.")
    return plan


def _require_no_twins(plans: Sequence[Plan], duplicate: str | None) -> None:
    firsts: dict[str, tuple[int, str]] = {}
    for number, plan in enumerate(plans):
        for arm in (each for each in plan.arms if each.new and not duplicate):
            if (first := firsts.setdefault(arm.digest, (number, arm.name)))[0] != number:
                raise ConflictError(
                    f"{arm.name} and {first[1]} have the same science, so two clusters would train one experiment. "
                    "If that is what you want, say why with --duplicate REASON. Nothing was recorded or queued."
                )


def _joined(plans: Sequence[Plan]) -> Plan:
    if not plans[1:]:
        return plans[0]

    def total(name: str) -> Any:
        return sum(getattr(plan, name) or 0 for plan in plans) or None

    keys = dict.fromkeys(key for plan in plans for key in plan.varies)
    budgeted = all(plan.max_gpu_hours for plan in plans if any(arm.new for arm in plan.arms))
    return Plan(
        campaign=plans[0].campaign,
        campaign_size=0,
        dry_run=plans[0].dry_run,
        fingerprint=hash_json([plan.fingerprint for plan in plans]),
        wants_a_tick=any(plan.wants_a_tick for plan in plans),
        arms=[arm for plan in plans for arm in plan.arms],
        varies={key: [*dict.fromkeys(each for plan in plans for each in plan.varies.get(key, ()))] for key in keys},
        gpu_hours=total("gpu_hours"),
        max_gpu_hours=total("max_gpu_hours") if budgeted else None,
        space=total("space"),
        notes=[*dict.fromkeys(note for plan in plans for note in plan.notes)],
    )
