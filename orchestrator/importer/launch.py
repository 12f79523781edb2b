"""Takes the launch line apart: srun, a container, and the command that is left."""

import re
from dataclasses import dataclass, field

from orchestrator.importer.choosing import LAUNCHER
from orchestrator.importer.container import take_container
from orchestrator.importer.findings import Findings
from orchestrator.importer.header import HETEROGENEOUS
from orchestrator.importer.options import SRUN, Option
from orchestrator.importer.resources import Shape
from orchestrator.importer.shell import ASSIGNMENT, Command, count_prefixes
from orchestrator.importer.variables import Variables

# These describe tasks or their output. Our step has one task on each node, with all that the node was granted.
_NOT_FOR_OUR_STEP = re.compile(
    r"nodes|ntasks.*|cpus-per.*|gpus.*|gres|mem(-per.*)?|.*-bind|label|output|error|unbuffered|kill-on-bad-exit|wait"
    r"|jobid|job-name|overlap|exclusive|exact|distribution|time.*|signal|quiet|dependency|open-mode|pty"
)


@dataclass
class Launch:
    line: int
    words: list[str]
    tasks: int = 1  # on each node
    launcher: str = ""
    wrap: str | None = None
    srun: list[str] = field(default_factory=list)
    exported: list[Option] = field(default_factory=list)
    folder: str | None = None
    spelled: set[str] = field(default_factory=set)  # the variables that were written out


def take_apart(command: Command, shape: Shape, variables: Variables, findings: Findings) -> Launch:
    line = command.line
    if command.before == "|" or any(each.lstrip("0")[0] == "<" for each in command.redirects):
        raise findings.refusal(line, "The launch line reads its standard input. Give it a file to read instead.")
    words, spelled = variables.spell_out(command.words)
    for each in spelled:
        findings.changed(each.line, f"${each.name} is written out in `command`. Edit it there: `setup`'s copy is idle.")
    count = count_prefixes(words)
    assigned, words = list(filter(ASSIGNMENT.match, words[:count])), words[count:]
    launch = Launch(line, words, spelled={each.name for each in spelled})
    stepped = "".join(words[:1]).rpartition("/")[2] == "srun"
    if stepped:
        _take_srun(launch, shape, variables, findings)
    if not launch.words:
        raise findings.refusal(line, "The launch line names no program.")
    text = variables.in_full(" ".join(launch.words))
    if re.search(r"""(^|[\s"'])srun\s""", " ".join(launch.words)) or (
        not stepped and re.search(r"""["']srun\s""", text)
    ):
        raise findings.refusal(
            line, "srun is hidden inside the launch line. Import a copy whose line starts with srun."
        )
    launch.launcher = match[1] if (match := LAUNCHER.search(text)) else ""
    if launch.launcher and launch.tasks > 1:
        findings.check(line, f"srun started {launch.launcher} {launch.tasks} times on each node. It now starts once.")
        launch.tasks = 1
    if not stepped and shape.nodes > 1 and launch.launcher != "deepspeed":
        raise findings.refusal(
            line,
            f"The job has {shape.nodes} nodes, but this line has no srun and starts on the first alone. An arm's "
            "command starts on every node: import a copy that uses srun, with torchrun or one task for each GPU.",
        )
    if not stepped and shape.tasks > 1:
        findings.note(
            line, f"The header asks for {shape.tasks} tasks, but with no srun this line starts once, as before."
        )
    if re.search(r"\bmpi(run|exec)\b", text):
        findings.check(
            line, "MPI sees one task on the node, and may refuse to start more. Try `launch: rank` without it."
        )
    launch.wrap, launch.words = take_container(assigned, launch.words, line, variables, findings)
    return launch


def _take_srun(launch: Launch, shape: Shape, variables: Variables, findings: Findings) -> None:
    line, words = launch.line, launch.words[1:]
    options, used = SRUN.parse([(word, line) for word in words], findings)
    launch.words = words[used:]
    if ":" in launch.words or any(option.name in ("het-group", "multi-prog") for option in options):
        raise findings.refusal(line, HETEROGENEOUS)
    if re.match(r"""[("'\s]*-""", getattr(variables.last("".join(launch.words[:1]).strip('"${}[@]')), "value", "")):
        raise findings.refusal(line, f"The options in {launch.words[0]} cannot be read. Write them on the srun line.")
    counts: dict[str, int] = {}
    dropped = []
    for written in options:
        value = written.value and variables.literal(written.value)
        option, shown = (
            Option(written.name, value, line),
            f"--{written.name}{f'={written.value}' if written.value else ''}",
        )
        if option.name == "chdir":
            launch.folder = written.value
        elif written.value and value is None and not _NOT_FOR_OUR_STEP.fullmatch(option.name):
            findings.check(
                line, f"srun's {shown} is left out: `resources.srun` expands nothing. Add it with its value."
            )
        elif option.name == "export":
            launch.exported.append(option)
        elif option.name == "mpi":
            findings.check(line, f"srun's {shown} is left out. Ranks meet through MASTER_ADDR and RANK, not MPI.")
        elif _NOT_FOR_OUR_STEP.fullmatch(option.name):
            dropped.append(shown)
            if option.name in ("nodes", "ntasks", "ntasks-per-node") and re.fullmatch("[1-9][0-9]*", value or ""):
                counts[option.name] = int(value or 0)
            elif option.name in ("nodes", "ntasks", "ntasks-per-node"):
                findings.check(line, f"The value of srun's {shown} is not known, so the header's count is used.")
        else:
            launch.srun.append(str(option))
            if option.name.startswith("container") or option.name == "environment":
                findings.check(line, f"{option} also holds trainonce's own Python, which must work in that container.")
    total = counts.get("ntasks") or counts.get("ntasks-per-node", shape.tasks) * shape.nodes
    if counts.get("nodes", shape.nodes) != shape.nodes or total % shape.nodes:
        raise findings.refusal(line, f"This step does not use the job's {shape.nodes} nodes alike, as an arm must.")
    launch.tasks = total // shape.nodes
    without = f", without {' '.join(dropped)}" if dropped else ""
    findings.changed(line, f"srun is gone: trainonce starts the command on each node itself{without}.")
