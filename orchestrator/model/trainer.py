"""The `trainer:` section, which selects and configures the built-in trainer.

The science digest leaves out values that equal their default, so that a later release can add keys.
For the same reason, a default may never change.
"""

import difflib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from orchestrator.model.fields import Count, Fraction, Line, Listed, Positive, Real, Section, Word, as_word, is_unset
from trainonce.stages import is_records

_STATEFUL = "it has state that a resume would lose"
_NOT_OURS = {
    "optimizer": "use trainer.optimizer",
    "scheduler": "use trainer.schedule",
    "checkpoint": "the trainer decides how it saves",
    "zero_optimization.cpu_offload": "use trainer.optimizer.offload",
    "zero_optimization.zenflow": _STATEFUL,
    "curriculum_learning": _STATEFUL,
    "data_efficiency": _STATEFUL,
    "progressive_layer_drop": _STATEFUL,
}


def conflicts(config: Mapping[str, Any], trainer: Mapping[str, Any]) -> Iterator[str]:
    batch, optimizer = trainer["batch"], trainer["optimizer"]
    decided = {
        "train_micro_batch_size_per_gpu": (batch["micro"], "batch.micro"),
        "gradient_accumulation_steps": (batch["accumulation"], "batch.accumulation"),
        "gradient_clipping": (optimizer["clip"], "optimizer.clip"),
        "bf16.enabled": (trainer["precision"] == "bf16", "precision"),
        "bfloat16.enabled": (trainer["precision"] == "bf16", "precision"),
        "fp16.enabled": (False, "precision"),
        "amp.enabled": (False, "precision"),
        "torch_autocast.enabled": (False, "precision"),
        "zero_optimization.stage": (2, "the trainer"),
        "zero_optimization.offload_optimizer.device": ("cpu" if optimizer["offload"] else "none", "optimizer.offload"),
        "zero_optimization.offload_param.device": ("none", "the trainer"),
    }
    for key, (value, by) in decided.items():
        if (given := _dig(config, key)) not in (None, "auto", value):
            yield f"{key} is {json.dumps(given)}, and {by} makes it {json.dumps(value)}"
    if _dig(config, "train_batch_size") not in (None, "auto"):
        yield "remove train_batch_size: it follows from batch and the ranks"
    tops = {key.partition(".")[0] for key in (*decided, *_NOT_OURS, "train_batch_size")}
    for key in config.keys() - tops:
        for meant in difflib.get_close_matches(key, tops, 1, 0.9):
            yield f"DeepSpeed would pass over {key}: did you mean {meant}?"
    yield from (f"remove {key}: {why}" for key, why in _NOT_OURS.items() if _dig(config, key) is not None)


def _dig(value: Any, key: str) -> Any:
    for step in filter(None, key.split(".")):
        value = value.get(step) if isinstance(value, Mapping) else None
    return value


# These change no weight, so they are no science, and `amend` may change them.
FREE = ("epochs", "workers", "tensorboard", "activation_checkpointing", "background_saves")
Epochs = Annotated[Real, Field(gt=0)]


def _choice(value: Any, read: ValidatorFunctionWrapHandler) -> Any:
    try:
        return read(as_word(value))
    except ValidationError:
        raise ValueError(f"expected `auto`, `true` or `false`, and found {value!r}") from None


Choice = Annotated[bool | Literal["auto"], WrapValidator(_choice)]


