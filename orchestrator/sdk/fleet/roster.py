"""The installations that this machine knows, and asking them side by side."""

import fcntl
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from orchestrator.errors import BadInputError, Problem, SpecError, UnavailableError, UnreachableError, suggest
from orchestrator.sdk.ssh.entries import LOCAL, SshEntry, state_folder
from orchestrator.sdk.ssh.openssh import CONNECT_TIMEOUT
from orchestrator.sdk.ssh.remote import Remote, RemoteStation
from orchestrator.service.settings import InstallationSettings
from orchestrator.spec.parsing.layers import Clusters, is_of_the_cluster
from orchestrator.spec.parsing.nodes import Node, merge
from trainonce.errors import TrainonceError
from trainonce.storage import Storage

if TYPE_CHECKING:
    from orchestrator.schemas.station import Station
    from orchestrator.schemas.transfers import Aspirant, Elsewhere, Grounds
    from orchestrator.sdk.fleet.memory import ClusterMemory

log = logging.getLogger(__name__)
T = TypeVar("T")
PATIENCE = 2.0  # seconds that a look waits for a host which gives no sign of life
DEFAULT_ROOT = "~/runs"
_LONGEST_PAUSE = 120.0


class Member:
    """One installation. This machine's has no `remote`."""

    def __init__(self, name: str, roster: "Roster", entry: SshEntry | None) -> None:
        self.name, self._roster = name, roster
        self.remote = Remote(entry, self._answer) if entry else None
        self._failures, self._failure = 0, UnreachableError()
        self._shunned = 0.0, 0.0  # until when, by looks and by other calls
        self.attended = False  # then, once it has failed, it is tried again by its attendant alone
        self._grounds: dict[str, Grounds] = {}
        self._local: Station | None = None
        self._opening = threading.Lock()

    @cached_property
    def memory(self) -> "ClusterMemory":
        from orchestrator.sdk.fleet.memory import ClusterMemory

        assert self.remote is not None
        return ClusterMemory(state_folder(self._roster.settings.home) / f"{self.name}.json", self.remote.entry.host)

    @property
    def outage(self) -> UnreachableError | None:
        """Why the last call got no answer."""
        return self._failure if self._failures else None

    @property
    def station(self) -> "Station":
        """Its calls wait for as long as it takes."""
        return self._station(None)

    def ask(self, question: "Callable[[Station], T]", *, patient: bool = True, attendant: bool = False) -> T:
        """A cluster that has just failed to answer is not tried again at once, or a site might bar this machine."""
        began = time.monotonic()
        if not attendant and (self._failures if self.attended else began < self._shunned[patient]):
            raise self._failure.with_traceback(None)
        try:
            answer = question(self._station(None if patient else PATIENCE))
        except UnreachableError as error:
            if error.cluster == self.name:  # in a copy it may be the other end's
                self._failures, self._failure, now = self._failures + 1, error, time.monotonic()
                spent = min(now - began, CONNECT_TIMEOUT)
                pause = min(2.0 ** min(self._failures, 10) / 2, _LONGEST_PAUSE)
                self._shunned = now + max(pause, 5 * spent), now + spent * (patient and spent > PATIENCE)
            raise
        except TrainonceError as error:
            self._failures = 0
            raise self._told_here(error) from None
        self._failures, self._shunned = 0, (0.0, 0.0)
        return answer

    def close(self) -> None:
        if opened := self.remote or self._local:
            opened.close()

    def profile(self, clusters: Clusters, name: str | None = None) -> Node:
        """With a root that is never relative."""
        profile = clusters.profile(name or self.name)
        root = profile.get("root")
        if self.remote is None:
            text = str(root.path("root") if root else Path("runs").absolute())
        else:
            text = root.string("root") if root else DEFAULT_ROOT
        return merge(profile, Node.wrap({"root": text if is_of_the_cluster(text) else f"~/{text}"}, profile.origin))

    def grounds(self, name: str | None = None) -> "Grounds":
        """`name` is one of this machine's own clusters."""
        if (name := name or self.name) not in self._grounds:
            clusters = Clusters.load(self._roster.settings.home)
            root, paths = self.profile(clusters, name).value["root"].value, paths_of(clusters.known[name])
            caller = self._roster.caller if self.remote else ""
            self._grounds[name] = found = self.ask(lambda station: station.grounds(root, caller, paths))
            if self.remote:
                self.memory.set("sent", found.sent)
                self.memory.set("installation", found.installation)
        return self._grounds[name]

    def in_our_paths(self, text: str) -> str:
        """Of a message that may name its copy of our files."""
        sent = self.memory.get("sent") if self.remote else None
        return text.replace(f"{sent}/", "/") if sent else text

    @contextmanager
    def sending(self) -> Iterator[None]:
        """From the sending of files until they have been read there, so that no other command changes them."""
        (folder := state_folder(self._roster.settings.make_home())).mkdir(exist_ok=True)
        with (folder / f"{self.name}.lock").open("a") as lock:
            with suppress(OSError):  # this file system has no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _station(self, patience: float | None) -> "Station":
        if self.remote:
            return cast("Station", RemoteStation(self.remote, patience))
        with self._opening:
            if self._local is None:
                from orchestrator.sdk.fleet.station import LocalStation

                elsewhere = partial(self._roster.twins_beside, self)
                self._local = cast("Station", LocalStation(self._roster.settings, self._roster.actor, elsewhere))
            return self._local

    def _answer(self, question: Any) -> Any:
        from orchestrator.schemas.transfers import Aspirant

        return self._roster.twins_beside(self, [*map(Aspirant.model_validate, question)]).model_dump(mode="json")

    def _told_here(self, error: TrainonceError) -> TrainonceError:
        if self.remote is None or getattr(error, "cluster", None):
            return error
        if isinstance(error, SpecError):
            told = (self.in_our_paths(f"{each.message} (on {self.name})") for each in error.problems)
            problems = zip(error.problems, told, strict=True)
            error = SpecError(Problem(self.in_our_paths(each.file), each.line, text) for each, text in problems)
        else:
            error = type(error)(f"{self.name}: {self.in_our_paths(str(error))}")
        vars(error)["cluster"] = self.name
        return error


