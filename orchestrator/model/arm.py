"""An arm's settings as a campaign file gives them, and the resolved spec that is stored."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, field_validator, model_validator

from orchestrator.model.fields import (
    MAX_TAGS,
    Command,
    Count,
    Line,
    Listed,
    Name,
    Note,
    Patience,
    Positive,
    Real,
    Section,
    Tag,
    Text,
    Variable,
    Word,
    is_unset,
    word_for_none,
)
from orchestrator.model.paths import shared_folder
from orchestrator.model.resources import Resources, ShapeKeys
from orchestrator.model.script import CheckpointPolicy, Stop, Watch
from orchestrator.model.trainer import Trainer
from trainonce.hashing import hash_json

# An arm goes on as it was recorded. One of edition 1 gets its params by value and not as they were typed, has its
# `render` files filled as plain text, and sees nothing of what git ignores. Its science may hold secrets. Before
# edition 3 only an HF Trainer is hooked, since the others' updates may have been counted in another way. Before
# edition 4 the built-in trainer takes none of the quicker ways that change an update's last bits.
EDITION = 4


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"{name!r} must be a path inside the working folder")
    return str(path)


class Errand(Section):
    """A command that gets a checkpoint and a job of its own."""

    command: Command
    resources: ShapeKeys = Field(
        default=ShapeKeys(),
        description="Those keys of `resources` in which this job differs from the arm's. It has one node.",
    )

    @model_validator(mode="before")
    @classmethod
    def _command_alone(cls, value: Any) -> Any:
        return {"command": value} if isinstance(value, str | list) else value

    @field_validator("resources")
    @classmethod
    def _one_node(cls, resources: ShapeKeys) -> ShapeKeys:
        if resources.nodes > 1:
            raise ValueError(f"`{cls.__name__.lower()}` runs on one node")
        return resources

    @field_serializer("resources")
    def _as_given(self, resources: ShapeKeys) -> dict[str, Any]:
        return resources.model_dump(mode="json", exclude_unset=True)


class After(Errand):
    command: Command = Field(description="The command. `{{checkpoint}}` is the final checkpoint.")


class Evaluate(Errand):
    command: Command = Field(
        description="The command. `{{checkpoint}}` is the checkpoint and `{{update}}` its update. The numbers in the "
        "JSON object that it writes to `{{result}}` become metrics of that update."
    )
    every: Positive | None = Field(
        default=None,
        description="Save and evaluate at each multiple of this many updates. The last update is always evaluated.",
    )


class Policy(Section):
    max_failures: Positive = Field(
        default=3,
        description="The arm fails after this many allocations in a row have saved nothing new. Unless you raise it, "
        "the same traceback twice is enough.",
    )
    max_running: Positive | None = Field(
        default=None,
        description="How many of the campaign's arms under one root may have jobs at once. The job that ends an arm "
        "queues the next. By default there is no limit.",
    )
    max_gpu_hours: Annotated[Real, Field(gt=0)] | None = Field(
        default=None,
        exclude_if=is_unset,
        description="The arm saves and is held once its jobs have used this many GPU-hours, in all its attempts and "
        "with its evaluations. By default there is no limit.",
    )
    hang_after: Annotated[Patience | None, word_for_none("auto")] = Field(
        default=None,
        description="How long training may go without an update or a save: a duration, or `never`. The default, "
        "`auto`, is ten times the longest such wait so far, and at least 30 minutes.",
    )
    start_within: Annotated[Patience | None, word_for_none("auto")] = Field(
        default=None,
        description="How long the command may take to reach its first update, and to exit after its last save: a "
        "duration, or `never`. The default, `auto`, is 3 hours, or no limit for a script with neither a "
        "hook nor `watch.update`.",
    )
    on_mismatch: Annotated[Literal["fail", "warn"], Word] = Field(
        default="fail",
        description="With `warn`, the arm goes on when an input or a term of the contract has changed, or when the "
        "learning rate jumps. A number of ranks that has changed unasked always fails it.",
    )


class Input(Section):
    path: str = Field(description="The file or folder.")
    check: Annotated[Literal["content", "sizes"], Word] = Field(
        default="content", description="What every job compares: the `content`, or only the files' `sizes`."
    )


class Settings(Section):
    """One arm at one seed, with all layers merged and all paths absolute."""

    campaign: Name = Field(
        description="The campaign's name, which is required. A name holds no `/`, and starts with neither `.` nor `-`."
    )
    cluster: str = Field(
        description="`slurm`, `local`, or a name from `clusters.yaml`. By default it is `slurm` if `sbatch` is on the "
        "`PATH`, and otherwise `local`. Of a list of clusters with `ssh`, the one that would start it first is taken."
    )
    scheduler: Annotated[Literal["slurm", "local"], Word] = "slurm"
    root: str = Field(
        description="A folder on storage that all nodes share, by default `runs`. An arm lives in `ROOT/CAMPAIGN/ARM`."
    )
    code: str | None = Field(
        default=None,
        description="The folder of which `submit` takes a snapshot, or `null` for none. By default it is the campaign "
        "file's folder, and none for a `trainer` with no factory.",
    )
    command: Command | None = Field(
        default=None,
        description="What trains: a line that bash runs with `pipefail`, or a list of words, which nothing expands. "
        "Give this or `trainer`.",
    )
    trainer: Trainer | None = Field(
        default=None, description="The settings of the built-in trainer, which takes the place of `command`."
    )
    launch: Annotated[Literal["node", "rank"], Word] = Field(
        default="node", description="Whether the command runs once for each `node` or once for each `rank`."
    )
    resume_args: Command | None = Field(
        default=None,
        description="Arguments that are added to the command when there is a checkpoint, such as `--resume "
        "{{checkpoint}}`.",
    )
    render: dict[Name, str] = Field(
        default_factory=dict,
        description="Files by name. Each job gets a copy with its placeholders filled, at `{{render.NAME}}`.",
    )
    links: dict[Annotated[Text, AfterValidator(_inside)], Text] = Field(
        default_factory=dict,
        description='Links to make in the working folder, from name to target, such as `{runs: "{{output}}"}`.',
    )
    env: dict[Variable, Text] = Field(
        default_factory=dict,
        description="Environment variables that are part of the science, unless they are credentials.",
    )
    setup: Annotated[list[Text], Listed] = Field(
        default_factory=list,
        description="Lines of shell that run once on each node, after `exports` and before the command, and are no "
        "part of the science. A failing line does not stop them unless you add `set -e`. `trainonce_once "
        "'LINE'` runs a line on the first node only, while the others wait.",
    )
    exports: dict[Variable, Text] = Field(
        default_factory=dict,
        description="Environment variables that are no part of the science. The node's shell expands `$VAR` in them.",
    )
    wrap: Line | None = Field(
        default=None,
        description="A prefix, such as a container's, that is given `bash -c` and the command, the gate, `after` or "
        "`evaluate`.",
    )
    gate: Command | None = Field(
        default=None,
        description="A command that must pass on each node before a job trains. Otherwise the arm fails, and no "
        "checkpoint is touched. `logs --gate` shows what it printed.",
    )
    after: After | None = Field(
        default=None,
        description="A command that runs each time the arm completes, in a job of its own. Give it alone, or with its "
        "`resources`.",
    )
    evaluate: Evaluate | None = Field(
        default=None,
        exclude_if=is_unset,
        description="A command that evaluates checkpoints beside the training, each in a job of its own. Give it "
        "alone, or with its settings.",
    )
    hook: bool = Field(default=True, description="Whether the hooks and the observer may enter the script's processes.")
    inputs: dict[str, Annotated[Input, BeforeValidator(lambda v: {"path": v} if isinstance(v, str) else v)]] = Field(
        default_factory=dict,
        description="Files and folders by name, for `{{inputs.NAME}}`. They are part of the science, and every job "
        "checks them again. Give each as a path alone, or with its `check`.",
    )
    params: dict[str, Any] = Field(
        default_factory=dict, description="Any values, for `{{params.NAME}}`. A command gets each as you typed it."
    )
    seed: Count = Field(default=0, description="The seed, for `{{seed}}` and the built-in trainer.")
    resources: Resources = Field(default=Resources(), description="What each job asks of the scheduler.")
    until: Positive | None = Field(
        default=None,
        description="The update to stop at, by default the script's own total. It does not shorten the schedule. The "
        "built-in trainer also takes epochs, as in `2 epochs`.",
    )
    checkpoints: CheckpointPolicy = Field(
        default=CheckpointPolicy(),
        description="When checkpoints are saved, which are kept, and where a script puts its own.",
    )
    stop: Stop = Field(default=Stop(), description="How and when a script is stopped at the end of a job.")
    watch: Watch = Field(default=Watch(), description="What to look for in the script's output.")
    policy: Policy = Field(default=Policy(), description="When an arm fails, and how many run at once.")
    tags: Annotated[list[Tag], Field(max_length=MAX_TAGS), Listed] = Field(
        default_factory=list, exclude_if=is_unset, description="Labels, for `status --tag`. They are no science."
    )
    note: Note | None = Field(default=None, exclude_if=is_unset, description="A remark for `show`. It is no science.")

    @field_validator("until")
    @classmethod
    def _within_the_schedule(cls, until: int | None, info: Any) -> int | None:
        trainer = info.data.get("trainer")
        if trainer and until and until > trainer.schedule.updates:
            raise ValueError(
                f"{until} is beyond the schedule, which ends at update {trainer.schedule.updates}. "
                "Raise trainer.schedule.updates in the campaign file"
            )
        return until

    @model_validator(mode="after")
    def _one_way_to_train(self) -> Self:
        if (self.command is None) == (self.trainer is None):
            raise ValueError("give either `command` (your own script) or `trainer` (the built-in one)")
        return self

    @property
    def target(self) -> int | None:
        """The update to stop at, where it is known before the script runs."""
        return self.until or (self.trainer.schedule.updates if self.trainer else None)

    @property
    def is_described(self) -> bool:
        """Whether the campaign file says what an update is, which beats what a hook or the observer would find."""
        return bool(self.watch.update or self.checkpoints.require or "{update" in (self.checkpoints.path or ""))

    @property
    def per_rank(self) -> bool:
        return self.launch == "rank" or self.trainer is not None

    @property
    def processes(self) -> int:
        return self.processes_in(self.resources)

    def processes_in(self, shape: ShapeKeys) -> int:
        """How many times a job of that shape starts the command. Each has a log of its own."""
        return shape.world_size if self.per_rank else shape.nodes

    def resources_of(self, errand: Errand | None) -> Resources:
        own = errand.model_dump()["resources"] if errand else {}
        arms = self.resources.shapes[0].model_dump(mode="json")
        return Resources.model_validate({**arms, "nodes": 1, "time_min": None, **own})

    def all_inputs(self) -> dict[str, Input]:
        """The declared inputs, and the built-in trainer's files."""
        if self.trainer is None:
            return self.inputs
        paths = {name: source.path for name, source in self.trainer.sources.items()}
        paths["trainer.model"] = self.trainer.model.folder
        return {**self.inputs, **{name: Input(path=path) for name, path in paths.items() if path}}


