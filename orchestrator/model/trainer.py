"""The `trainer:` section, which selects and configures the built-in trainer.

The science digest leaves out values that equal their default, so that a later release can add keys.
For the same reason, a default may never change.
"""

import difflib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.model.fields import Count, Fraction, Line, Listed, Positive, Real, Section, Word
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


class Gpt(Section):
    layers: Positive = 2
    width: Positive = 64
    heads: Positive = 4
    context: Positive = 64
    dropout: Fraction = 0.0
    vocabulary: Positive = 256

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class Model(Section):
    gpt: Gpt = Gpt()
    hf: Line | None = None  # a name, or the absolute path of a folder
    revision: Line | None = None
    pretrained: bool = True
    factory: Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")] | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    context: Positive | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.gpt != Gpt()) + bool(self.hf) + bool(self.factory) > 1:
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
    path: str | None = None  # only a factory can do without
    dtype: Annotated[Literal["uint16", "uint32"], Word] = "uint16"  # of a .bin file
    field: Line = "text"

    @property
    def kind(self) -> Literal["records", "tokens", "bytes"]:
        name = (self.path or "").lower()
        return "records" if is_records(name) else "tokens" if name.endswith(".bin") else "bytes"

    @property
    def token_type(self) -> str:
        return self.dtype if self.kind == "tokens" else "uint8"


class Stage(Source):
    start: Positive = 1
    epochs: Epochs | None = None
    shuffle: bool = True


class Validation(Source):
    every: Positive = 100
    samples: Positive = 1024  # at most


def _source(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Optimizer(Section):
    name: Annotated[Literal["adamw", "muon"], Word] = "adamw"
    lr: Real = 3e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Real = 1e-8
    weight_decay: Real = 0.1
    clip: Real | None = None
    offload: bool = False
    momentum: Fraction = 0.95  # Muon's
    adamw_lr: Real | None = None  # for what Muon leaves to AdamW

    @model_validator(mode="after")
    def _muon_is_not_clipped(self) -> Self:
        if self.name == "muon" and self.clip:
            raise ValueError("DeepSpeed would clip Muon's orthogonalized step and not its gradient. Leave clip out")
        return self

    @property
    def max_norm(self) -> float:
        return float(self.name == "adamw") if self.clip is None else self.clip


class Schedule(Section):
    kind: Annotated[Literal["cosine", "linear", "constant", "wsd"], Word] = "cosine"
    updates: Positive
    warmup: Count = 0
    decay: Positive | None = None
    min_ratio: Annotated[Real, Field(le=1)] = 0.1

    @model_validator(mode="after")
    def _its_parts_fit(self) -> Self:
        if self.decay and self.kind != "wsd":
            raise ValueError("decay is for `kind: wsd`")
        if self.warmup + (self.decay or 0) > self.updates:
            parts = f"warmup ({self.warmup})" + (f" with decay ({self.decay})" if self.decay else "")
            raise ValueError(f"{parts} is longer than the schedule ({self.updates} updates)")
        return self


class Batch(Section):
    micro: Positive = 1
    accumulation: Positive = 1
    coalesce: bool = False  # reduce the gradients once for each update


class Trainer(Section):
    model: Model = Model()
    data: Annotated[list[Annotated[Stage, BeforeValidator(_source)]], Field(min_length=1), Listed] = Field(
        default=[Stage()]
    )
    epochs: Epochs = 1.0
    validation: Annotated[Validation, BeforeValidator(_source)] | None = None
    optimizer: Optimizer = Optimizer()
    schedule: Schedule
    batch: Batch = Batch()
    precision: Annotated[Literal["fp32", "bf16"], Word] = "fp32"
    deterministic: bool = True
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    activation_checkpointing: bool = False
    background_saves: bool = True
    workers: Count = 0
    tensorboard: bool = False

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
        plain["optimizer"]["clip"] = self.optimizer.max_norm
        for entry, source in zip((*plain["data"], plain["validation"]), self.sources.values(), strict=False):
            entry["dtype"] = source.token_type
        return {**plain, "context": self.model.window}

    def science(self) -> dict[str, Any]:
        """Its files count by content, among the inputs."""
        paths = {
            "data": {"__all__": {"path", "epochs"}},
            "validation": {"path"},
            "model": {"hf"} if self.model.folder else set(),
        }
        keys = self.model_dump(mode="json", exclude_defaults=True, exclude={**paths, **dict.fromkeys(FREE, True)})  # type: ignore[arg-type]
        kinds = [source.kind for source in self.sources.values()]
        return keys if set(kinds) == {"bytes"} else {**keys, "read_as": kinds}
