"""What the API takes: the bodies of requests, and queries."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.model.records import State

Number = Annotated[int, Field(ge=1, le=10**15)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class CampaignBody(_Strict):
    spec: dict[str, Any] | str = Field(description="The campaign, as an object or as the text of its file.")
    base_dir: str = Field(description="The folder on the service's host that relative paths start from.")
    file: str = Field(default="spec", description="What to call the campaign file in errors.")
    arms: list[str] = Field(default_factory=list, description="Only these; by default, all.")
    set: list[str] = Field(default_factory=list, description="KEY=VALUE overrides.")
    set_dir: str | None = Field(default=None, description="Where relative paths in `set` start; by default, base_dir.")
    cluster: str | None = Field(
        default=None, description="The cluster of this installation that has been chosen. `arms` then has whole names."
    )


class RehearseBody(CampaignBody):
    updates: Annotated[int, Field(ge=2, le=10**6)] = Field(
        default=4, description="Before the stop, and again after it."
    )


class SubmitBody(CampaignBody):
    hold: bool = False
    start_from: str | None = Field(
        default=None,
        description="A folder of checkpoints to continue. It may hold placeholders, and starts from `set_dir`.",
    )
    duplicate: str | None = Field(default=None, description="Why a twin of an existing arm is wanted.")
    amend: bool = Field(default=False, description="Apply the settings that differ from a recorded arm's.")
    accept: str | None = Field(
        default=None, description="Why a recorded arm is to go on from its checkpoint with today's file and code."
    )
    restart: bool = Field(default=False, description="Begin from zero where the code or the science differs.")
    dry_run: bool = False
    confirm: str | None = Field(
        default=None, description="A plan's fingerprint. If the plan is now another, that is a conflict."
    )


class CancelBody(_Strict):
    now: bool = False


class AmendBody(_Strict):
    set: list[str] = Field(default_factory=list)
    set_dir: str | None = Field(
        default=None, description="Where relative paths in `set` start; by default, the code folder."
    )
    accept: str | None = Field(
        default=None, description="Why today's code, and any change to the science in `set`, is wanted."
    )
    environment: bool = Field(default=False, description="Record the service's environment for the arm's next jobs.")
    duplicate: str | None = None
    dry_run: bool = Field(default=False, description="Only say what would change.")


class ExportOptions(_Strict):
    out: str = Field(description="A new or empty folder: an absolute path on the service's host.")
    update: Number | None = Field(default=None, description="By default, the newest valid checkpoint.")
    best: bool = Field(default=False, description="The checkpoint that is best by `checkpoints.best`.")
    item: str | None = Field(default=None, description="Which part of the checkpoint holds the weights.")


class ExportBody(ExportOptions):
    names: list[str] = Field(min_length=1, description="If they mean several arms, each gets a folder in `out`.")
    mixed: bool = Field(default=False, description="Allow the arms to be at different updates.")
    on_cluster: bool = Field(default=False, description="For an arm that is reached over SSH: `out` is a folder there.")


class RestartBody(_Strict):
    set: list[str] = Field(default_factory=list)
    set_dir: str | None = Field(
        default=None, description="Where relative paths in `set` start; by default, the code folder."
    )
    duplicate: str | None = None
    dry_run: bool = Field(default=False, description="Only say what would change.")


class RollbackBody(_Strict):
    to: Number = Field(description="The update of the checkpoint to go on from.")
    set: list[str] = Field(default_factory=list)
    set_dir: str | None = Field(
        default=None, description="Where relative paths in `set` start; by default, the code folder."
    )
    accept: str | None = Field(
        default=None, description="Why today's code, and any change to the science in `set`, is wanted."
    )
    skip: str | None = Field(
        default=None, max_length=40, description="For the built-in trainer: FIRST-LAST, the updates whose batches go."
    )
    duplicate: str | None = None
    dry_run: bool = Field(default=False, description="Only say what would change.")


class BranchBody(_Strict):
    name: str = Field(description="Of the new arm, in the same campaign.")
    update: Number = Field(description="Of the checkpoint that it begins at.")
    set: list[str] = Field(default_factory=list, description="KEY=VALUE: how it differs from its parent.")
    hold: bool = False
    duplicate: str | None = None
    dry_run: bool = False
    confirm: str | None = Field(default=None, description="The fingerprint of a dry run's plan.")


class LabelBody(_Strict):
    add: list[str] = Field(default_factory=list, description="Tags.")
    remove: list[str] = Field(default_factory=list, description="Tags.")
    note: str | None = Field(default=None, description="An empty one removes it.")
    archived: bool | None = None


class RenameBody(_Strict):
    name: str


class DeleteBody(_Strict):
    names: list[str] = Field(min_length=1)
    dry_run: bool = Field(default=False, description="Only check, and say what would go.")


class CleanBody(_Strict):
    names: list[str] = Field(default_factory=list, description="By default, all arms.")
    only: list[str] | None = Field(default=None, description="The paths of a dry run, so that nothing else goes.")
    dry_run: bool = Field(default=False, description="Only say what would go.")


class ResealBody(_Strict):
    accept: str = Field(description="Why the checkpoint was edited.")
    update: Number | None = Field(default=None, description="By default, the newest checkpoint.")


class HandoffBody(_Strict):
    out: str = Field(description="A new or empty folder: an absolute path on the service's host.")
    to: str | None = Field(
        default=None,
        description="The only installation that may adopt it, or `anyone`. Needed, unless a hand-off is run again.",
    )
    now: bool = Field(default=False, description="Do not wait for a save.")
    inputs_up_to: str = Field(default="512M", max_length=20, description="A larger input goes by its digest alone.")
    not_secret: list[str] = Field(
        default_factory=list, description="Names that look like those of secrets, and are not."
    )


class AdoptBody(_Strict):
    bundle: str = Field(description="An absolute path on the service's host.")
    map: list[str] = Field(default_factory=list, description="OLD=NEW path prefixes.")
    check_paths: bool = Field(
        default=False, description="Refuse unless every path that was rewritten in an input exists."
    )
    set: list[str] = Field(default_factory=list)
    set_dir: str | None = Field(
        default=None,
        description=(
            "Where relative paths in `set` start, and clusters.yaml and `runs` lie; by default, beside the bundle."
        ),
    )
    hold: bool = False
    duplicate: str | None = None
    accept: str | None = Field(default=None, description="Why it goes on with another number of ranks.")


class MoveBody(_Strict):
    to: str = Field(max_length=100, description="A cluster's name.")
    now: bool = Field(default=False, description="Do not wait for a save.")
    inputs_up_to: str = Field(default="512M", max_length=20, description="A larger input must be there already.")
    not_secret: list[str] = Field(default_factory=list)
    map: list[str] = Field(default_factory=list, description="OLD=NEW path prefixes, besides the clusters' `paths`.")
    check_paths: bool = False
    set: list[str] = Field(default_factory=list)
    hold: bool = False
    duplicate: str | None = None
    accept: str | None = Field(default=None, description="Why it goes on with another number of ranks.")


class ReclaimBody(_Strict):
    force: str = Field(description="Why the arm is taken back without a bundle.")


class ReindexBody(_Strict):
    root: str = Field(description="An absolute path on the service's host.")


class TickBody(_Strict):
    names: list[str] = Field(default_factory=list)


class Selection(_Strict):
    state: list[State] = Field(default_factory=list, max_length=100, description="Only arms in one of these states.")
    tag: list[str] = Field(default_factory=list, max_length=100, description="Only arms with all of these tags.")
    where: list[Annotated[str, Field(max_length=500)]] = Field(
        default_factory=list, max_length=100, description="Only arms whose params meet all these, such as `lr=3e-4`."
    )
    archived: bool = Field(default=False, description="Also archived arms.")


class ResultQuery(Selection):
    sort: str | None = Field(default=None, max_length=500, description="A metric, whose best values come first.")
    reverse: bool = Field(default=False, description="Take the other end of that metric for the best.")


class Window(_Strict):
    attempt: Number | None = Field(default=None, description="By default, the newest.")
    first: Number = Field(default=1, description="The first update.")
    last: Number | None = None
    metric: list[str] = Field(default_factory=list, max_length=100, description="Only these; by default, all.")


class UpdateQuery(Window):
    redone: bool = Field(default=False, description="Also those that do not count.")
    points: int | None = Field(
        default=None,
        ge=2,
        le=10_000,
        description="Downsample to about this many for each metric, with its spikes kept.",
    )


class CurveQuery(Window):
    points: int = Field(default=1000, ge=2, le=10_000)
    margins: bool = Field(default=False, description="Also the nearest point on each side, so that a line crosses it.")


class EventQuery(_Strict):
    kind: list[str] = Field(default_factory=list, max_length=100, description="Only these kinds.")
    tail: int | None = Field(
        default=None, ge=1, le=10_000, description="Without a cursor: start this many from the end."
    )


class Search(_Strict):
    search: str = Field(
        default="",
        max_length=500,
        description="Words of a name, tag, note, param, state or reason, a job id, or such as `lr=3e-4`.",
    )
    state: State | Literal["attention"] | None = None
    sort: Literal["activity", "name", "progress", "loss", "left", "gpu_hours"] = "activity"
    reverse: bool = False
    archived: bool = Field(default=False, description="Also archived arms.")
    limit: int = Field(default=50, ge=1, le=1000, description="For each list.")


class LogQuery(_Strict):
    cursor: str | None = Field(default=None, pattern=r"^([0-9]{1,9}:){2}[0-9]{1,15}$")
    tail: int | None = Field(
        default=None, ge=0, le=10**9, description="Without a cursor: start this many lines from the end."
    )
    before: str | None = Field(
        default=None,
        pattern=r"^([0-9]{1,9}:){2}[0-9]{1,15}$",
        description="A piece's `start`: the `tail` lines before it.",
    )
    search: str = Field(default="", max_length=500, description="Only the lines that hold this, in any case.")
    rank: int = Field(default=0, ge=0, le=10**6, description="The node, or with `launch: rank` the rank.")
    attempt: Number | None = Field(default=None, description="By default, the newest.")
    allocation: Number | None = None
    evaluation: Number | None = Field(default=None, description="The update whose evaluation's log is wanted.")
    supervisor: bool = False
    gate: bool = Field(default=False, description="The gate's report, of the node `rank`.")