class GptShape(Section):
    layers: Positive = Field(default=2, description="The number of blocks.")
    width: Positive = Field(default=64, description="The width of the embeddings, a multiple of `heads`.")
    heads: Positive = Field(default=4, description="The number of attention heads.")
    context: Positive = Field(default=64, description="Tokens in a sample.")
    dropout: Fraction = Field(default=0.0, description="The probability of dropout.")
    vocabulary: Positive = Field(
        default=256, description="The number of token ids. It follows the manifest of a token file that has one."
    )

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class Model(Section):
    gpt: GptShape = Field(default=GptShape(), description="A pre-norm GPT, trained from scratch.")
    # A folder is stored as its absolute path.
    hf: Line | None = Field(
        default=None,
        description="The name or folder of a Hugging Face causal language model. A name is looked up by the job, and a "
        "resume under another commit is refused.",
    )
    revision: Line | None = Field(default=None, description="The branch, tag or commit of `hf`.")
    pretrained: bool = Field(default=True, description="With `false`, `hf` starts from random weights.")
    factory: Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")] | None = Field(
        default=None,
        description="A function that builds the model, as `package.module:function`. It is imported from the snapshot "
        "of `code`, or its `src/`, and called with the generators seeded.",
    )
    options: dict[str, Any] = Field(
        default_factory=dict, description="Keyword arguments for `factory`, or changes to the configuration of `hf`."
    )
    context: Positive | None = Field(
        default=None,
        description="Tokens in a sample, for `hf` by default 1024. A factory without it brings its own data.",
    )

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.gpt != GptShape()) + bool(self.hf) + bool(self.factory) > 1:
            raise ValueError("give only one of gpt, hf and factory")
        if not self.hf and (self.revision or not self.pretrained):
            raise ValueError("revision and pretrained are for an hf model")
        if self.options and not (self.hf or self.factory):
            raise ValueError("options are for an hf model or a factory")
        return self

    @property
    def folder(self) -> str | None:
        return self.hf if self.hf and self.hf.startswith("/") else None

    @property
    def brings_data(self) -> bool:
        """Then its samples can be counted only by its job."""
        return bool(self.factory) and self.context is None

    @property
    def window(self) -> int:
        return self.context or (1024 if self.hf else self.gpt.context)


class Source(Section):
    path: str | None = Field(default=None, description="The file. Only a factory with data of its own can do without.")
    dtype: Annotated[Literal["uint16", "uint32"], Word] = Field(
        default="uint16", description="The type of the ids in a `.bin` file that has no manifest."
    )
    field: Line = Field(default="text", description="The field of a JSONL record that holds its text.")

    @property
    def kind(self) -> Literal["records", "tokens", "bytes"]:
        name = (self.path or "").lower()
        return "records" if is_records(name) else "tokens" if name.endswith(".bin") else "bytes"

    @property
    def token_type(self) -> str:
        return self.dtype if self.kind == "tokens" else "uint8"


class DataStage(Source):
    start: Positive = Field(default=1, description="The stage's first update. It lasts until the next stage starts.")
    epochs: Epochs | None = Field(
        default=None, description="How often this stage may go through its data, by default `trainer.epochs`."
    )
    shuffle: bool = Field(default=True, description="With `false`, the samples keep the file's order.")
    skip: list[tuple[Positive, Positive]] = Field(
        default_factory=list,
        max_length=1000,
        exclude_if=is_unset,
        description="Batches to leave out, as pairs of the first and the last update that would have had them. The "
        "later batches move up. `rollback --skip` sets this.",
    )

    @model_validator(mode="after")
    def _skips_its_own(self) -> Self:
        if any(not self.start <= first <= last for first, last in self.skip):
            raise ValueError(f"each pair under skip must be in order, and lie at or after update {self.start}")
        return self


class Validation(Source):
    every: Positive = Field(default=100, description="Validate at each multiple of this many updates, and at `until`.")
    samples: Positive = Field(default=1024, description="At most this many samples, which are the same each time.")


