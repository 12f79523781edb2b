"""What the rest of trainonce may ask of a scheduler."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from orchestrator.model.environment import Environment, for_a_command
from orchestrator.model.observation import JobRef, JobStatus
from orchestrator.model.records import Site, Submission
from orchestrator.model.resources import Resources
from trainonce.errors import TrainonceError


class SchedulerError(TrainonceError):
    """The scheduler gave no answer. That says nothing about any job, not even one being submitted."""


class RefusedError(TrainonceError):
    """The scheduler said no."""

    def __init__(self, message: str, *, temporary: bool = False) -> None:
        super().__init__(message)
        self.temporary = temporary


@dataclass(frozen=True)
class JobRequest:
    name: str
    token: str
    resources: Resources
    after: Sequence[str]  # job ids that must have ended first, in whatever way
    command: Sequence[str]
    folder: Path
    log: Path
    site: Site  # as it is now, which an amendment may have changed since the scheduler was made
    avoid: Sequence[str] = ()  # nodes
    environment: Environment | None = None  # by default, that of this process


@dataclass(frozen=True)
class Placement:
    """Where the job that we are running in is."""

    job_id: str
    nodes: str
    host: str  # as the scheduler calls it
    address: str  # of this host, for the other nodes
    bind: str  # what to listen on so that they get through
    shield: bool  # the scheduler signals every process, not only the supervisor


class Scheduler(Protocol):
    def within_reach(self) -> bool:
        """Whether this user, on this host, can queue and cancel the arm's jobs."""

    def script(self, job: JobRequest) -> str:
        """The very script that `submit` would queue."""

    def submit(self, job: JobRequest) -> Submission: ...

    def observe(self, jobs: Sequence[JobRef]) -> dict[str, JobStatus]:
        """The status of each, by token, from one question."""

    def cancel(self, job: JobRef) -> None: ...

    def requeue(self, job_id: str) -> None:
        """From inside that job: have it ended, and run again from the top."""

    def would_start_in(self, job: JobRequest) -> float | None:
        """In how many seconds such a job would start if it were queued now. None if the scheduler does not say."""

    def put_behind(self, job: JobRef, after: Sequence[str]) -> None:
        """Change the jobs that a waiting one is behind. Behind none, it waits only for nodes."""

    def is_quiet(self) -> bool:
        """Whether it is known that no job of any user waits for nodes."""

    def kept_waiting_by_a_limit(self) -> set[str]:
        """The names of this user's jobs that wait because of a limit on their jobs or resources."""

    def warnings(self, resources: Resources) -> list[str]:
        """What the user should know before this is queued."""

    def placement(self, resources: Resources) -> Placement: ...

    def on_every_node(self, resources: Resources, command: Sequence[str]) -> list[list[str]]:
        """From inside a job: the commands that together run `command` once on each node."""


Schedulers = Callable[[str, Site], Scheduler]  # from a spec's kind of scheduler, and an arm's site


def clean_environment(site: Site, recorded: Environment | None = None) -> dict[str, str]:
    return for_a_command(recorded.variables if recorded else None, os.environ, site.environment)


def exports(variables: Mapping[str, object]) -> list[str]:
    return [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