class Roster:
    def __init__(
        self, settings: InstallationSettings, entries: Mapping[str, SshEntry], actor: str, only: str | None = None
    ) -> None:
        """With `only`, the other clusters are asked nothing but whether they have an arm."""
        self.settings, self.actor = settings, actor
        self.local = Member(LOCAL, self, None)
        self.remotes = {name: Member(name, self, entry) for name, entry in entries.items()}
        self.only = self.named(only) if only else None

    def close(self) -> None:
        for member in (self.local, *self.remotes.values()):
            member.close()

    @property
    def everyone(self) -> list[Member]:
        """This machine counts once it has a database."""
        used = self.settings.database_url or (self.settings.home / "trainonce.db").exists()
        return [*([self.local] if used else []), *self.remotes.values()]

    @property
    def chosen(self) -> list[Member]:
        return [self.only] if self.only else self.everyone

    def named(self, cluster: str) -> Member:
        """The installation that has a cluster."""
        if cluster in self.remotes:
            return self.remotes[cluster]
        if cluster != LOCAL and cluster not in (known := Clusters.load(self.settings.home).known):
            raise BadInputError(f"There is no cluster {cluster[:100]!r}. {suggest(cluster, known, 'clusters')}")
        return self.local

    @cached_property
    def caller(self) -> str:
        """What tells this machine's files from those of the user's other machines."""
        (folder := state_folder(self.settings.make_home())).mkdir(exist_ok=True)
        Storage().create(folder / ".this-machine", {"name": secrets.token_hex(4)})
        return str(json.loads((folder / ".this-machine").read_bytes())["name"])

    def side_by_side(self, members: Iterable[Member], work: Callable[[Member], T]) -> dict[Member, T | TrainonceError]:
        """The threads are daemons, so that Ctrl-C need not wait for any cluster."""
        answers: dict[Member, Any] = dict.fromkeys(members)

        def run(member: Member) -> None:
            try:
                answers[member] = work(member)
            except OSError as error:
                answers[member] = UnavailableError(f"{member.name}: {error}.")
            except Exception as error:
                answers[member] = error

        threads = [threading.Thread(target=copy_context().run, args=(run, each), daemon=True) for each in answers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for fault in (each for each in answers.values() if isinstance(each, Exception)):
            if not isinstance(fault, TrainonceError):
                raise fault
        return answers

    def ask_all(
        self, question: "Callable[[Station], T]", members: Iterable[Member] | None = None, *, patient: bool = True
    ) -> tuple[dict[Member, T], dict[Member, TrainonceError]]:
        """The answers, and why each of the others gave none. Bad input is raised."""
        said = self.side_by_side(
            self.chosen if members is None else members, lambda m: m.ask(question, patient=patient)
        )
        failures = {member: each for member, each in said.items() if isinstance(each, TrainonceError)}
        for error in (each for each in failures.values() if isinstance(each, BadInputError)):
            raise error
        return {member: cast(T, each) for member, each in said.items() if member not in failures}, failures

    def twins_beside(self, asking: Member, aspirants: "list[Aspirant]") -> "Elsewhere":
        from orchestrator.schemas.transfers import Elsewhere

        others = (member for member in self.everyone if member is not asking)
        found, failures = self.ask_all(lambda station: station.twins(aspirants), others)
        twins = {name: f"{twin} on {member.name}" for member, each in found.items() for name, twin in each.items()}
        return Elsewhere(twins=twins, unasked=[*map(str, failures.values())])


def paths_of(cluster: Node) -> dict[str, str]:
    paths = cluster.get("paths")
    return {name: each.string(name).rstrip("/") for name, each in paths.mapping("paths").items()} if paths else {}