def _source(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Optimizer(Section):
    name: Annotated[Literal["adamw", "muon"], Word] = Field(
        default="adamw",
        description="`adamw`, or `muon` for the matrices with AdamW for the embeddings, the head and the rest.",
    )
    lr: Real = Field(default=3e-4, description="The peak learning rate.")
    betas: tuple[Fraction, Fraction] = Field(default=(0.9, 0.95), description="AdamW's two decay rates.")
    eps: Real = Field(default=1e-8, description="AdamW's epsilon.")
    weight_decay: Real = Field(default=0.1, description="The weight decay. Biases and norms get none.")
    clip: Real | None = Field(
        default=None,
        description="The norm at which the gradient is clipped: by default 1, and 0 for no clipping. Muon takes none, "
        "since DeepSpeed would clip its orthogonalized step.",
    )
    offload: bool = Field(default=False, description="Whether the optimizer is kept on the CPU.")
    momentum: Fraction = Field(default=0.95, description="Muon's momentum.")
    adamw_lr: Real | None = Field(
        default=None, description="Under Muon, the peak rate of what is left to AdamW, by default `lr`."
    )

    @model_validator(mode="after")
    def _muon_is_not_clipped(self) -> Self:
        if self.name == "muon" and self.clip:
            raise ValueError("DeepSpeed would clip Muon's orthogonalized step and not its gradient. Leave clip out")
        return self

    @property
    def max_norm(self) -> float:
        return float(self.name == "adamw") if self.clip is None else self.clip


class Schedule(Section):
    kind: Annotated[Literal["cosine", "linear", "constant", "wsd"], Word] = Field(
        default="cosine",
        description="What follows the warm-up: a `cosine` or `linear` decay, a `constant` rate, or `wsd`, which is "
        "constant until the last `decay` updates and then linear.",
    )
    updates: Positive = Field(
        description="The schedule's length, which is required. It is also the default for `until`."
    )
    warmup: Count = Field(default=0, description="The update at which the rate, rising linearly, reaches its peak.")
    decay: Positive | None = Field(
        default=None, description="For `wsd`, how many updates the decay takes, by default a tenth of them."
    )
    min_ratio: Annotated[Real, Field(le=1)] = Field(
        default=0.1, description="The share of the peak rate at which a decay ends."
    )

    @model_validator(mode="after")
    def _its_parts_fit(self) -> Self:
        if self.decay and self.kind != "wsd":
            raise ValueError("decay is for `kind: wsd`")
        if self.warmup + (self.decay or 0) > self.updates:
            parts = f"warmup ({self.warmup})" + (f" with decay ({self.decay})" if self.decay else "")
            raise ValueError(f"{parts} is longer than the schedule ({self.updates} updates)")
        return self


class Batch(Section):
    micro: Positive = Field(default=1, description="Samples in one forward pass of one rank.")
    accumulation: Positive = Field(default=1, description="Micro-batches in an update.")
    coalesce: Choice = Field(
        default="auto",
        description="Reduce the gradients once for each update, not for each micro-batch. That is quicker, but each "
        "rank holds all gradients meanwhile, as in ZeRO-1. `auto` does so if the first job finds room for them.",
    )
    pack: bool = Field(
        default=False,
        exclude_if=is_unset,
        description="Lay a rank's records for an update end to end in rows of `context` tokens, `micro` rows in a "
        "pass. No record sees another, and the update has the same ones as without. It is not for a factory.",
    )

    @property
    def of_a_rank(self) -> int:
        return self.micro * self.accumulation


class Trainer(Section):
    model: Model = Field(
        default=Model(), description="One of `gpt`, `hf` and `factory`. By default it is a small `gpt`."
    )
    data: Annotated[list[Annotated[DataStage, BeforeValidator(_source)]], Field(min_length=1), Listed] = Field(
        default=[DataStage()],
        description="The stages of training data, each a path alone or with its settings. It is required, unless a "
        "factory has data of its own.",
    )
    epochs: Epochs = Field(
        default=1.0,
        description="How often a stage may go through its data. This changes no weight, so `amend` may change it.",
    )
    validation: Annotated[Validation, BeforeValidator(_source)] | None = Field(
        default=None, description="The data for `val_loss`: a path alone, or with its settings."
    )
    optimizer: Optimizer = Field(default=Optimizer(), description="The optimizer and its settings.")
    schedule: Schedule = Field(description="The learning rate over the updates.")
    batch: Batch = Field(
        default=Batch(), description="The global batch is `micro` times `accumulation` times the number of ranks."
    )
    precision: Annotated[Literal["fp32", "bf16"], Word] = Field(
        default="fp32",
        description="`fp32`, or `bf16` with fp32 master weights. Floats are cast as they enter the model, so a loss "
        "gets its targets unrounded.",
    )
    deterministic: bool = Field(
        default=True,
        description="On GPUs, use only deterministic kernels. Without it a resume is right, but not the same to the "
        "bit.",
    )
    compile: Choice = Field(
        default="auto",
        exclude_if=lambda value: value == "auto",
        description="Use `torch.compile`. `auto` does so on GPUs, for a `gpt` or `hf` model whose batches all have one "
        "shape, if the first job can compile it.",
    )
    deepspeed: dict[str, Any] = Field(
        default_factory=dict,
        description="Further DeepSpeed settings, such as bucket sizes, as a mapping or a JSON file. `auto` is ignored. "
        "`submit` refuses `optimizer`, `scheduler`, and a batch, precision, clipping, stage or offload "
        "that contradicts the keys here.",
    )
    activation_checkpointing: bool = Field(
        default=False, description="Recompute activations to save memory. `amend` may change it."
    )
    background_saves: bool = Field(
        default=True, description="Write a checkpoint while training goes on. `amend` may change it."
    )
    workers: Count = Field(
        default=0, description="How many processes load the data for each rank. `amend` may change it."
    )
    tensorboard: bool = Field(
        default=False,
        description="Write one curve, across all jobs, to `tensorboard/` in the output folder. It needs the "
        "`tensorboard` extra. `amend` may change it.",
    )

    @model_validator(mode="after")
    def _its_data_are_in_order(self) -> Self:
        if not self.model.brings_data and not all(source.path for source in self.sources.values()):
            raise ValueError("data needs a path for each stage, and so does validation")
        starts = [stage.start for stage in self.data]
        if starts[0] != 1 or any(a >= b for a, b in itertools.pairwise([*starts, self.schedule.updates + 1])):
            raise ValueError(
                f"the stages of data start at {', '.join(map(str, starts))}. The first must start at 1. "
                "Give each after the first a `start`: "
                f"its first update, later than that of the one before, and at most {self.schedule.updates}"
            )
        return self

    @model_validator(mode="after")
    def _it_can_pack(self) -> Self:
        if self.batch.pack and self.model.factory:
            raise ValueError("batch.pack needs a gpt or hf model, since a factory's cannot be told where a record ends")
        return self

    @model_validator(mode="after")
    def _deepspeed_agrees(self) -> Self:
        if found := list(conflicts(self.deepspeed, self.plain())):
            raise ValueError(f"deepspeed conflicts with the other keys: {'; '.join(found)}")
        return self

    @property
    def sources(self) -> dict[str, Source]:
        """By the names that they have as inputs."""
        validation = {"trainer.validation": self.validation} if self.validation else {}
        return {**{f"trainer.data[{n}]": stage for n, stage in enumerate(self.data)}, **validation}

    def plain(self) -> dict[str, Any]:
        """With what the defaults come to."""
        plain = self.model_dump(mode="json")
        plain["optimizer"]["clip"], plain["batch"]["pack"] = self.optimizer.max_norm, self.batch.pack
        for entry, source in zip((*plain["data"], plain["validation"]), self.sources.values(), strict=False):
            entry["dtype"] = source.token_type
        return {**plain, "context": self.model.window, "compile": self.compile}

    def science(self) -> dict[str, Any]:
        """Its files count by content, among the inputs. Digests on record make no difference of `coalesce: false`."""
        batch = self.batch.model_copy(update={"coalesce": self.batch.coalesce or "auto"})
        paths = {
            "data": {"__all__": {"path", "epochs"}},
            "validation": {"path"},
            "model": {"hf"} if self.model.folder else set(),
        }
        left_out: dict[str, Any] = {**paths, **dict.fromkeys(FREE, True)}
        keys = self.model_copy(update={"batch": batch}).model_dump(mode="json", exclude_defaults=True, exclude=left_out)
        kinds = [source.kind for source in self.sources.values()]
        return keys if set(kinds) == {"bytes"} else {**keys, "read_as": kinds}
