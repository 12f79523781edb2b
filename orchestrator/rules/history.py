"""The records of an arm directory, and what follows from them alone."""

import itertools
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.spec.models import ArmSpec, Resources

Purpose = Literal["train", "after"]


class State(StrEnum):
    HELD = "held"
    QUEUED = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    FAILED = "failed"
    HANDED_OFF = "handed_off"

    @property
    def moving(self) -> bool:
        """Whether the arm will change state with nobody's help."""
        return self in (State.QUEUED, State.RUNNING, State.STOPPING)


class Outcome(StrEnum):
    FINISHED = "finished"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    CANCELLED = "cancelled"
    NODE_FAILURE = "node_failure"
    OUT_OF_MEMORY = "out_of_memory"
    HANG = "hang"
    CRASHED = "crashed"
    REFUSED = "refused"
    SUPERSEDED = "superseded"
    LOST = "lost"
    UNUSED = "unused"


class Stored(BaseModel):
    """Fields that this release does not know are ignored, so that a later one can add some."""

    model_config = ConfigDict(frozen=True)


class Site(Stored):
    """Where an arm was submitted. Later jobs are queued alike, whoever queues them."""

    python: str
    lease_ttl: float
    host: str
    uid: int
    spool: str  # of the local scheduler
    local_cpus: int | None = None
    environment: dict[str, str] = Field(default_factory=dict)


class ArmRecord(Stored):
    id: str
    campaign_id: str
    time: float
    by: str
    held: bool = False
    duplicate_reason: str | None = None
    site: Site
    spec: ArmSpec


class Request(Stored):
    """One entry of `control/`. Entries are numbered and created once, so all readers see one order."""

    kind: Literal["cancel", "fail", "resume", "amend", "restart"]
    time: float
    by: str
    reason: str
    now: bool = False  # cancel: do not wait for a save
    allocations: tuple[int, ...] = ()  # cancel: those whose scancel this request follows from
    after: int = 0  # resume: failures up to this allocation are forgiven,
    live: tuple[int, ...] = ()  # except in these, which had not ended yet
    spec: ArmSpec | None = None  # amend, restart


class Intent(Stored):
    token: str
    name: str
    time: float
    resources: Resources
    avoid: tuple[str, ...] = ()  # nodes
    purpose: Purpose = "train"


class Unanswered(Stored):
    """Why it is not known whether a job was queued."""

    reason: str


class Submission(Stored):
    job_id: str
    cluster: str | None = None


class Start(Stored):
    """Created once: by the job as its first act, or by someone who wants the job never to train."""

    time: float
    job_id: str | None = None
    nodes: str | None = None
    withdrawn: "Ending | None" = None


class Ending(Stored):
    outcome: Outcome
    reason: str
    time: float
    sealed: int | None = None  # the newest checkpoint that it resumed from or saved
    until: int | None = None  # the target that it was started with
    fatal: bool = False  # trying again would not help
    external: bool = False  # it was cancelled through the scheduler, not through us
    back_off: bool = False  # it could not be queued just now
    evicted: bool = False  # someone else ended it while it ran, and its job is to be removed
    failed_rank: int | None = None
    failed_node: str | None = None
    log: tuple[str, ...] = ()  # the decisive lines
    update_seconds: float | None = None
    save_seconds: float | None = None
    between_saves: float | None = None  # seconds, for a script that keeps its own cadence


@dataclass(frozen=True)
class Allocation:
    number: int
    intent: Intent
    submission: Submission | None = None
    start: Start | None = None
    ending: Ending | None = None
    unanswered: Unanswered | None = None

    @property
    def token(self) -> str:
        return self.intent.token

    @property
    def job_id(self) -> str | None:
        return self.submission.job_id if self.submission else self.start.job_id if self.start else None

    @property
    def trains(self) -> bool:
        return self.intent.purpose == "train"

    @property
    def started(self) -> bool:
        return self.start is not None and self.start.withdrawn is None

    @property
    def pending(self) -> bool:
        return self.start is None and self.ending is None

    @property
    def running(self) -> bool:
        return self.started and self.ending is None


