"""The objects that the API takes and returns, and that `--json` prints."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.rules.history import Outcome, Purpose, State

ItemT = TypeVar("ItemT")
Metrics = dict[str, int | float | bool | Literal["NaN", "Infinity", "-Infinity"] | None]


class Page(BaseModel, Generic[ItemT]):
    items: list[ItemT]
    cursor: str | None = None  # for the next page, if there is one


class AfterView(BaseModel):
    state: State
    reason: str


class ArmSummary(BaseModel):
    campaign: str
    name: str
    state: State
    reason: str
    update: int = Field(description="The newest update that counts.")
    until: int | None
    metrics: Metrics = Field(description="Of that update.")
    seconds_left: float | None = Field(description="Of training, at the recent pace. Time in the queue comes on top.")
    after: AfterView | None = Field(description="Of its `after` command, if it has one and is complete.")
    active: bool = Field(description="Whether a job of it may still be queued, running or leaving.")

    @property
    def full_name(self) -> str:
        return f"{self.campaign}/{self.name}"

    @property
    def moving(self) -> bool:
        return self.state.moving or (self.after is not None and self.after.state.moving)


class AllocationView(BaseModel):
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
    queued_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class AttemptView(BaseModel):
    number: int
    contract: dict[str, Any]
    allocations: list[AllocationView]


class CheckpointView(BaseModel):
    update: int
    path: str
    status: Literal["valid", "invalid", "unverified"]
    size: int | None
    problems: list[str]


class ArmDetail(ArmSummary):
    id: str
    campaign_id: str
    digest: str
    code_digest: str | None
    duplicate_reason: str | None
    directory: str
    output: str
    cluster: str
    seed: int
    params: dict[str, Any]
    resources: dict[str, Any]
    attempts: list[AttemptView]
    checkpoints: list[CheckpointView]
    warnings: list[str] = Field(description="Of the newest attempt, each once, oldest first.")


class UpdateView(BaseModel):
    update: int
    allocation: int
    time: datetime
    metrics: Metrics
    counts: bool


class EventView(BaseModel):
    id: int
    arm: str
    time: datetime
    kind: str
    message: str
    attempt: int | None
    allocation: int | None
    by: str | None


class LogPiece(BaseModel):
    allocation: int | None
    job_id: str | None
    text: str
    cursor: str = Field(description="Pass it back to get what follows, in this allocation or the next.")
    more: bool = Field(description="Whether there may be more to read right now.")
    ended: bool = Field(description="Whether nothing more will come unless the arm is resumed or amended.")


class Change(BaseModel):
    """What a verb did to an arm."""

    changed: bool
    message: str
    arm: ArmSummary


class Exported(BaseModel):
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


class Promise(BaseModel):
    name: str
    holds: bool
    note: str | None = None


class PlannedArm(BaseModel):
    campaign: str
    name: str
    new: bool
    state: State | None = Field(description="Null for a new arm in a dry run.")
    reason: str | None
    digest: str
    directory: str
    cluster: str
    resources: str
    until: int | None
    notes: list[str]
    promises: list[Promise]
    script: str | None = Field(description="In a dry run, the job script of a new arm.")


class Plan(BaseModel):
    campaign: str
    campaign_size: int = Field(description="How many arms of the campaign are on record.")
    dry_run: bool
    arms: list[PlannedArm]


class Pass(BaseModel):
    """What one pass of the reconciler found."""

    arms: list[ArmSummary]
    problems: list[str]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class SubmitBody(_Body):
    spec: dict[str, Any] | str = Field(description="The campaign, as an object or as the text of its file.")
    base_dir: str = Field(description="The folder on the service's host that relative paths start from.")
    file: str = Field(default="spec", description="What to call the campaign file in errors.")
    arms: list[str] = Field(default_factory=list, description="Only these; by default, all.")
    set: list[str] = Field(default_factory=list, description="KEY=VALUE overrides.")
    set_dir: str | None = Field(default=None, description="Where relative paths in `set` start; by default, base_dir.")
    hold: bool = False
    start_from: str | None = Field(
        default=None,
        description="A folder of checkpoints to continue. It may hold placeholders, and starts from `set_dir`.",
    )
    duplicate: str | None = Field(default=None, description="Why a twin of an existing arm is wanted.")
    dry_run: bool = False


class CancelBody(_Body):
    now: bool = False


class AmendBody(_Body):
    set: list[str] = Field(default_factory=list)
    set_dir: str | None = Field(
        default=None, description="Where relative paths in `set` start; by default, the code folder."
    )
    accept: str | None = Field(
        default=None, description="Why today's code, and any change to the science in `set`, is wanted."
    )
    duplicate: str | None = None


class ExportOptions(_Body):
    out: str = Field(description="A new or empty folder: an absolute path on the service's host.")
    update: int | None = Field(default=None, ge=1, description="By default, the newest valid checkpoint.")
    item: str | None = Field(default=None, description="Which part of the checkpoint holds the weights.")


class ExportBody(ExportOptions):
    names: list[str] = Field(min_length=1, description="If they mean several arms, each gets a folder in `out`.")
    mixed: bool = Field(default=False, description="Allow the arms to be at different updates.")


class RestartBody(_Body):
    set: list[str] = Field(default_factory=list)
    set_dir: str | None = Field(
        default=None, description="Where relative paths in `set` start; by default, the code folder."
    )
    duplicate: str | None = None


class ReindexBody(_Body):
    root: str = Field(description="An absolute path on the service's host.")


class TickBody(_Body):
    names: list[str] = Field(default_factory=list)


class UpdateQuery(_Body):
    redone: bool = Field(default=False, description="Also those that do not count.")
    attempt: int | None = Field(default=None, ge=1, description="By default, the newest.")


class LogQuery(_Body):
    cursor: str | None = Field(default=None, pattern=r"^([0-9]{1,9}:){2}[0-9]{1,15}$")
    tail: int | None = Field(default=None, ge=0, description="Without a cursor: start this many lines from the end.")
    rank: int = Field(default=0, ge=0, le=10**6, description="The node, or with `launch: rank` the rank.")
    attempt: int | None = Field(default=None, ge=1, description="By default, the newest.")
    allocation: int | None = Field(default=None, ge=1)
    supervisor: bool = False
