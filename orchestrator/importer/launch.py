"""The launch line: which command trains, and its parts, which are srun, a container and the command that is left.

A container's prefix becomes `wrap`. The command is then expanded inside it, where the script's shell is not.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.importer.findings import ImportFindings
from orchestrator.importer.header import HETEROGENEOUS, SRUN, Option
from orchestrator.importer.resources import JobShape
from orchestrator.importer.script import Variables, names_in
from orchestrator.importer.shell import ASSIGNMENT, Command, count_prefixes, expansions, spliced, substitutes

LAUNCHER = re.compile(
    r"""(?<![^\s"'/(])(torchrun|torch\.distributed\.(?:run|launch)|accelerate\s+launch|accelerate\.commands\.launch"""
    r"""|(?<!/)deepspeed(?=\s+(?:-|\S+\.py)))(?![^\s"'])"""
)
_RUNNERS = re.compile(
    r"\$.*|.*\.(py|sh)|python[\d.]*|srun|mpirun|mpiexec|torchrun|accelerate|deepspeed|bash|sh|eval|uv|poetry|pixi"
    r"|conda|mamba|micromamba|singularity|apptainer|shifter|timeout|stdbuf|numactl|.*train.*|swift|litgpt|tune"
    r"|llamafactory-cli|axolotl|composer|julia|Rscript|env|time|nice|taskset|xvfb-run"
)
_PROGRAM = re.compile(
    r"""(?<![^\s"'=])[^\s"'=]+\.py\b"""
    r"|(?<=\s)(?:-m|--module)\s+(?!pip\b|venv\b|torch\.(distributed|utils)\.|accelerate\.commands)[A-Za-z_][\w.]*"
)
_CHORE = re.compile(
    r"(?<![\w./=-])(pip|install|activate|deactivate|init|info|list|sync|create|pull|build|venv|hostname|nvidia-smi|cp"
    r"|rsync|tar|unzip|mkdir|echo|--version|-V)(?![\w./=-])|python[\d.]* +(-c|-|-m +torch.utils\S*)(\s|$)|^eval .*\$\("
)
_TRAINS = re.compile(r"train|fit|fine_?tun|sft|dpo|grpo|main")
# What is done before or after a training, even if the name says `train` too, as in train_tokenizer.py.
_PREPARES = re.compile(r"tokeni[sz]|vocab|(?<![a-z])(spm|bpe|prep(are|rocess\w*)?|download|convert|plot)(?![a-z])")
_FOLLOWS = re.compile(r"eval|test|valid|infer|predict|generat|sampl|export|merge|score|analy|visuali|upload|data")
_TRAINING_ARGUMENT = re.compile(r"(\s|\s--|--do[-_]|=)(train|fit|pretrain|finetune)(?!\S)")
_OTHER_ARGUMENT = re.compile(
    r"(\s|\s--|--do[-_]|(mode|stage|phase)=)(eval(uate)?|test|validate|predict|infer(ence)?)([-_]only)?(?=\s+-|\s*$)"
)
_SERVICE = re.compile(r"\b(vllm|sglang|ray\s+start|redis-server|text-generation-launcher|tritonserver)\b")
_BLOCKS: Mapping[str, str] = {"{": "a function or a { } group", "(": "a subshell"}


class _Signs(NamedTuple):
    """Of training, the strongest first."""

    not_a_side_job: bool
    launcher: bool
    named: bool
    step: bool
    program: bool


def choose_launch(commands: list[Command], variables: Variables, line: int | None, findings: ImportFindings) -> int:
    """Its place among the commands. `line` is the user's own choice."""
    signs = {n: found for n, command in enumerate(commands) if (found := _signs(command, variables))}
    among = list(signs) if line is None else _on_line(line, commands, signs, findings)
    if not among:
        raise findings.refusal(
            None,
            "No line of it is seen to start a training program. Name that line with --launch-line, or run "
            "`trainonce init` and write `command` yourself.",
        )
    chosen = max(reversed(among), key=lambda n: signs.get(n, ()))
    launch = commands[chosen]
    if launch.inside:
        raise findings.refusal(
            launch.line,
            f"The launch line is inside {_BLOCKS.get(launch.inside, f'`{launch.inside}`')}, and an arm has one "
            "command. Import a copy that has it at the top level, then add an arm for each variant.",
        )
    for n, command in enumerate(commands):
        background = command.after == "&" and command.name not in ("echo", "tail")
        serves = _SERVICE.search(command.text) and (background or command.name in ("ray", "srun"))
        trains = n in signs and (command.name == "srun" or (signs[n].not_a_side_job and signs[n].named))
        if n != chosen and (serves or (background and trains)):
            raise findings.refusal(
                command.line,
                f"This runs beside the training of line {launch.line}, and an arm is one program on all its nodes. "
                "Run the service in a job of its own, and import a script without it.",
            )
    others = {n: each for n, each in signs.items() if n != chosen}
    if line is None:
        _admit_a_guess(launch, signs[chosen], [(commands[n], each) for n, each in others.items()], findings)
    for n, each in others.items():
        if n < chosen and (each.program or each.named or each.launcher):
            findings.check(
                commands[n].line,
                f"Line {launch.line} was taken for the training, so `{commands[n].shown}` is in `setup` and runs "
                "before every job. If it need run only once, run it yourself and delete it.",
            )
    return chosen


def runs_a_program(command: Command, variables: Variables) -> bool:
    signs = _signs(command, variables)
    return signs is not None and signs.program


def _on_line(line: int, commands: list[Command], signs: Mapping[int, _Signs], findings: ImportFindings) -> list[int]:
    found = [n for n, command in enumerate(commands) if command.line == line and command.program]
    if not found:
        raise findings.refusal(line, "No command starts on this line. Give --launch-line the training's first line.")
    return [n for n in found if n in signs] or found[:1]


def _admit_a_guess(
    launch: Command, best: _Signs, others: list[tuple[Command, _Signs]], findings: ImportFindings
) -> None:
    sure = best.not_a_side_job and (best.named or best.launcher)
    rivals = [
        command
        for command, each in others
        if (each.not_a_side_job or not best.not_a_side_job) and (each.named or each.launcher or not sure)
    ]
    if rivals:
        lines = ", ".join(dict.fromkeys(str(command.line) for command in rivals))
        findings.check(
            launch.line,
            f"It is a guess that this line trains, and not line {lines}. Only one line is stopped and resumed. To "
            "choose, import again with --launch-line; two trainings need a campaign each.",
        )
    elif not best.not_a_side_job:
        findings.check(
            launch.line,
            "It is a guess that this line trains: it looks like preparation or evaluation. If another line does, "
            "import again with --launch-line.",
        )


def _signs(command: Command, variables: Variables) -> _Signs | None:
    if not _RUNNERS.fullmatch(command.name) or command.after == "(":
        return None
    written = " ".join(command.program)
    text = variables.in_full(written)
    # A program in $(...) only works out a value, and the nearest assignment is the likeliest to hold the real one.
    nearest_first = (
        each.value for each in reversed(variables.behind(written)) if not re.match(r'"?(\$\(|`)', each.value)
    )
    launcher, program = LAUNCHER.search(text), _PROGRAM.search(" ".join([written, *nearest_first]))
    if not (program or launcher) and (_CHORE.search(text) or len(command.program) == 1 == written.count("python")):
        return None
    shell_script = re.search(r"(?<!\S)\S+\.sh\b", text)
    name = file[0].rpartition("/")[2].lower() if (file := program or shell_script) else ""
    asked = _TRAINING_ARGUMENT.search(written)
    named = _TRAINS.search(name or text) or asked
    side = _PREPARES.search(name) or (_FOLLOWS.search(name) and not named)
    return _Signs(
        not (side or (_OTHER_ARGUMENT.search(written) and not asked and "train" not in name)),
        bool(launcher),
        bool(named),
        command.name == "srun",
        bool(program),
    )


# These describe tasks or their output. Our step has one task on each node, with all that the node was granted.
_NOT_FOR_OUR_STEP = re.compile(
    r"nodes|ntasks.*|cpus-per.*|gpus.*|gres|mem(-per.*)?|.*-bind|label|output|error|unbuffered|kill-on-bad-exit|wait"
    r"|jobid|job-name|overlap|exclusive|exact|distribution|time.*|signal|quiet|dependency|open-mode|pty"
)


@dataclass
class LaunchLine:
    line: int
    words: list[str]
    tasks: int = 1  # on each node
    launcher: str = ""
    wrap: str | None = None
    srun: list[str] = field(default_factory=list)
    exported: list[Option] = field(default_factory=list)
    folder: str | None = None
    spelled: set[str] = field(default_factory=set)  # the variables that were written out


def take_apart(command: Command, shape: JobShape, variables: Variables, findings: ImportFindings) -> LaunchLine:
    line = command.line
    if command.before == "|" or any(each.lstrip("0")[0] == "<" for each in command.redirects):
        raise findings.refusal(line, "The launch line reads its standard input. Give it a file to read instead.")
    words, spelled = variables.spell_out(command.words)
    for each in spelled:
        findings.changed(each.line, f"${each.name} is written out in `command`. Edit it there: `setup`'s copy is idle.")
    count = count_prefixes(words)
    assigned, words = list(filter(ASSIGNMENT.match, words[:count])), words[count:]
    launch = LaunchLine(line, words, spelled={each.name for each in spelled})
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


def _take_srun(launch: LaunchLine, shape: JobShape, variables: Variables, findings: ImportFindings) -> None:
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


_ENGINES = re.compile(r"""(?<![^\s"'/])((apptainer|singularity|docker|podman(-hpc)?|enroot)\s+[a-z-]|shifter\s)""")
_TAKES_A_VALUE = re.compile(
    r"-[BHWoS]|--(bind|env|env-file|home|pwd|cwd|overlay|workdir|mount|scratch|no-mount|app|hostname|network|security)"
)
_SET_ANEW = re.compile(r"PATH|LD_\w+|PYTHONPATH|HOME|PWD")  # by an image, or by the engine
_FOR_THE_ENGINE = re.compile(r"((SINGULARITY|APPTAINER|SHIFTER)\w*|PATH|LD_\w+)=")
_CARRIER = "SETUP_VARIABLES"
_STAYS = "The container stays in `command`. It must see $TRAINONCE_PATHS and our variables."


def take_container(
    assigned: list[str], words: list[str], line: int, variables: Variables, findings: ImportFindings
) -> tuple[str | None, list[str]]:
    """`wrap`, and the command's words. `assigned` is what stood in front, as NAME=VALUE."""
    name = words[0].rpartition("/")[2]
    if name not in ("apptainer", "singularity", "shifter") or (name != "shifter" and words[1:2] != ["exec"]):
        if _ENGINES.search(variables.in_full(" ".join(words))):
            findings.check(line, _STAYS)
        return None, [*assigned, *words]
    end = 1 if name == "shifter" else 2
    while end < len(words) and (words[end].startswith("-") or _holds_options(words[end], variables)):
        end += 2 if _TAKES_A_VALUE.fullmatch(words[end]) else 1
    end += name != "shifter"  # the image
    if end >= len(words):
        raise findings.refusal(line, "The launch line names no program to run in the container.")
    if words[end].startswith("-") or re.search(r"\.(sif|simg|img|sqsh)\b", variables.in_full(words[end])):
        findings.check(line, _STAYS)
        return None, [*assigned, *words]  # it is not clear which word is the image
    prefix = words[:end] if name == "shifter" else [*words[:2], '--bind "$TRAINONCE_PATHS"', *words[2:end]]
    findings.changed(line, f"The {name} prefix became `wrap`.")
    if clean := {"-e", "--cleanenv", "-C", "--containall", "--clearenv"}.intersection(prefix):
        findings.check(line, f"{min(clean)} hides the ranks' and trainonce's variables. Take it out of `wrap`.")
    outside = [each for each in assigned if _FOR_THE_ENGINE.match(each)]
    inside = [each for each in assigned if each not in outside]
    return " ".join(" ".join([*outside, *prefix]).split("\n")), [*inside, *words[end:]]


def _holds_options(word: str, variables: Variables) -> bool:
    return word.lstrip('"')[:1] == "$" and any(
        re.match(r"""[("'\s]*-""", each.value) for each in variables.behind(word)
    )


def carry_inside(
    command: str, wrap: str, line: int, variables: Variables, findings: ImportFindings
) -> tuple[str, list[str]]:
    """The command, such that its words are the same inside as they were outside, and the last lines of `setup`."""
    overridden = set(re.findall(r"(\w+)=", wrap)) | set(re.findall(r"ENV_(\w+)", " ".join([wrap, *variables.exported])))
    lines, edits, names = list[str](), [], list[str]()
    for piece in expansions(command):
        used = names_in(piece.text)
        if "{{" in piece.text:  # a placeholder is filled only in the command
            names += used
        elif substitutes(piece.text) or any(_SET_ANEW.fullmatch(name) or name in overridden for name in used):
            names.append(name := f"OUTSIDE_{len(lines) + 1}")
            lines.append(f"{name}={piece.text}")
            edits.append((piece.start, piece.end, f"${{{name}}}"))
            findings.changed(line, f"`{piece.text}` became ${name}, which `setup` works out outside the container.")
        else:
            names += (name for name in used if _stays_outside(name, variables))
    if not names:
        return command, []
    listed = " ".join(dict.fromkeys(names))
    findings.changed(line, f"${_CARRIER} takes {listed} into the container, where `command` is expanded.")
    # Not `export`: it cannot pass an array, and the program would see variables that it never had.
    lines.append(f'export {_CARRIER}="$(declare -p {listed} 2>/dev/null)"  # for `command`, inside the container')
    return f'eval "${_CARRIER}"; {spliced(command, edits)}', lines


def _stays_outside(name: str, variables: Variables) -> bool:
    """Whether it may be a variable of the shell alone. So may one that a sourced file sets."""
    if name.startswith(("MASTER_", "SLURM_", "TRAINONCE_", "FIRST_", "ARM_")) and not variables.last(name):
        return False
    if name in ("MASTER_ADDR", "MASTER_PORT", "USER"):
        return False
    is_array = any(each.value.startswith("(") or "${_[" in each.value for each in variables.behind_names([name]))
    return is_array or name not in variables.exported
