"""The records of an arm directory, and the words for states and outcomes."""

from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import is_unset
from orchestrator.model.reasons import Reason, code_of
from orchestrator.model.resources import Resources

Purpose = Literal["train", "after", "evaluate"]
Activity = Literal["queued", "starting", "training", "saving", "redone", "other"]
SpaceKind = Literal["checkpoints", "output", "set_aside", "earlier_attempts", "code", "logs"]
VISIBLE_TTLS = 2
FIRST_LEVEL = 1  # of the kinds of request that every release knows
SECOND_LEVEL = 2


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

    model_config = ConfigDict(frozen=True, defer_build=True)


class Explained(Stored):
    reason: str
    code: Reason = Reason.OTHER

    @model_validator(mode="before")
    @classmethod
    def _with_a_code(cls, record: Any) -> Any:
        """The first release stored none, and a later one may have more."""
        if isinstance(record, dict) and record.get("code") not in tuple(Reason):
            return {**record, "code": code_of(str(record.get("reason")))}
        return record


class Site(Stored):
    """Where an arm was submitted. Later jobs are queued alike, whoever queues them."""

    python: str
    lease_ttl: float
    host: str
    uid: int
    spool: str  # of the local scheduler
    local_cpus: int | None = None
    environment: dict[str, str] = Field(default_factory=dict)  # the few variables that find programs and the cluster
    recorded: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")  # the name of the record of all the others
    home: str | None = None  # which has spare copies of what a purge may take from the root

    @property
    def spares(self) -> Path | None:
        return Path(self.home) if self.home else None

    @property
    def visible_within(self) -> float:
        """What one host has written shows on the others. NFS may deny it for 60 s, which is the usual TTL."""
        return VISIBLE_TTLS * self.lease_ttl

    @property
    def patience(self) -> float:
        """For storage that answers with errors."""
        return 10 * self.lease_ttl


class Runtime(Stored):
    """A copy of our own code under the arm's root, which jobs run whatever is installed later."""

    digest: str = Field(pattern="^[0-9a-f]{64}$")
    level: int  # of the newest kinds of request that it knows


class ArmRecord(Stored):
    id: str
    campaign_id: str
    time: float
    by: str
    held: bool = False
    duplicate_reason: str | None = None
    site: Site
    spec: ArmSpec
    runtime: Runtime | None = None


class Handoff(Stored):
    """One move of an arm. Its id ties the requests on both sides to the tombstone, the bundle and the receipt."""

    id: str = Field(pattern="^[0-9a-f]{16}$")
    source: str  # an installation
    to: str | None = None
    out: str
    cluster: str | None = None  # what a `move` calls that installation


class Brought(Stored):
    """A checkpoint that came in a bundle."""

    update: int
    path: str
    size: int


class Saved(Stored):
    """One sealed checkpoint of an arm."""

    update: int
    path: str  # below the arm's directory
    seal: str  # the digest of its files


class Labels(Stored):
    """A change to them. What is None stays as it is."""

    add: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()
    note: str | None = None
    archived: bool | None = None


class BaseRequest(Stored):
    """One entry of `control/`. Entries are numbered and created once, so all readers see one order."""

    # A job reads the kinds up to the level of its own release. A release that adds kinds gives them the next one.
    level: ClassVar[int] = FIRST_LEVEL

    kind: str
    time: float
    by: str
    reason: str
    through: int = 0  # the first of those that an arm came back with: it counts once all up to this number show
    runtime: Runtime | None = None  # of the jobs that are queued from now on
    of_origin: bool = Field(default=False, exclude_if=is_unset)  # a branch stops, or goes on, because its parent has


class CancelRequest(BaseRequest):
    kind: Literal["cancel"] = "cancel"
    now: bool = False  # do not wait for a save
    allocations: tuple[int, ...] = ()  # those whose scancel this request follows from
    who: str | None = None  # the other user, such as an administrator, who ran that scancel
    hold: bool = Field(default=False, exclude_if=is_unset)  # its budget is spent


class FailRequest(BaseRequest, Explained):
    kind: Literal["fail"] = "fail"


class ResumeRequest(BaseRequest):
    kind: Literal["resume"] = "resume"
    after: int = 0  # failures up to this allocation are forgiven,
    live: tuple[int, ...] = ()  # except in these, which had not ended yet


class AmendRequest(BaseRequest):
    """New settings or labels, another environment, or the deletion of a checkpoint that the settings called for."""

    kind: Literal["amend"] = "amend"
    spec: ArmSpec | None = None
    site: Site | None = None
    reopens: int = 0  # the script's own end may have moved since this allocation reached it
    deleted: int | None = None  # the update whose checkpoint was deleted,
    after: int = 0  # after this allocation
    labels: Labels | None = Field(default=None, exclude_if=is_unset)


class RestartRequest(BaseRequest):
    kind: Literal["restart"] = "restart"
    spec: ArmSpec
    hold: bool = False


class ResealRequest(BaseRequest):
    kind: Literal["reseal"] = "reseal"


class HandoffRequest(BaseRequest):
    kind: Literal["handoff"] = "handoff"
    handoff: Handoff
    now: bool = False  # do not wait for a save


class BundledRequest(BaseRequest):
    kind: Literal["bundled"] = "bundled"
    handoff: Handoff


class AdoptRequest(BaseRequest):
    kind: Literal["adopt"] = "adopt"
    handoff: Handoff
    spec: ArmSpec
    site: Site
    after: int = 0  # the allocations up to this one came with it, and their failures are forgiven
    hold: bool = False
    checkpoints: tuple[Brought, ...] = ()


