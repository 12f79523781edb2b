"""Adding, upgrading, listing and removing the clusters that are reached over SSH."""

from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from orchestrator.doctor.findings import CheckResult, problem
from orchestrator.errors import BadInputError, ConflictError, NotFoundError, UnreachableError, listed, suggest
from orchestrator.progress import Progress
from orchestrator.schemas.filters import Selection
from orchestrator.sdk.fleet.checking import examine_fleet
from orchestrator.sdk.fleet.roster import Member, Roster
from orchestrator.sdk.ssh.bootstrap import FOLDER
from orchestrator.sdk.ssh.clusters_file import ClustersFile
from orchestrator.sdk.ssh.entries import SshEntry, entries_among, read_entries, state_folder
from orchestrator.sdk.ssh.installing import MAX_LINE, check_options, install
from orchestrator.sdk.ssh.release import release
from orchestrator.sdk.ssh.remote import Remote
from orchestrator.service.settings import InstallationSettings
from orchestrator.spec.parsing.layers import Clusters
from orchestrator.spec.parsing.nodes import Node, Origin, merge
from trainonce.errors import TrainonceError

SETUP_FILE = f"~/{FOLDER}/setup.sh"


class ListedCluster(BaseModel):
    name: str
    host: str
    release: str | None = Field(description="Of its trainonce, if that has answered.")
    differs: bool = Field(description="Whether that is another than this machine's.")
    arms: int | None = Field(description="When it was last seen, without the archived ones.")
    seen_at: datetime | None
    error: str | None = Field(description="Why it could not be asked.")


class AddedCluster(BaseModel):
    cluster: ListedCluster
    file: str = Field(description="Which has its entry.")
    findings: list[CheckResult]


class ClusterUpgrade(BaseModel):
    name: str
    outcome: Literal["upgraded", "current", "failed"]
    before: str | None
    release: str | None
    error: str | None = None


