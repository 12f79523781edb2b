"""The objects that the API returns, and that `--json` prints."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.model.reasons import Reason
from orchestrator.model.records import Activity, Outcome, Purpose, SpaceKind, State

ItemT = TypeVar("ItemT")
Metrics = dict[str, int | float | bool | Literal["NaN", "Infinity", "-Infinity"] | None]


class _View(BaseModel):
    model_config = ConfigDict(defer_build=True)  # a command uses few of them


class Page(_View, Generic[ItemT]):
    items: list[ItemT]
    cursor: str | None = None  # for the next page, if there is one


class AfterView(_View):
    state: State
    reason: str


class Expected(_View):
    """Each is null where there is nothing to go by."""

    expected_start: datetime | None = Field(default=None, description="Of its next job, while none is running.")
    expected_by: Literal["scheduler", "waits"] | None = Field(
        default=None, description="Whether that start is the scheduler's estimate, or follows from the arm's own waits."
    )
    expected_finish: datetime | None = Field(
        default=None, description="Of its last update, with the waits and start-ups of the jobs still to come."
    )


class ArmSummary(Expected):
    campaign: str
    name: str
    state: State
    reason: str
    update: int = Field(description="The newest update that counts.")
    until: int | None
    metrics: Metrics = Field(description="Of that update.")
    seconds_left: float | None = Field(description="Of training, at the recent pace. Time in the queue comes on top.")
    after: AfterView | None = Field(description="Of its `after` command, if it has one and is complete.")
    next_step: str | None = Field(description="What a person should do, if it needs one.")
    setback: str | None = Field(default=None, description="A failure that it is recovering from by itself.")
    silent_for: float | None = Field(default=None, description="Seconds, if its running job's news is overdue.")
    gpu_hours: float
    updated_at: datetime | None = Field(description="When that update was trained.")
    changed_at: datetime
    active: bool = Field(description="Whether a job of it may still be queued, running or leaving.")
    tags: list[str] = Field(default_factory=list)
    note: str | None = None
    archived: bool = False
    evaluations: dict[State, int] = Field(default_factory=dict, description="How many are in each state.")
    cluster: str | None = Field(default=None, description="Where it is, among clusters that are reached over SSH.")
    as_of: datetime | None = Field(
        default=None, description="When this was last known, if its cluster is out of reach."
    )
    moving_to: str | None = Field(default=None, description="The cluster that a `move` has yet to bring it to.")

    @property
    def full_name(self) -> str:
        return f"{self.campaign}/{self.name}"

    @property
    def moving(self) -> bool:
        states = (self.state, *self.evaluations, *([self.after.state] if self.after else []))
        return any(state.moving for state in states)

    @property
    def has_ended(self) -> bool:
        """One that was put on hold is waited for, and one that has spent its budget is not."""
        pending = self.as_of or self.moving_to or (self.state is State.HELD and self.next_step is None)
        return not (self.moving or pending)


class AllocationView(_View):
    number: int
    purpose: Purpose
    job_id: str | None
    nodes: str | None
    outcome: Outcome | None
    reason: str | None
    failed_rank: int | None
    failed_node: str | None
    log: list[str] = Field(description="Of one that failed, the decisive lines.")
    scheduler_state: str | None
    scheduler_reason: str | None
    first_update: int | None
    last_update: int | None
    redone: int = Field(description="How many of its updates do not count.")
    shape: int | None = Field(default=None, description="Its number in the arm's `shapes`, where 0 is the arm's own.")
    differs: dict[str, Any] = Field(default_factory=dict, description="Its resources, where they are not the arm's.")
    pace: float | None = Field(default=None, description="Seconds for each update, with saves and evaluations.")
    in_place: bool = Field(default=False, description="Whether it went on in the job of an earlier allocation.")
    waited: float | None = Field(default=None, description="Seconds in the queue, from when it was free to start.")
    ran: float | None = Field(default=None, description="Seconds, so far.")
    queued_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class ShapeView(_View):
    number: int
    differs: dict[str, Any] = Field(description="From the arm's own resources, which are shape 0.")
    won: int = Field(description="How many jobs of the newest attempt ran the command in this shape.")
    pace: float | None = Field(description="Seconds for each update, over those jobs.")
    dropped: str | None = Field(description="Why it is no longer queued.")


class EvaluationView(_View):
    update: int
    state: State
    reason: str
    job_id: str | None
    metrics: Metrics
    counts: bool = Field(description="False once its checkpoint has been set aside or replaced.")


class OriginView(_View):
    arm: str
    update: int | None = Field(description="Null for that arm's end.")


class AttemptView(_View):
    number: int
    contract: dict[str, Any]
    metric_names: list[str]
    allocations: list[AllocationView]
    evaluations: list[EvaluationView] = Field(default_factory=list)


class CheckpointView(_View):
    update: int
    path: str
    status: Literal["valid", "invalid", "unverified"]
    size: int | None
    problems: list[str]


class ArmDetail(ArmSummary):
    code: Reason | None = Field(default=None, description="Why it has failed, for programs. More codes may come.")
    id: str
    campaign_id: str
    digest: str
    code_digest: str | None
    duplicate_reason: str | None
    directory: str
    submit: str | None = Field(default=None, description="The command that takes it from its campaign file again.")
    output: str
    cluster: str
    origin: OriginView | None = Field(default=None, description="Of a branch.")
    max_gpu_hours: float | None = None
    queued_seconds: float = Field(default=0.0, description="What its jobs have `waited`. A race counts once.")
    queued_ahead_seconds: float = Field(default=0.0, description="The part of that during which an earlier job ran.")
    seed: int
    params: dict[str, Any]
    command: str | list[str] | None
    env: dict[str, str] = Field(description="Secrets are masked.")
    resources: dict[str, Any]
    shapes: list[ShapeView] = Field(default_factory=list, description="Of an arm with alternatives.")
    logs: int = Field(description="How many each allocation has: one for each node, or with `launch: rank` each rank.")
    attempts: list[AttemptView]
    checkpoints: list[CheckpointView]
    warnings: list[str] = Field(description="Of the newest attempt, each once, oldest first.")


class UpdateView(_View):
    update: int
    allocation: int
    time: datetime
    metrics: Metrics
    counts: bool


class NamedUpdate(UpdateView):
    """In a list of several arms' updates."""

    arm: str