class Snapshot(Section):
    digest: str
    files: int
    size: int
    commit: str | None = None
    stored_as: str | None = None  # each user has a copy, and one from a bundle may lack a secret
    # Inputs and Python environments inside the code folder are not copied; the working folder links to them.
    links: dict[str, str] = Field(default_factory=dict)
    left_out: list[str] = Field(default_factory=list)  # the files that the campaign was read from, roots and the home
    ignored: list[str] = Field(default_factory=list)  # the first few of what git ignored
    unversioned: list[str] = Field(default_factory=list)  # what git ignores, and is code all the same


class CampaignFile(Section):
    """The campaign file that an arm was last taken from."""

    file: str
    set: list[str] = Field(default_factory=list)
    set_dir: str


class Branch(Section):
    """Where an arm begins: at an update of another. `submit` finds that parent, and fills in what follows `update`."""

    named: str  # as `from` has it, less the update
    update: int | None = None  # None: the parent's end
    parent: str = ""  # CAMPAIGN/ARM
    directory: str = ""
    digest: str = ""
    code_digest: str = ""
    until: int | None = None  # the parent's, for a branch from its end

    @property
    def origin(self) -> str:
        return f"{f'update {self.update}' if self.update else 'the end'} of {self.parent or self.named}"

    def is_of(self, parent: "ArmSpec") -> bool:
        return self.digest in (parent.digest, *parent.accepted)

    def science(self) -> dict[str, Any]:
        return {"science": self.digest, "code": self.code_digest, "update": self.update or self.until}


