"""The `resources:` section: what a job asks of the scheduler, and how Slurm's options for its GPUs must read."""

import re
import shlex
import sys
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, field_serializer, model_validator

from orchestrator.model.fields import (
    Count,
    Line,
    Listed,
    Memory,
    Positive,
    Section,
    TimeLimit,
    as_word,
    format_duration,
    is_unset,
    parse_duration,
    word_for_none,
)

MAX_ALTERNATIVES = 8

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


def _lead(value: Any) -> float:
    try:
        return 0.0 if as_word(value) == "never" else parse_duration(value)
    except ValueError:
        raise ValueError(f"must be `auto`, `never`, or a duration with units such as 2h, not {value!r}") from None


Options = Annotated[list[Annotated[Line, AfterValidator(_slurm_option)]], Listed]
Lead = Annotated[
    float, BeforeValidator(_lead), PlainSerializer(lambda lead: format_duration(lead) if lead else "never")
]


class ShapeKeys(Section):
    """What one job asks for."""

    nodes: Positive = Field(default=1, description="How many nodes a job has.")
    gpus: Count = Field(default=0, description="GPUs on each node.")
    cpus: Positive | None = Field(
        default=None,
        description="CPUs on each node, all of which the command gets. By default it is the site's number, and at "
        "least one for each rank.",
    )
    memory: Memory | None = Field(
        default=None,
        description="Memory on each node, such as `512G` or `800M`. A bare number is megabytes, as in Slurm. By "
        "default it is the site's.",
    )
    ranks: Positive | None = Field(
        default=None, description="Ranks on each node. By default there is one for each GPU, or one if there is none."
    )
    time: TimeLimit | None = Field(
        default=None,
        description="The length of one job, such as `2h30m` or `24:00:00`. By default it is the partition's, and on "
        "`local` there is no limit.",
    )
    time_min: TimeLimit | None = Field(
        default=None,
        description="The shortest job worth having. Slurm may then start one early, in a gap, and the job uses "
        "whatever time it is granted.",
    )
    shorten: bool = Field(default=True, description="Whether the last job asks only for the time that it needs.")
    partition: Line | None = Field(default=None, description="The Slurm partition, by default the site's.")
    account: Line | None = Field(default=None, description="The Slurm account, by default the site's.")
    qos: Line | None = Field(default=None, description="The Slurm quality of service, by default the site's.")
    gpu_type: Line | None = Field(default=None, description="The type of GPU, as Slurm names it, such as `a100`.")
    sbatch: Options = Field(
        default_factory=list, description="Further options for sbatch, such as `[--constraint=a100, --exclusive]`."
    )
    srun: Options = Field(
        default_factory=list, description="Further options for the srun that starts the command on the nodes."
    )
    omit: Annotated[list[Annotated[Line, AfterValidator(_omitted)]], Listed] = Field(
        default_factory=list,
        description="Long options to leave out of the job script, ours or a template's, such as `[--no-requeue]`. Only "
        "`--job-name`, `--dependency` and `--output` must stay.",
    )

    @model_validator(mode="after")
    def _least_is_less(self) -> Self:
        if self.time_min and self.time_min > (self.time or sys.float_info.max):
            raise ValueError("time_min must be no longer than time")
        return self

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


