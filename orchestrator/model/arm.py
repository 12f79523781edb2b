"""An arm's settings as a campaign file gives them, and the resolved spec that is stored."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, field_validator, model_validator

from orchestrator.model.fields import (
    Command,
    Count,
    Line,
    Listed,
    Name,
    Patience,
    Positive,
    Section,
    Text,
    Variable,
    Word,
    word_for_none,
)
from orchestrator.model.paths import shared_folder
from orchestrator.model.resources import Resources
from orchestrator.model.script import CheckpointPolicy, Stop, Watch
from orchestrator.model.trainer import Trainer
from trainonce.hashing import hash_json

# An arm goes on as it was recorded. One of edition 1 gets its params by value and not as they were typed, has its
# `render` files filled as plain text, and sees nothing of what git ignores. Its science may hold secrets.
EDITION = 2


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"{name!r} must be a path inside the working folder")
    return str(path)


class After(Section):
    command: Command
    resources: Resources = Resources()  # only those that differ from the arm's

    @model_validator(mode="before")
    @classmethod
    def _command_alone(cls, value: Any) -> Any:
        return {"command": value} if isinstance(value, str | list) else value

    @field_validator("resources")
    @classmethod
    def _one_node(cls, resources: Resources) -> Resources:
        if resources.nodes > 1:
            raise ValueError("`after` runs on one node")
        return resources

    @field_serializer("resources")
    def _as_given(self, resources: Resources) -> dict[str, Any]:
        return resources.model_dump(mode="json", exclude_unset=True)


class Policy(Section):
    max_failures: Positive = 3
    max_running: Positive | None = None
    hang_after: Annotated[Patience | None, word_for_none("auto")] = None
    start_within: Annotated[Patience | None, word_for_none("auto")] = None
    on_mismatch: Annotated[Literal["fail", "warn"], Word] = "fail"


class Input(Section):
    path: str
    check: Annotated[Literal["content", "sizes"], Word] = "content"


class Settings(Section):
    """One arm at one seed, with all layers merged and all paths absolute."""

    campaign: Name
    cluster: str
    scheduler: Annotated[Literal["slurm", "local"], Word] = "slurm"
    root: str
    code: str | None = None
    command: Command | None = None
    trainer: Trainer | None = None
    launch: Annotated[Literal["node", "rank"], Word] = "node"
    resume_args: Command | None = None
    render: dict[Name, str] = Field(default_factory=dict)
    links: dict[Annotated[Text, AfterValidator(_inside)], Text] = Field(default_factory=dict)
    env: dict[Variable, Text] = Field(default_factory=dict)
    setup: Annotated[list[Text], Listed] = Field(default_factory=list)
    exports: dict[Variable, Text] = Field(default_factory=dict)
    wrap: Line | None = None
    gate: Command | None = None
    after: After | None = None
    hook: bool = True
    inputs: dict[str, Annotated[Input, BeforeValidator(lambda v: {"path": v} if isinstance(v, str) else v)]] = Field(
        default_factory=dict
    )
    params: dict[str, Any] = Field(default_factory=dict)
    seed: Count = 0
    resources: Resources = Resources()
    until: Positive | None = None
    checkpoints: CheckpointPolicy = CheckpointPolicy()
    stop: Stop = Stop()
    watch: Watch = Watch()
    policy: Policy = Policy()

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
    def per_rank(self) -> bool:
        return self.launch == "rank" or self.trainer is not None

    @property
    def processes(self) -> int:
        """How many times an allocation starts the command. Each has a log of its own."""
        return self.resources.world_size if self.per_rank else self.resources.nodes

    @property
    def after_resources(self) -> Resources:
        own = self.after.model_dump()["resources"] if self.after else {}
        return Resources.model_validate({**self.resources.model_dump(mode="json"), "nodes": 1, "time_min": None, **own})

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


class ArmSpec(Settings):
    name: Name
    edition: int = 1
    spellings: dict[str, str] = Field(default_factory=dict)  # of the params that are not text, by placeholder
    source: CampaignFile | None = None
    snapshot: Snapshot | None = None
    templates: dict[str, str] = Field(default_factory=dict)  # the text of each `render` file
    trainer_as_written: dict[str, Any] | None = None  # placeholders unfilled, for a restart with other params
    science: dict[str, Any]
    accepted: list[str] = Field(default_factory=list)  # earlier digests of this attempt, whose checkpoints still count
    start_from: str | None = None  # a folder of checkpoints from elsewhere, which the attempt continues
    from_cluster: list[str] = Field(default_factory=list)  # the keys that its cluster gave, which a move leaves behind
    # A move changes neither the science nor its digest, though it may rewrite paths and withhold secrets.
    rewritten: dict[str, str] = Field(default_factory=dict)  # the digest that each such input has here
    kept_digest: str | None = None
    outline: bool = False  # it is another user's, and only what can hold no secret is known
    rehearse_until: int | None = None  # stops it there, though the script is told of its real `until`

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