class EventView(_View):
    id: int
    arm: str
    time: datetime
    kind: str
    message: str
    attempt: int | None
    allocation: int | None
    by: str | None


class LogPiece(_View):
    allocation: int | None
    job_id: str | None
    text: str
    cursor: str = Field(description="Pass it back to get what follows, in this allocation or the next.")
    start: str | None = Field(default=None, description="Where its text begins, unless nothing comes before that.")
    more: bool = Field(description="Whether there may be more to read right now.")
    ended: bool = Field(description="Whether nothing more will come unless the arm is resumed or amended.")


class Change(_View):
    """What a verb did to an arm."""

    changed: bool
    message: str
    arm: ArmSummary
    notes: list[str] = Field(default_factory=list, description="Such as that today's file differs from what it runs.")


class ArmResult(_View):
    campaign: str
    name: str
    state: State
    seed: int
    params: dict[str, Any] = Field(description="With any other key that its grid varies.")
    update: int
    metrics: Metrics = Field(description="The last value of each, at whichever update.")
    cluster: str | None = Field(default=None, exclude_if=lambda name: name is None, description="As for an arm.")
    as_of: datetime | None = Field(default=None, exclude_if=lambda time: time is None, description="As for an arm.")


ResultRow = tuple[ArmResult, dict[str, Any]]  # with the facts that rank and group it


class Spread(_View):
    """All but `count` are null if a value is not finite."""

    count: int
    mean: float | None
    std: float | None = Field(description="Of the sample, so null for one seed.")
    min: float | None
    max: float | None


class ResultGroup(_View):
    """The arms of a campaign that differ only in their seeds."""

    campaign: str
    name: str
    params: dict[str, Any]
    arms: list[str]
    seeds: list[int]
    completed: int
    failed: int = Field(default=0, description="A group with one cannot win.")
    update: int = Field(description="Of the arm that is least far.")
    metrics: dict[str, Spread]
    wins_by: str | None = Field(default=None, description="Of the best group: the metric that they are ranked by.")
    wins_as: Literal["min", "max"] | None = None


