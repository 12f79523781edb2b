"""Slurm's options for GPUs, as they must read where one task on each node starts all its ranks."""

import re
import shlex
from collections.abc import Iterator

from orchestrator.spec.resources import Resources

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