class Resources(ShapeKeys):
    queue_ahead: Annotated[Lead | None, word_for_none("auto")] = Field(
        default=None,
        exclude_if=lambda lead: lead is None,
        description="How long before the end of a job its standby begins to wait for nodes: a duration, `never`, or by "
        "default `auto`, which is about the arm's last wait. It is at most half a job.",
    )
    alternatives: Annotated[list[ShapeKeys], Field(max_length=MAX_ALTERNATIVES), Listed] = Field(
        default_factory=list,
        exclude_if=is_unset,
        description="Other shapes for a job, each as the keys that differ, such as `[{partition: h100, gpus: 2}]`. "
        f"All are queued, and the first to start trains. There can be {MAX_ALTERNATIVES}.",
    )

    @field_serializer("alternatives")
    def _as_given(self, alternatives: list[ShapeKeys]) -> list[dict[str, Any]]:
        return [each.model_dump(mode="json", exclude_unset=True) for each in alternatives]

    @model_validator(mode="after")
    def _alternatives_fit(self) -> Self:
        for number, shape in enumerate(self.shapes[1:] if self.alternatives else (), 1):
            if shape.time_min and shape.time_min > (shape.time or sys.float_info.max):
                raise ValueError(f"alternative {number} is shorter than time_min. Give it a time_min of its own")
        return self

    @property
    def shapes(self) -> list["Resources"]:
        """The arm's own, then each alternative in full. An alternative that comes to an earlier shape counts once."""
        own = self.model_copy(update={"queue_ahead": None, "alternatives": []})
        if not self.alternatives:
            return [own]
        others = ({key: getattr(each, key) for key in each.model_fields_set} for each in self.alternatives)
        shapes = [own, *(own.model_copy(update=differences) for differences in others)]
        return [shape for index, shape in enumerate(shapes) if shape not in shapes[:index]]

    def same_but_for_time(self, other: "Resources") -> bool:
        return self.model_copy(update={"time": other.time, "time_min": other.time_min}) == other


_OPTION = re.compile(
    r"(?<!\S)(?:(?P<flag>--gpus(?:-per-task|-per-node)?|--gres|--gpu-bind)[= ]+|-G *)(?P<value>[^\s]+)"
)
_COUNT = re.compile(r"(?:(?P<type>[\w.-]+):)?(?P<count>[0-9]+)")
_IN_GRES = re.compile(r"(?:gres[:/])?gpu(?::(?:[\w.-]+:)?(?P<count>[0-9]+))?")


def for_one_task(options: list[str], resources: Resources, *, of_the_job: bool) -> list[str]:
    """A site's manual asks for GPUs by task or for the whole job, and either would leave ranks without theirs."""

    def rewrite(match: re.Match[str]) -> str:
        flag, value = match["flag"] or "--gpus", match["value"].strip("\"'")
        if flag == "--gpu-bind":  # it would bind the one task, and so all ranks, to one GPU
            return "" if resources.ranks_per_node > 1 else match[0]
        if flag == "--gres":  # Slurm heeds only the last, so one for a local disk would take the GPUs away
            lacking = of_the_job and resources.gpus and "gpu" not in value and not asked_for_otherwise(options)
            return f"--gres={shlex.quote(f'{value},{gres(resources)}')}" if lacking else match[0]
        if (given := _COUNT.fullmatch(value)) is None:
            return match[0]
        count = resources.gpus or _per_node(flag, int(given["count"]), resources)[0]
        return f"--gpus-per-node={':'.join(filter(None, (given['type'] or resources.gpu_type, str(count))))}"

    return [rewritten for option in options if (rewritten := _OPTION.sub(rewrite, option).strip())]


def gres(resources: Resources) -> str:
    return ":".join(filter(None, ("gpu", resources.gpu_type, str(resources.gpus))))


def asked_for_otherwise(options: list[str]) -> bool:
    return any(re.search(r"(?<!\S)(--gpus|-G)", option) for option in options)


def contradictions(resources: Resources) -> Iterator[str]:
    for match in _OPTION.finditer(" ".join([*resources.sbatch, *resources.srun])):
        flag, value = match["flag"] or "--gpus", match["value"].strip("\"'")
        forms = map(_IN_GRES.fullmatch, value.split(",")) if flag == "--gres" else [_COUNT.fullmatch(value)]
        for given in filter(None, forms) if flag != "--gpu-bind" else ():
            readings = _per_node(flag, int(given["count"] or 1), resources)
            if resources.gpus and resources.gpus not in readings:
                yield f"{match[0]} does not come to the {resources.gpus} on each node that `gpus` asks for"


def _per_node(flag: str, count: int, resources: Resources) -> list[int]:
    """What it may mean, the likeliest first."""
    ranks, nodes = resources.ranks_per_node, resources.nodes
    if flag == "--gpus-per-task":  # a task was a rank, or else a node's launcher
        return [count * ranks, count] if count < ranks else [count, count * ranks]
    return [count // nodes, count] if flag == "--gpus" and count % nodes == 0 else [count]
