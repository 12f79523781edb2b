"""The bodies of the requests that the API takes."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.schemas.filters import Number


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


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
