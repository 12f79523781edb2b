"""From a header, which counts tasks, to `resources`, which counts for each node."""

import re
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import SpecError
from orchestrator.importer.findings import ImportFindings
from orchestrator.importer.header import SBATCH, Header, Option
from orchestrator.model import fields

_RENAMED = {"mem": "memory", "time": "time", "time-min": "time_min"} | {n: n for n in ("partition", "account", "qos")}
_COUNTED = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "gres")
_GPUS = ("gpus-per-node", "gpus", "gpus-per-task")
_MAY_SPREAD = {"ntasks": r"^(?!1$)", "gpus": r"(^|:)(?!1$)[0-9]+$", "nodelist": r"[,\[]"}
_HANDLED_ELSEWHERE = ("job-name", "chdir", "array", "export", "no-requeue")
_DROPPED = {
    ("output", "error", "open-mode"): "the logs are in the arm's directory, and `trainonce logs` shows them",
    ("requeue",): "trainonce queues the next job itself, and a requeued copy could run beside it",
    ("hold",): "use `trainonce submit --hold`",
    ("wait", "quiet", "test-only", "parsable", "verbose", "wrap"): "trainonce runs sbatch itself",
    ("gpu-bind", "ntasks-per-socket", "ntasks-per-core"): "the job has one task on each node, which starts the ranks",
}
_DROPPED_WITH_DOUBT = {
    "dependency": "trainonce chains its own jobs. If this waited for other work, submit when that is done",
    "signal": "trainonce keeps the deadline itself. If the script saves on a signal, set `stop: {by: signal:NAME}`",
    "input": "the command gets no standard input",
}


@dataclass(frozen=True)
class JobShape:
    nodes: int
    tasks: int  # on each node, as are the GPUs
    gpus: int
    gpu_type: str | None
    cpus_per_task: int | None


def check_values(header: Header, findings: ImportFindings) -> None:
    """All at once, before the first could stop the import."""
    problems = []
    for option in filter(None, map(header.last, (*_COUNTED[:5], *_RENAMED))):
        try:
            (_checked if option.name in _RENAMED else _count)(option, findings)
        except SpecError as error:
            problems += error.problems
    if problems:
        raise SpecError(problems)


