"""What a scheduler can say about jobs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from orchestrator.model.history import Allocation, History
from orchestrator.model.records import Outcome, Site, Submission
from trainonce.storage import Record

# Slurm's reasons for a job that will wait for ever, unless someone acts.
STUCK = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|PartitionInactive|Invalid(Account|QOS)|BadConstraints|JobHeld"
    r"|DependencyNeverSatisfied|(Assoc|QOS)Max\w*PerJob|launch failed|not permitted to use"
)
_AT_A_LIMIT = re.compile(r"(Assoc|QOS)(Grp|Max|Job|Resource)|Association(Job|Resource)Limit|Max\w+PerAccount")


class Phase(Enum):
    PENDING = auto()
    RUNNING = auto()  # and every state that we do not know: an unknown state is alive
    ENDING = auto()  # being killed or cleaned up; its processes may still exist
    ENDED = auto()
    ABSENT = auto()  # it had an id before we asked, and the scheduler does not know it
    UNSEEN = auto()  # it had no id before we asked, so it may yet appear


@dataclass(frozen=True)
class JobRef:
    """A job is its token. Ids are reused, and one may never have been recorded."""

    token: str
    name: str
    job_id: str | None = None
    cluster: str | None = None
    settled: bool = False  # its outcome is on record, so it is not worth a search of the accounts
    joined: bool = False  # it is a step, named `name`, of the user's own job `job_id`
    started: bool = False


@dataclass(frozen=True)
class JobStatus:
    phase: Phase
    job_id: str | None = None
    cluster: str | None = None
    state: str | None = None  # the scheduler's own word
    reason: str | None = None
    cause: Outcome | None = None  # why it ended, or is about to
    time_left: float | None = None
    time_limit: float | None = None
    nodes: str | None = None  # that it has, or had
    who: str | None = None  # the other user who cancelled it
    expected_start: float | None = None  # of one that waits, if the scheduler has an estimate

    @property
    def alive(self) -> bool:
        return self.phase in (Phase.PENDING, Phase.RUNNING, Phase.ENDING)

    @property
    def over(self) -> bool:
        return self.phase in (Phase.ENDED, Phase.ABSENT)

    @property
    def at_a_limit(self) -> bool:
        """Whether it waits for other jobs of its user or its account to end."""
        reason = self.reason or ""
        return self.phase is Phase.PENDING and bool(_AT_A_LIMIT.search(reason)) and not STUCK.search(reason)

    def submission(self) -> Submission:
        assert self.job_id is not None
        return Submission(job_id=self.job_id, cluster=self.cluster)


# By token. A token that is missing was not asked about, or the question failed: that is no news.
Observation = Mapping[str, JobStatus]


def reference(allocation: Allocation) -> JobRef:
    cluster = allocation.submission.cluster if allocation.submission else None
    # A job that got SIGTERM and no answer to why takes it for a preemption, though it may have been a cancel.
    # Nor could one that was cancelled learn by whom.
    ending = allocation.ending
    settled = ending is not None and (ending.evicted or ending.outcome not in (Outcome.PREEMPTED, Outcome.CANCELLED))
    joined = allocation.intent.joined is not None
    return JobRef(
        allocation.token, allocation.intent.name, allocation.job_id, cluster, settled, joined, not allocation.pending
    )


def jobs_of_interest(history: History) -> list[JobRef]:
    """Open allocations; withdrawn ones, whose jobs can turn up late; and the last two that ran, which may linger."""
    here = history.allocations_here
    owners = {a.intent.name: a for a in here}.values()  # a job with several allocations belongs to its last
    started = sorted(allocation.number for allocation in owners if allocation.started and not allocation.stood_aside)
    recent = started[-2:][0] if started else 0
    # One that took an scancel for a preemption counts until a later one has trained, since those may die unheard.
    for allocation in reversed(here):
        if allocation.ending and allocation.ending.outcome is Outcome.PREEMPTED:
            recent = min(recent, allocation.number)
        if allocation.ending and allocation.ending.startup_seconds is not None:
            break
    return [reference(a) for a in owners if a.ending is None or not a.started or a.number >= recent]


@dataclass(frozen=True)
class Holder:
    attempt: int
    allocation: int  # 0 for a command
    token: str
    job_id: str
    ttl: float
    tombstone: str | None = None  # the hand-off after which nothing may train here


@dataclass(frozen=True)
class Claim:
    """The newest generation, as a newcomer sees it."""

    generation: int
    holder: Holder
    heartbeat: int | None
    release: Record | None


def queue_key(kind: str, site: Site) -> tuple[str, ...]:
    """Equal for arms whose jobs are in the same queue, so that one question covers them all."""
    return (
        (kind, str(site.uid), site.environment.get("SLURM_CONF", ""))
        if kind == "slurm"
        else (kind, site.host, site.spool)
    )