class Enrolment:
    def __init__(self, settings: InstallationSettings, actor: str) -> None:
        if settings.url:
            raise BadInputError("Clusters with `ssh` are reached from this machine itself. Unset TRAINONCE_URL.")
        self._settings, self._actor, self._file = settings, actor, ClustersFile(settings.home)

    def add(
        self,
        name: str,
        host: str,
        *,
        python: str | None,
        setup: Sequence[str],
        root: str | None,
        template: str | None,
        progress: Progress,
    ) -> AddedCluster:
        """The entry is written only once the installation works."""
        check_options(python, setup)
        keys = {key: value for key, value in (("root", root), ("template", template)) if value is not None}
        for key in (key for key, text in keys.items() if not (text.isprintable() and 0 < len(text) <= MAX_LINE)):
            raise BadInputError(f"--{key} must be one line of 1 to {MAX_LINE} characters.")
        if template and ("/" in template or template.endswith(".yaml")):
            keys["template"] = str(Path(template).expanduser().absolute())
        entry, keys = self._plan(name, host, keys)
        if entry.command and (python or setup):
            raise BadInputError(
                f"{name} has an `ssh.command` of its own, which --python and --setup would not change. Take it out of "
                f"{self._file.path}, or leave them out."
            )
        self._settings.make_home()
        with closing(Remote(entry)) as remote:
            remote.warns = False
            platform = install(remote, python, setup, progress)
        self._file.put(name, keys)
        with closing(self._roster(name)) as roster:
            findings = examine_fleet(roster, None, [f"cluster='{name}'"], None, progress)
            view = _view(roster.remotes[name])
        if not (platform.has_slurm or entry.command):
            findings = [self._without_slurm(name, each) for each in findings]
        return AddedCluster(cluster=view, file=str(self._file.path), findings=findings)

    def upgrade(self, names: Sequence[str], progress: Progress) -> list[ClusterUpgrade]:
        """Those that are named, or else all that differ. One that fails does not keep the others back."""
        with closing(self._roster()) as roster:
            members = [self._named(roster, name) for name in dict.fromkeys(names)] or [*roster.remotes.values()]
            # All logins come first, so that no progress bar is drawn over a prompt.
            greetings = roster.side_by_side(members, lambda member: _remote(member).greet().release)
            return [_upgrade(member, said, bool(names), progress) for member, said in greetings.items()]

    def all(self) -> list[ListedCluster]:
        with closing(self._roster()) as roster:
            views = roster.side_by_side(roster.remotes.values(), _view).values()
            for error in (each for each in views if isinstance(each, TrainonceError)):
                raise error
            return [each for each in views if isinstance(each, ListedCluster)]

    def remove(self, name: str, *, anyway: bool) -> ListedCluster:
        """The cluster is not asked, since it may be gone."""
        with closing(self._roster()) as roster:
            member = self._named(roster, name)
            arms = member.memory.recall([], Selection(archived=True)).arms
            if not anyway and (moving := [arm.full_name for arm in arms if arm.moving or arm.moving_to]):
                raise ConflictError(
                    f"When {name} was last seen, these had not ended there: {listed(moving)}. They would go on unseen, "
                    "and could be submitted again elsewhere. Cancel or move them, or add --yes."
                )
            view = _as_remembered(member, None)
            self._file.drop(name)
            with suppress(TrainonceError):  # there may be no ssh any more
                _remote(member).host.disconnect()
        for suffix in ("json", "lock", "installed"):
            (state_folder(self._settings.home) / f"{name}.{suffix}").unlink(missing_ok=True)
        return view

    def _plan(self, name: str, host: str, keys: dict[str, str]) -> tuple[SshEntry, dict[str, str]]:
        """The entry as it will be, and the keys to write. All is checked before anything is touched."""
        home, clusters = self._settings.home, self._file.clusters()
        if (known := entries_among(clusters, home).get(name)) is None:
            keys = {"ssh": host, **keys}
        elif known.host != host:
            raise ConflictError(
                f"{name} is already the cluster at {known.host}. Choose another name, or change its `ssh` in "
                f"{self._file.path}."
            )
        given = Node.wrap(keys, Origin("cluster add", None, home))
        clusters[name] = merge(clusters[name], given) if name in clusters else given
        entry = (entries := entries_among(clusters, home))[name]
        for other in entries.values():
            if not known and other is not entry and (other.host, other.command) == (host, None):
                raise ConflictError(f"{host} is already the cluster {other.name}, and its arms would all count twice.")
        profiles = Clusters.load(home)
        profiles.known[name] = clusters[name]
        profiles.profile(name)
        return entry, keys

    def _without_slurm(self, name: str, finding: CheckResult) -> CheckResult:
        if (finding.check, finding.status) != (f"{name}: scheduler", "problem"):
            return finding
        return problem(
            finding.check,
            "A login shell there has no sbatch on its PATH.",
            f"If a module gives it, run this again with --setup 'module load slurm'. To run jobs on that host itself, "
            f"give {name} `scheduler: local` in {self._file.path}.",
        )

    def _roster(self, only: str | None = None) -> Roster:
        self._file.clusters()  # a file that cannot be read must not pass for an empty one
        roster = Roster(self._settings, read_entries(self._settings.home), self._actor, only)
        for member in roster.remotes.values():
            _remote(member).warns = False
        return roster

    def _named(self, roster: Roster, name: str) -> Member:
        if name not in roster.remotes:
            hint = suggest(name, roster.remotes, "clusters with `ssh`")
            raise NotFoundError(f"{self._file.path} has no cluster {name[:100]!r} with `ssh`. {hint}")
        return roster.remotes[name]


def _remote(member: Member) -> Remote:
    assert member.remote is not None
    return member.remote


def _view(member: Member) -> ListedCluster:
    try:
        member.memory.note([], Selection(), member.ask(lambda station: station.look([], Selection(), False)))
    except TrainonceError as error:
        return _as_remembered(member, str(error))
    return _as_remembered(member, None)


def _as_remembered(member: Member, error: str | None) -> ListedCluster:
    remote, seen_at = _remote(member), member.memory.seen_at
    theirs = remote.hello.release if remote.hello else None
    return ListedCluster(
        name=member.name,
        host=remote.entry.host,
        release=theirs,
        differs=theirs not in (None, release()),
        arms=len(member.memory.recall([], Selection()).arms) if seen_at else None,
        seen_at=seen_at,
        error=error,
    )


def _upgrade(member: Member, said: str | TrainonceError, named: bool, progress: Progress) -> ClusterUpgrade:
    before, remote = said if isinstance(said, str) else None, _remote(member)
    if before == release() and not named:
        return ClusterUpgrade(name=member.name, outcome="current", before=before, release=before)
    try:
        # A second login that fails might have the site bar this machine.
        if isinstance(said, TrainonceError) and not (isinstance(said, UnreachableError) and remote.host.has_let_us_in):
            raise said
        install(remote, None, (), progress)
    except TrainonceError as error:
        return ClusterUpgrade(name=member.name, outcome="failed", before=before, release=before, error=str(error))
    return ClusterUpgrade(name=member.name, outcome="upgraded", before=before, release=release())
