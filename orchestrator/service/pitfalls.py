"""Launch lines that work in a job script of one's own, and not as a command that runs once on each node."""

import os
import re
import shlex
from collections.abc import Iterator

from orchestrator.model.arm import Settings

_FIXED_PORT = re.compile(r"(master|main[_-]process)[_-]port[= ]+\d|rdzv[_-]endpoint[= ]+\S+:[1-9]", re.IGNORECASE)
_PORT_FLAGS = {"deepspeed": "--master_port", "accelerate launch": "--main_process_port"}
_OWN_RANKS = re.compile(r"(^|[\s/])(torchrun|accelerate launch|deepspeed |torch\.distributed\.(run|launch))")


def launch_pitfalls(spec: Settings) -> Iterator[str]:
    command = shlex.join(spec.command) if isinstance(spec.command, list) else spec.command or ""
    several = spec.resources.nodes > 1

    def runs(program: str) -> bool:
        return re.search(rf"(^|[;&|(\n])\s*(\w+=\S*\s+)*(exec\s+)?(\S*/)?{program}\s", command) is not None

    for name in re.findall(r"\$\{(\w+):\?", spec.wrap or ""):
        if not (name in {*spec.exports, *spec.env, *os.environ} or name in "".join(spec.setup)):
            yield f"`wrap` needs {name}, which is not set, so every job would fail. Set exports.{name}."
    if runs("srun") and spec.processes > 1:
        yield f"The command holds an srun, and is itself started {spec.processes} times. Leave the srun out."
    if spec.per_rank and spec.processes > spec.resources.nodes and _OWN_RANKS.search(command):
        yield "With `launch: rank` every rank runs the launcher, which starts ranks of its own. Use `launch: node`."
    by_task = any(re.match("--cpus-per-task|-c", option) for option in spec.resources.sbatch)
    if by_task and spec.per_rank and spec.processes > spec.resources.nodes:
        yield "--cpus-per-task counts for a whole node here, and its ranks share them. resources.cpus says the same."
    if _FIXED_PORT.search(command):
        yield "The command names a fixed port, so two arms cannot share a node. Write {{master_port}} in its place."
    for launcher, flag in _PORT_FLAGS.items():
        if runs(launcher) and not re.search(r"(master|process)[_-]port", command):
            yield f"{launcher} takes port 29500, so two arms cannot share a node. Add {flag} {{{{master_port}}}}."
    if several and "--standalone" in command:
        yield "With --standalone each node would train alone. Leave it out: torchrun finds the other nodes by itself."
    if several and runs("deepspeed") and "--no_ssh" not in command:
        yield "The deepspeed launcher is for one node here. On several, use torchrun or `launch: rank`."
    if several and runs("accelerate launch") and not re.search(r"machine[_-]rank", command):
        yield "On several nodes, accelerate needs --machine_rank {{node_rank}} --main_process_ip {{master_addr}}."
