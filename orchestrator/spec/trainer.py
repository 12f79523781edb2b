"""The `trainer:` section, which selects and configures the built-in trainer.

The science digest leaves out values that equal their default, so that a later release can add keys.
For the same reason, a default may never change.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.spec.fields import Count, Fraction, Listed, Positive, Real, Section


class Gpt(Section):
    layers: Positive = 2
    width: Positive = 64
    heads: Positive = 4
    context: Positive = 64
    dropout: Fraction = 0.0

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class Model(Section):
    gpt: Gpt = Gpt()


class Stage(Section):
    path: str


def _stage(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Optimizer(Section):
    name: Literal["adamw"] = "adamw"
    lr: Real = 3e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Real = 1e-8
    weight_decay: Real = 0.1
    offload: bool = False


class Schedule(Section):
    kind: Literal["cosine"] = "cosine"
    updates: Positive
    warmup: Count = 0
    min_ratio: Annotated[Real, Field(le=1)] = 0.1

    @model_validator(mode="after")
    def _warm_up_ends(self) -> Self:
        if self.warmup > self.updates:
            raise ValueError(f"warmup ({self.warmup}) is longer than the schedule ({self.updates} updates)")
        return self


class Batch(Section):
    micro: Positive = 1
    accumulation: Positive = 1


class Trainer(Section):
    model: Model = Model()
    data: Annotated[list[Annotated[Stage, BeforeValidator(_stage)]], Field(min_length=1, max_length=1), Listed]
    optimizer: Optimizer = Optimizer()
    schedule: Schedule
    batch: Batch = Batch()
    precision: Literal["fp32", "bf16"] = "fp32"
