"""Which of a script's commands trains."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.importer.findings import Findings
from orchestrator.importer.shell import Command
from orchestrator.importer.variables import Variables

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


def choose_launch(commands: list[Command], variables: Variables, line: int | None, findings: Findings) -> int:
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


def _on_line(line: int, commands: list[Command], signs: Mapping[int, _Signs], findings: Findings) -> list[int]:
    found = [n for n, command in enumerate(commands) if command.line == line and command.program]
    if not found:
        raise findings.refusal(line, "No command starts on this line. Give --launch-line the training's first line.")
    return [n for n in found if n in signs] or found[:1]


def _admit_a_guess(launch: Command, best: _Signs, others: list[tuple[Command, _Signs]], findings: Findings) -> None:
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