class ReclaimRequest(BaseRequest):
    kind: Literal["reclaim"] = "reclaim"
    handoff: Handoff


class BranchRequest(BaseRequest):
    """Of a parent: save and keep this update, and queue that arm when it is there."""

    level: ClassVar[int] = SECOND_LEVEL
    kind: Literal["branch"] = "branch"
    id: str
    directory: str | None  # None: it has been deleted
    update: int | None  # None: the end


class OriginRequest(BaseRequest):
    """Of a branch: the checkpoint that it begins from is there, or is there no more."""

    level: ClassVar[int] = SECOND_LEVEL
    kind: Literal["origin"] = "origin"
    checkpoint: Saved | None
    parents_requests: int = 0  # how many had been seen
    linked: bool = False  # the two arms may share its files


class RollbackRequest(BaseRequest):
    level: ClassVar[int] = SECOND_LEVEL
    kind: Literal["rollback"] = "rollback"
    to: int
    after: int  # what the allocations up to this one trained beyond that is set aside, and their failures forgiven
    spec: ArmSpec | None = None
    turns: bool = False  # the science or the code changes there


class RenameRequest(BaseRequest):
    level: ClassVar[int] = SECOND_LEVEL
    kind: Literal["rename"] = "rename"
    was: str
    spec: ArmSpec


class UnknownRequest(BaseRequest):
    """Of a later release, as a job sees it. It may mean anything, so the job saves, stops and decides nothing more."""


MoveRequest = HandoffRequest | BundledRequest | AdoptRequest | ReclaimRequest
KnownRequest = (
    CancelRequest
    | FailRequest
    | ResumeRequest
    | AmendRequest
    | RestartRequest
    | ResealRequest
    | MoveRequest
    | BranchRequest
    | OriginRequest
    | RollbackRequest
    | RenameRequest
)
_WithASpec = AmendRequest | RestartRequest | AdoptRequest | RollbackRequest | RenameRequest
Request = KnownRequest | UnknownRequest
KINDS: dict[str, type[KnownRequest]] = {kind.model_fields["kind"].default: kind for kind in get_args(KnownRequest)}


def spec_in(request: Request) -> ArmSpec | None:
    return request.spec if isinstance(request, _WithASpec) else None


def site_in(request: Request) -> Site | None:
    return request.site if isinstance(request, AmendRequest | AdoptRequest) else None


class Joined(Stored):
    """The user's own interactive job, in which an allocation runs as a step."""

    job_id: str
    nodes: tuple[str, ...]
    gpus: tuple[str, ...] = ()  # on each node; by default, all that the job has


class Intent(Stored):
    token: str
    name: str
    time: float
    resources: Resources
    avoid: tuple[str, ...] = ()  # nodes
    purpose: Purpose = "train"
    requests: int = 0  # how many its submitter had seen
    behind: tuple[str, ...] = ()  # the jobs that it waits for
    joined: Joined | None = None
    held_over: bool = False  # its job is the one of the allocation with the same name, requeued
    in_place: bool = False  # its job is the one of the allocation with the same name, which goes on running
    shape: int = 0  # its place among the arm's shapes, as they were then
    runtime: Runtime | None = None  # with none, it runs the installed code
    environment: str | None = None  # the id of the record; with none, it has that of whoever queued it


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
    ahead_since: float | None = None  # when it began to wait for nodes, if that was before the job ahead had ended
    withdrawn: "Ending | None" = None


class Ending(Explained):
    outcome: Outcome
    time: float
    sealed: int | None = None  # the newest checkpoint that it resumed from or saved
    until: int | None = None  # the target that it was started with
    fatal: bool = False  # trying again would not help
    external: bool = False  # it was cancelled through the scheduler, not through us
    who: str | None = None  # the other user who did that
    back_off: bool = False  # it could not be queued just now
    evicted: bool = False  # someone else ended it while it ran, and its job is to be removed
    failed_rank: int | None = None
    failed_node: str | None = None
    log: tuple[str, ...] = ()  # the decisive lines
    update_seconds: float | None = None
    save_seconds: float | None = None
    stall_seconds: float | None = None  # that training waited for its last save
    saved_at_stop: bool = False
    concluded: bool = False  # the script stopped early by its own decision, and ran to its end
    limit: float | None = None  # seconds that it was granted
    between_saves: float | None = None  # seconds, for a script that keeps its own cadence
    startup_seconds: float | None = None  # from the job's start to its training loop
    pace: float | None = None  # seconds for each update, with saves and evaluations
    total: int | None = None  # the script's own number of updates
    own_limit: int | None = None  # how many of its own saves the script would keep
    peak_memory: int | None = None  # bytes, on the fullest node
    peak_gpu_memory: int | None = None  # bytes, on the fullest GPU
    journal_size: int | None = None  # another host can see this record before it sees that much

    @property
    def at_its_own_end(self) -> bool:
        """Of one that finished: whether the script would have ended there without `until`."""
        return self.until is None or (self.sealed or 0) < self.until or self.sealed == self.total


class Due(Stored):
    """That a checkpoint is to be evaluated. Evaluations are numbered and created once, so none is there twice."""

    checkpoint: Saved
    time: float
    requests: int  # how many its maker had seen


class Evaluated(Stored):
    """Created once, by the job whose command succeeded."""

    metrics: dict[str, float | str | None]
    time: float
    job_id: str
    gpu_seconds: float  # of all its jobs, whose records stay behind when the arm moves
