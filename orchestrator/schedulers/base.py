"""What the rest of trainonce may ask of a scheduler."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from orchestrator.model.observation import JobRef, JobStatus
from orchestrator.model.records import Site, Submission
from orchestrator.model.resources import Resources
from trainonce.errors import TrainonceError

# These change what Slurm's commands do, or describe the job or the rank that we happen to run in.
_NOT_INHERITED = re.compile(
    r"(SLURM|SLURMD|SBATCH|SRUN|SALLOC|SQUEUE|SACCT|SCANCEL|SCONTROL|PMI|PMIX|SUBMITIT|TORCHELASTIC|TRAINONCE)_.*"
    r"|(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)
_INHERITED_ANYWAY = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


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
    avoid: Sequence[str] = ()  # nodes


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

    def warnings(self, resources: Resources) -> list[str]:
        """What the user should know before this is queued."""

    def placement(self, resources: Resources) -> Placement: ...

    def on_every_node(self, resources: Resources, command: Sequence[str]) -> list[list[str]]:
        """From inside a job: the commands that together run `command` once on each node."""


def clean_environment(site: Site) -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED_ANYWAY or not _NOT_INHERITED.fullmatch(name)
    }
    kept.pop("SLURM_CONF", None)  # the arm's cluster, not the one that this shell points to
    return {**kept, **site.environment}


def exports(variables: Mapping[str, object]) -> list[str]:
    return [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
