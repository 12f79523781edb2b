"""The `resources:` section: what a job asks of the scheduler."""

import re
import shlex
import sys
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from orchestrator.spec.fields import (
    Count,
    Line,
    Listed,
    Memory,
    Positive,
    Section,
    TimeLimit,
)

_CHAIN = "trainonce chains the jobs itself"
_RESERVED = {
    ("--job-name", "-J"): "the job's name is how trainonce finds it",
    ("--output", "-o", "--error", "-e", "--chdir", "-D"): "trainonce keeps the logs in the arm's directory",
    ("--array", "-a", "--dependency", "-d", "--requeue", "--wait", "-W", "--wrap", "--signal"): _CHAIN,
    ("--quiet", "-Q", "--test-only"): "trainonce must read the job's id",
    ("--time", "-t"): "use resources.time",
    ("--time-min",): "use resources.time_min",
    ("--nodes", "-N"): "use resources.nodes",
    ("--ntasks", "-n", "--ntasks-per-node", "--tasks-per-node"): "use resources.ranks with `launch: rank`",
}


def _slurm_option(option: str) -> str:
    words = shlex.split(option)
    if not option.startswith("-"):
        raise ValueError(f"{option!r} is not an option. Write it as Slurm does, such as --constraint=a100")
    for word in words:
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        for flags, why in _RESERVED.items():
            if flag in flags:
                raise ValueError(f"{flag} cannot be set here: {why}")
    return option


def _omitted(option: str) -> str:
    option = f"--{option.lstrip('-')}"
    if not re.fullmatch(r"--[a-z][a-z-]+", option):
        raise ValueError(f"{option!r} is not the long name of an option, such as --no-requeue")
    if option in ("--job-name", "--dependency", "--output"):
        raise ValueError(f"{option} cannot be left out: trainonce finds, chains and logs its jobs by these")
    return option


Options = Annotated[list[Annotated[Line, AfterValidator(_slurm_option)]], Listed]


class Resources(Section):
    nodes: Positive = 1
    gpus: Count = 0
    cpus: Positive | None = None
    memory: Memory | None = None
    ranks: Positive | None = None
    time: TimeLimit | None = None
    time_min: TimeLimit | None = None
    shorten: bool = True  # the last chunk
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    gpu_type: Line | None = None
    sbatch: Options = Field(default_factory=list)
    srun: Options = Field(default_factory=list)
    omit: Annotated[list[Annotated[Line, AfterValidator(_omitted)]], Listed] = Field(default_factory=list)

    @model_validator(mode="after")
    def _least_is_less(self) -> Self:
        if self.time_min and self.time_min > (self.time or sys.float_info.max):
            raise ValueError("time_min must be no longer than time")
        return self

    def same_but_for_time(self, other: "Resources") -> bool:
        return self.model_copy(update={"time": other.time, "time_min": other.time_min}) == other

    @property
    def ranks_per_node(self) -> int:
        return self.ranks or self.gpus or 1

    @property
    def cpus_per_node(self) -> int:
        """At least. A site may give more."""
        return self.cpus or self.ranks_per_node

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node