class Usage(_View):
    campaign: str
    name: str
    total: int = Field(description="Bytes on disk. A file that arms share counts for the first.")
    kinds: dict[SpaceKind, int]
    cluster: str | None = Field(default=None, exclude_if=lambda name: name is None, description="As for an arm.")


class Freed(_View):
    campaign: str
    name: str
    kind: SpaceKind
    path: str
    size: int
    why: str
    cluster: str | None = Field(default=None, exclude_if=lambda name: name is None, description="As for an arm.")


class Deleted(_View):
    campaign: str
    name: str
    state: State
    update: int
    directory: str
    size: int
    notes: list[str]
    cluster: str | None = Field(default=None, exclude_if=lambda name: name is None, description="As for an arm.")


class Exported(_View):
    """Also stored beside the weights, as the record of where they came from."""

    campaign: str
    name: str
    id: str
    attempt: int
    update: int
    checkpoint: str
    source: str = Field(description="What in the checkpoint the weights were taken from.")
    fell_back: str | None = Field(description="Why this is not the newest checkpoint that was begun.")
    notes: list[str]
    out: str
    files: dict[str, str] = Field(description="The SHA-256 of each.")
    digest: str
    code_digest: str | None
    commit: str | None
    seed: int
    params: dict[str, Any]
    time: datetime


class Rehearsed(_View):
    campaign: str
    name: str
    verdict: Literal["exact", "inexact", "not_deterministic", "unknown", "failed"]
    summary: str
    missing: list[str] = Field(description="What the resume seems to have lost.")
    notes: list[str]
    files_differ: bool = Field(default=False, description="Of an exact run: its last checkpoint has other bytes.")
    stopped_at: int | None = None
    compared_until: int | None = None
    startup_seconds: float | None = None
    resume_seconds: float | None = None
    update_seconds: float | None = None
    save_seconds: float | None = None
    folder: str | None = Field(default=None, description="Its logs and checkpoints, unless all was the same.")


class InstallationView(_View):
    name: str


class ClusterView(_View):
    """One that the service reaches over SSH."""

    name: str
    problem: str | None = Field(description="Why it cannot be asked just now. Its arms are then as they were seen.")
    seen_at: datetime | None = Field(description="When its arms were last seen.")


class HandedOff(_View):
    changed: bool
    arm: ArmSummary
    out: str
    to: str | None
    checkpoints: list[int] = Field(description="The updates of those in the bundle, newest first.")
    size: int
    withheld: list[str] = Field(description="The secrets that the other side must give again.")
    notes: list[str]
    next_command: str


class Adopted(_View):
    changed: bool
    arm: ArmSummary
    directory: str
    checkpoints: list[int] = Field(description="The updates of those that arrived whole, newest first.")
    notes: list[str]


class Moved(_View):
    changed: bool
    arm: ArmSummary
    source: str = Field(description="The cluster that it was on.")
    checkpoints: list[int] = Field(default_factory=list, description="The updates of those that came, newest first.")
    copied_ahead: int = Field(default=0, description="Bytes, while it still trained or waited.")
    copied_in_the_pause: int = Field(default=0, description="Bytes, after it had stopped.")
    pause: float = Field(default=0.0, description="Seconds, from asking it to stop until it was queued again.")
    notes: list[str] = Field(default_factory=list)


class Promise(_View):
    name: str
    holds: bool
    note: str | None = None


class PlannedArm(Expected):
    campaign: str
    name: str
    new: bool
    action: Literal["amend", "accept", "restart"] | None = Field(
        default=None, description="What is done to an arm that is on record, and differs from the file."
    )
    state: State | None = Field(description="Null for a new arm in a dry run.")
    reason: str | None
    code: Reason | None = Field(default=None, description="Of a new arm whose job the scheduler has not taken, why.")
    digest: str
    directory: str
    cluster: str
    resources: str
    until: int | None
    notes: list[str]
    promises: list[Promise]
    script: str | None = Field(description="In a dry run, the job script of a new arm; in a large plan, of the first.")
    family: str = Field(default="", description="Its name in the file, without its grid's values and its seed.")


LARGE_PLAN = 12  # arms; more are summed up