class ArmSpec(Settings):
    name: Name
    first_name: Name | None = Field(default=None, exclude_if=is_unset)  # which `{{arm}}` stays after a rename
    family: str | None = Field(
        default=None, exclude_if=lambda name: name is None
    )  # of a grid's arm: its name in the file
    grid: dict[str, str] = Field(default_factory=dict, exclude_if=is_unset)  # its values there, as they were typed
    branch: Branch | None = Field(default=None, exclude_if=is_unset)
    edition: int = 1
    spellings: dict[str, str] = Field(default_factory=dict)  # of the params that are not text, by placeholder
    source: CampaignFile | None = None
    snapshot: Snapshot | None = None
    templates: dict[str, str] = Field(default_factory=dict)  # the text of each `render` file
    trainer_as_written: dict[str, Any] | None = None  # placeholders unfilled, for a restart with other params
    science: dict[str, Any]
    # Those that a new arm leaves empty have no factory, whose signature `model_construct` would read for each arm.
    accepted: list[str] = Field(default=[])  # earlier digests of this attempt, whose checkpoints still count
    start_from: str | None = None  # a folder of checkpoints from elsewhere, which the attempt continues
    start_digest: str | None = Field(default=None, exclude_if=is_unset)  # of the newest that was there at `submit`
    from_cluster: list[str] = Field(default_factory=list)  # the keys that its cluster gave, which a move leaves behind
    clusters: list[str] = Field(default_factory=list, exclude_if=is_unset)  # if its file lists several
    # A move changes neither the science nor its digest, though it may rewrite paths and withhold secrets.
    rewritten: dict[str, str] = Field(default={})  # the digest that each such input has here
    moved: dict[str, str] = Field(default={}, exclude_if=is_unset)  # folders, with what each is here
    copy_of: dict[str, str] = Field(default={}, exclude_if=is_unset)  # by input: what its copy stands for
    kept_digest: str | None = None
    outline: bool = False  # it is another user's, and only what can hold no secret is known
    rehearse_until: int | None = None  # stops it there, though the script is told of its real `until`
    # The number of ranks that its batch settings are written for, once a change to another number has been accepted.
    batch_ranks: int | None = Field(default=None, exclude_if=is_unset)

    @model_validator(mode="before")
    @classmethod
    def _keep_more(cls, stored: Any) -> Any:
        """Before there were editions, a chosen `keep: 2` was stored just as the default was."""
        policy = stored.get("checkpoints") if isinstance(stored, dict) and "edition" not in stored else None
        if isinstance(policy, dict) and policy.get("keep") == 2:
            return {**stored, "checkpoints": {**policy, "keep": "auto"}}
        return stored

    @property
    def target(self) -> int | None:
        return self.rehearse_until or super().target

    @property
    def written_for(self) -> int:
        """The number of ranks at which its batch settings come to its global batch."""
        return self.batch_ranks or self.resources.world_size

    @property
    def changes_ranks(self) -> bool:
        """Whether a job may have another number of ranks than the one before it."""
        return bool(self.batch_ranks) or len({shape.world_size for shape in self.resources.shapes}) > 1

    def in_shape(self, shape: Resources) -> Self:
        """As a job of that shape runs it."""
        varies = self.changes_ranks or shape.world_size != self.resources.world_size
        return self.model_copy(update={"resources": shape, "batch_ranks": self.written_for if varies else None})

    @property
    def is_briefed(self) -> bool:
        """Whether its processes get the Lightning and Accelerate hooks, the observer and the trackers' adapters."""
        return self.hook and self.command is not None and self.edition > 2

    @property
    def full_name(self) -> str:
        return f"{self.campaign}/{self.name}"

    @property
    def directory(self) -> Path:
        return Path(self.root, self.campaign, self.name)

    @property
    def digest(self) -> str:
        return self.kept_digest or hash_json(self.science)

    def input_digest(self, name: str) -> str:
        return self.rewritten.get(name) or str(self.science["inputs"][name])

    @property
    def code_digest(self) -> str:
        return self.snapshot.digest if self.snapshot else ""

    @property
    def code_folder(self) -> Path:
        name = self.snapshot.stored_as or self.snapshot.digest if self.snapshot else "none"
        return shared_folder(Path(self.root), "code", name)

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