@dataclass(frozen=True)
class History:
    """One attempt's allocations, with all of the arm's requests."""

    arm: ArmRecord
    requests: tuple[Request, ...] = ()
    allocations: tuple[Allocation, ...] = ()
    attempt: int = 1

    @cached_property
    def own_requests(self) -> tuple[Request, ...]:
        """From the restart that began this attempt, up to the one that ended it."""
        attempts = itertools.accumulate((request.kind == "restart" for request in self.requests), initial=1)
        next(attempts)
        return tuple(
            request for request, attempt in zip(self.requests, attempts, strict=True) if attempt == self.attempt
        )

    @property
    def begun(self) -> bool:
        """False while the restart that began this attempt, and so its spec, cannot be seen yet."""
        return self.attempt == 1 or bool(self.own_requests)

    @cached_property
    def replaced_by(self) -> Request | None:
        restarts = [request for request in self.requests if request.kind == "restart"]
        return restarts[self.attempt - 1] if len(restarts) >= self.attempt else None

    @cached_property
    def spec(self) -> ArmSpec:
        return next((request.spec for request in reversed(self.own_requests) if request.spec), self.arm.spec)

    @property
    def specs(self) -> list[ArmSpec]:
        """Every one that the arm has had, in any attempt."""
        return [self.arm.spec, *(request.spec for request in self.requests if request.spec)]

    @cached_property
    def halt(self) -> Request | None:
        """The cancel, failure or restart that has stopped this attempt, if one has."""
        last = next((request for request in reversed(self.own_requests) if request.kind != "amend"), None)
        return last if last and last.kind in ("cancel", "fail") else self.replaced_by

    @property
    def held(self) -> bool:
        return self.arm.held and all(request.kind == "amend" for request in self.requests)

    @property
    def sealed(self) -> int | None:
        """The highest update that an ended allocation knew to be saved."""
        known = (allocation.ending.sealed for allocation in self.allocations if allocation.ending)
        return max((update for update in known if update is not None), default=None)

    @property
    def last_sealed(self) -> int:
        """The update that the latest allocation to know of one left saved, or 0. A fallback puts it below `sealed`."""
        endings = (allocation.ending for allocation in reversed(self.allocations))
        return next((ending.sealed for ending in endings if ending and ending.sealed), 0)

    @cached_property
    def completed_by(self) -> Allocation | None:
        for allocation in reversed(self.allocations):
            last = allocation.ending
            if last is None or not (allocation.started and allocation.trains):
                continue
            if last.outcome is Outcome.FINISHED:
                target = self.spec.target
                return (
                    allocation
                    if last.until == target or (target is not None and target <= (last.sealed or 0))
                    else None
                )
            if last.sealed is not None:
                break
        return None

    @property
    def completion(self) -> Ending | None:
        return self.completed_by.ending if self.completed_by else None

    @property
    def goes_on(self) -> bool:
        return not (self.held or self.halt or self.completion)

    def resources_for(self, purpose: Purpose) -> Resources:
        return self.spec.resources if purpose == "train" else self.spec.after_resources

    def forgiven(self, allocation: Allocation) -> bool:
        resume = next((request for request in reversed(self.own_requests) if request.kind == "resume"), None)
        return resume is not None and allocation.number <= resume.after and allocation.number not in resume.live

    def accounts_for(self, allocation: Allocation) -> bool:
        """Whether we know already why this allocation's job was cancelled."""
        evicted = allocation.ending is not None and allocation.ending.evicted
        return evicted or any(allocation.number in request.allocations for request in self.own_requests)

    @property
    def open_numbers(self) -> tuple[int, ...]:
        return tuple(allocation.number for allocation in self.allocations if allocation.ending is None)