class Plan(_View):
    campaign: str
    campaign_size: int = Field(description="How many arms of the campaign are on record.")
    dry_run: bool
    fingerprint: str = Field(description="Pass it as `confirm`, to submit just what was planned.")
    wants_a_tick: bool = Field(default=False, description="Jobs may not submit jobs there, and no tick is installed.")
    arms: list[PlannedArm]
    varies: dict[str, list[str]] = Field(default_factory=dict, description="The values of the grids, and the seeds.")
    gpu_hours: float | None = Field(default=None, description="That one job of each new arm asks for.")
    max_gpu_hours: float | None = Field(default=None, description="The new arms' budgets, if all have one.")
    space: int | None = Field(default=None, description="Bytes of checkpoints, once the campaign has saved one.")
    notes: list[str] = Field(default_factory=list)


class Pass(_View):
    """What one pass of the reconciler found."""

    arms: list[ArmSummary]
    problems: list[str]
    moves: list[str] = Field(default_factory=list, description="Of waiting arms, to a cluster that starts them sooner.")


class VerifiedCheckpoint(_View):
    path: str
    update: int | None
    layout: str
    status: Literal["valid", "invalid", "unverified"]
    problems: list[str]
    warnings: list[str]


class TokenView(_View):
    name: str
    scope: Literal["read", "write"]
    created_at: datetime
    created_by: str
    revoked_at: datetime | None
    revoked_by: str | None


class NewToken(TokenView):
    token: str = Field(description="Shown this once.")


class CampaignSummary(_View):
    name: str
    arms: int
    states: dict[State, int]
    attention: int = Field(description="How many of its arms need a person.")
    progress: float = Field(description="From 0 to 1: the mean over its arms.")
    loss: float | None = Field(description="Of the arm that trained last.")
    seconds_left: float | None = Field(description="Of the arm that has longest to train.")
    left_is_a_minimum: bool = Field(description="Whether some arms are waiting, or have no estimate yet.")
    gpu_hours: float
    changed_at: datetime


class Overview(_View):
    """`states` counts all arms. The lists hold what matches the search, and `matching` counts that."""

    states: dict[State, int]
    needing_attention: int
    archived: int = 0
    attention: list[ArmSummary]
    campaigns: list[CampaignSummary]
    arms: list[ArmSummary]
    matching: dict[str, int] = Field(description="The full length of `attention`, `campaigns` and `arms`.")


class ComparedArm(ArmSummary):
    params: dict[str, Any] = Field(description="Those that differ within the campaign, the seed included.")


class CampaignDetail(_View):
    summary: CampaignSummary
    params: list[str] = Field(description="The names of those that differ between its arms.")
    shared: dict[str, Any] = Field(description="The params that all its arms have alike.")
    metric_names: list[str]
    arms: list[ComparedArm]
    matching: int


class Series(_View):
    """Columns of equal length, in the order of the updates."""

    updates: list[int] = Field(default_factory=list)
    times: list[float] = Field(default_factory=list, description="Seconds since the epoch.")
    values: list[float | None] = Field(default_factory=list, description="Null where it was not finite.")
    means: list[float | None] = Field(default_factory=list, description="Of the updates that each point stands for.")


class Curve(_View):
    metric: str
    counted: Series
    redone: list[Series]
    inherited: Series = Field(default_factory=Series, description="Of a branch: its parent's, up to its origin.")
    origin: int | None = Field(default=None, description="The update at which it leaves that.")
    evaluated: list[int] = Field(default_factory=list, description="The updates whose evaluations have completed.")
    stride: int = Field(description="How many updates share one lowest and one highest point; 1 if all are there.")


class SpanView(_View):
    attempt: int
    allocation: int
    phase: Activity
    start: float
    end: float


class SaveView(_View):
    attempt: int
    update: int
    time: float


class Timeline(_View):
    """Times are seconds since the epoch."""

    spans: list[SpanView]
    saves: list[SaveView]
    seconds: dict[Activity, float] = Field(description="In each phase, over all attempts.")
    allocated: float = Field(description="Seconds in all phases but `queued`.")
    goodput: float | None = Field(description="The share of the allocated time that trained updates which count.")