def read_shape(header: Header, findings: ImportFindings) -> JobShape:
    nodes, total, tasks, per_gpu, cpus = (_count(header.last(name), findings) for name in _COUNTED[:5])
    if nodes is None and total and tasks:
        nodes = -(-total // tasks)
    for name, several in _MAY_SPREAD.items():
        if nodes is None and (loose := header.last(name)) and re.search(several, loose.value or ""):
            findings.check(loose.line, f"{loose} leaves the number of nodes to Slurm. It is 1 here: set `nodes`.")
    nodes = nodes or 1
    if total:
        tasks = _each(total, nodes, header.last("ntasks"), findings)
    gpus, gpu_type = _gpus(header, nodes, tasks or 1, findings)
    if per_gpu:
        gpus, tasks = (gpus, gpus * per_gpu) if gpus else ((tasks or 1) // per_gpu, tasks)
    return JobShape(nodes, tasks or 1, gpus, gpu_type, cpus)


def map_resources(header: Header, shape: JobShape, findings: ImportFindings) -> dict[str, Any]:
    resources: dict[str, Any] = {"nodes": shape.nodes, "gpus": shape.gpus, "gpu_type": shape.gpu_type}
    if shape.cpus_per_task or (shape.tasks > 1 and not (header.last("exclusive") or header.last("cpus-per-gpu"))):
        resources["cpus"] = shape.tasks * (shape.cpus_per_task or 1)
    memories = list(filter(None, map(header.last, ("mem", "mem-per-cpu", "mem-per-gpu"))))
    if len(memories) > 1:
        raise findings.refusal(
            memories[1].line, f"sbatch takes only one of {memories[0]} and {memories[1]}. Remove the other."
        )
    kept = []
    for option in header.options:
        name = option.name
        if option is not header.last(name) and name != "mail-type":  # the one option that adds up
            continue
        if name in _RENAMED:
            resources[_RENAMED[name]] = _checked(option, findings)
        elif why := next((why for names, why in _DROPPED.items() if name in names), None):
            findings.changed(option.line, f"{option} is left out: {why}.")
        elif name in _DROPPED_WITH_DOUBT:
            findings.check(option.line, f"{option} is left out: {_DROPPED_WITH_DOUBT[name]}.")
        elif name == "gres" and (others := [each for each in _entries(option) if not _is_gpu(each)]):
            ours = ":".join(filter(None, ("gpu", shape.gpu_type, str(shape.gpus))))  # Slurm heeds only one --gres
            kept.append(f"--gres={','.join([ours, *others] if shape.gpus else others)}")
        elif name not in (*_COUNTED, *_GPUS, *_HANDLED_ELSEWHERE):
            kept.append(str(option))
            _remark(option, findings)
    if not header.last("time"):
        findings.note(None, "The script sets no time limit, so each job gets the partition's default.")
    return {key: value for key, value in {**resources, "sbatch": kept}.items() if value}


def _remark(option: Option, findings: ImportFindings) -> None:
    if option.name.startswith("container") or option.name == "environment":
        findings.check(option.line, f"{option} also holds trainonce's own Python, which must work in that container.")
    elif meant := SBATCH.meant_by(option.name):
        findings.check(option.line, f"{option} is passed on as it is. Did you mean --{meant}?")
    elif not SBATCH.knows(option.name):
        findings.note(option.line, f"{option} is not one of Slurm's own options. It is passed on as it is.")
    elif option.name in ("begin", "deadline", "mail-type"):
        findings.note(option.line, f"{option} now applies to every job of the chain.")
    elif option.name in ("gpus-per-socket", "tres-per-task"):
        findings.check(
            option.line, f"{option} is kept, but the job has one task a node. Set `gpus` and `cpus` instead."
        )


def _checked(option: Option, findings: ImportFindings) -> str:
    value = option.value or ""
    if option.name.startswith("time"):
        if fields.parse_slurm_time(value) is None and value.lower() not in ("-1", "infinite", "unlimited"):
            raise findings.refusal(option.line, f"sbatch would reject {option}. Write it as 24:00:00.")
        return fields.format_duration(fields.parse_time_limit(value))
    if option.name == "mem":
        if not re.fullmatch(r"[0-9]+([kmgt]b?)?", value.lower()):
            raise findings.refusal(option.line, f"sbatch would reject {option}. Write it as 64G.")
        return fields.format_memory(fields.parse_memory(value))
    if "$" in value:
        findings.check(option.line, f"{option} is taken to the letter: sbatch expands no variables.")
    return value


def _count(option: Option | None, findings: ImportFindings) -> int | None:
    if option is None:
        return None
    match = re.fullmatch(r"0*([1-9][0-9]{0,8})(-[0-9]+)?", option.value or "")
    if match is None or (match[2] and option.name != "nodes"):
        raise findings.refusal(option.line, f"{option} must be a whole number above 0. sbatch expands no variables.")
    if match[2] and match[2] != f"-{match[1]}":
        findings.check(option.line, f"{option} became {match[1]}: every job of an arm has the same number of ranks.")
    return int(match[1])


def _each(total: int, nodes: int, option: Option | None, findings: ImportFindings) -> int:
    if total % nodes and option:
        raise findings.refusal(
            option.line, f"{option} does not divide among {nodes} nodes, and an arm's are alike. Make it a multiple."
        )
    return total // nodes


def _entries(option: Option) -> list[str]:
    return [each for each in (option.value or "").split(",") if each.lower() not in ("", "none")]


def _is_gpu(entry: str) -> bool:
    return re.match(r"(gres[:/])?gpu(:|$)", entry) is not None


def _gpus(header: Header, nodes: int, tasks: int, findings: ImportFindings) -> tuple[int, str | None]:
    for option in filter(None, map(header.last, ("gres", *_GPUS))):
        entries = _entries(option)
        if option.name == "gres":
            entries = [each.partition("gpu")[2].lstrip(":") for each in entries if _is_gpu(each)]
        if not entries:
            continue
        match = re.fullmatch(r"(?:([\w.-]+):)?([0-9]+)|([\w.-]*)", entries[0])
        if match is None or len(entries) > 1:
            raise findings.refusal(option.line, f"{option} is not one kind of GPU and a number, such as a100:4.")
        count = int(match[2] or 1) * (tasks if option.name == "gpus-per-task" else 1)
        return _each(count, nodes, option, findings) if option.name == "gpus" else count, match[1] or match[3] or None
    return 0, None
