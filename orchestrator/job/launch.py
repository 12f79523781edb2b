"""The shell script that each node runs: set-up, gate, and the command once per node or per rank.

The script tells the node's agent what happens on descriptor 8, and waits for its word on descriptor 9.
"""

import importlib.util
import json
import random
import shlex
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.job import pythonpath
from orchestrator.job.workspace import Runtime, provide_runtime, provide_work_folder
from orchestrator.rules.history import History
from orchestrator.schedulers.base import exports
from orchestrator.spec.models import ArmSpec
from orchestrator.spec.placeholders import fill, fill_command, values_of
from orchestrator.spec.resuming import with_resume_args
from trainonce.channel import ADDRESS_VARIABLE
from trainonce.hf.inject import HOOK_VARIABLE
from trainonce.layout import AllocationPaths, ArmPaths


@dataclass(frozen=True)
class NodePlan:
    script: str
    script_path: str
    logs: list[str]  # one for each process; the first is for the set-up and the gate too
    processes: list[int]
    watch: list[str]  # patterns


@dataclass(frozen=True)
class Launch:
    nodes: list[NodePlan]
    stop_file: Path | None


@dataclass(frozen=True)
class _Ground:
    """What is ready before any script runs."""

    spec: ArmSpec
    paths: AllocationPaths
    runtime: Runtime
    work: Path
    run_id: str
    values: list[dict[str, Any]]  # of the placeholders, for each node


def plan_launch(history: History, number: int, checkpoint: Path | None, master_address: str) -> Launch:
    """Also makes the working folder and the rendered files."""
    # A job may have been queued with other resources than the arm has now.
    spec = history.spec.model_copy(update={"resources": history.allocations[number - 1].intent.resources})
    ground = _prepare(history, spec, number, checkpoint, master_address)
    if spec.trainer:
        settings = {**spec.trainer.model_dump(mode="json"), "seed": spec.seed}
        (ground.paths.folder / "trainer.json").write_text(json.dumps(settings, indent=1))
    way, _, file = spec.stop.by.partition(":")
    stop_file = ground.work / fill(file, ground.values[0]) if way == "file" else None
    return Launch([_plan_node(ground, values) for values in ground.values], stop_file)


def plan_after(history: History, number: int, checkpoint: Path | None, master_address: str) -> str:
    """Its placeholders describe the run that was trained, such as its world size."""
    assert history.spec.after is not None
    ground = _prepare(history, history.spec, number, checkpoint, master_address)
    command = fill_command(history.spec.after.command, ground.values[0])
    return "\n".join([*_prologue(ground, ground.values[0]), _subshell(command), ""])


def _prepare(history: History, spec: ArmSpec, number: int, checkpoint: Path | None, master_address: str) -> _Ground:
    attempt = ArmPaths(spec.directory).attempt(history.attempt)
    paths = attempt.allocation(number)
    values = {
        **values_of(spec, spec.name),
        "output": str(attempt.output),
        "checkpoint": str(checkpoint or ""),
        "master_addr": master_address,
        "master_port": free_port(),
    }
    runtime = provide_runtime(Path(spec.root))
    per_node = [_render(spec, paths, {**values, "node_rank": node}) for node in range(spec.resources.nodes)]
    work = provide_work_folder(spec, attempt, {name: fill(to, per_node[0]) for name, to in spec.links.items()})
    run_id = f"{history.arm.id.replace('-', '')[:12]}-{history.attempt}"
    return _Ground(spec, paths, runtime, work, run_id, per_node)


def free_port() -> int:
    """From below the range that the kernel hands out, where a port stays free until the ranks bind it."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        return port


def _render(spec: ArmSpec, paths: AllocationPaths, values: dict[str, Any]) -> dict[str, Any]:
    folder = paths.folder / "render" / f"node-{values['node_rank']}"
    targets = {name: folder / name / Path(source).name for name, source in spec.render.items()}
    values = {**values, **{f"render.{name}": str(target) for name, target in targets.items()}}
    for name, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(fill(spec.templates[name], values), encoding="utf-8")
    return values


def _prologue(ground: _Ground, values: dict[str, Any]) -> list[str]:
    spec, work = ground.spec, ground.work
    ours = {
        "TRAINONCE_RUN_ID": ground.run_id,
        "TRAINONCE_OUTPUT": values["output"],
        "TRAINONCE_NODE_RANK": values["node_rank"],
        "TRAINONCE_NODES": values["nodes"],
        pythonpath.SITE_VARIABLE: ground.runtime.site,
        "MASTER_ADDR": values["master_addr"],
        "MASTER_PORT": values["master_port"],
        "PYTHONUNBUFFERED": 1,
    }
    enter = f"cd {shlex.quote(str(work))} || exit"
    return [
        "#!/bin/bash",
        enter,
        *exports(ours),
        f'export PATH="$PATH":{shlex.quote(str(Path(sys.executable).parent))}',
        "trainonce_python_before=$(command -v python3)",
        *([f"eval {shlex.quote(chr(10).join(spec.setup))} 8>&- 9<&-"] if spec.setup else []),
        "set +eu -o pipefail",
        enter,
        *exports({name: fill(value, values) for name, value in spec.env.items()}),
        f'export PYTHONPATH={shlex.quote(str(ground.runtime.site))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
    ]


def _plan_node(ground: _Ground, values: dict[str, Any]) -> NodePlan:
    spec, paths, runtime = ground.spec, ground.paths, ground.runtime
    node, ranks = values["node_rank"], spec.resources.ranks_per_node
    lines = _prologue(ground, values)
    if spec.gate:  # it may run the training script, which must not take itself for the run
        gate = f"unset {ADDRESS_VARIABLE}; {fill_command(spec.gate, values)}"
        lines.append(f'{_subshell(gate)} || {{ echo "gate $?" >&8; exit; }}')
    lines += ["echo ready >&8", "read -r -u 9 || exit", *exports({HOOK_VARIABLE: 1} if spec.hook else {})]
    command = _command(spec, paths, runtime, values)
    processes = list(range(node * ranks, (node + 1) * ranks)) if spec.per_rank else [node]
    if spec.per_rank:
        shared = {"WORLD_SIZE": values["world_size"], "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": node}
        threads = max(1, spec.resources.cpus_per_node // ranks)
        lines += [*exports(shared), f"export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{threads}}}"]
    for process in processes:
        place = f"export RANK={process} LOCAL_RANK={process % ranks}; " if spec.per_rank else ""
        log = shlex.quote(str(paths.log(process)))
        lines.append(f'{{ {place}{_subshell(command)} >>{log} 2>&1; echo "exit {process} $?" >&8; }} &')
    script = "\n".join([*lines, "wait", ""])
    logs, watch = [str(paths.log(process)) for process in processes], [spec.watch.fail, spec.watch.update]
    return NodePlan(script, str(paths.folder / f"node-{node}.sh"), logs, processes, list(filter(None, watch)))


def _subshell(command: str) -> str:
    return f"( eval {shlex.quote(command)} ) 8>&- 9<&-"  # eval: a syntax error stays the command's own


def _command(spec: ArmSpec, paths: AllocationPaths, runtime: Runtime, values: dict[str, Any]) -> str:
    if spec.command is not None:
        command = with_resume_args(spec.command, spec.resume_args if values["checkpoint"] else None)
        return fill_command(pythonpath.keep_site(command, runtime.site), values)
    arguments = shlex.join([str(runtime.trainer), str(paths.folder / "trainer.json")])
    if importlib.util.find_spec("deepspeed") is None:
        return f"exec python3 {arguments}"
    # Ours can train, so use it, unless the set-up has activated another environment.
    unchanged = '[ "$(command -v python3)" = "$trainonce_python_before" ]'
    return f"{unchanged} && exec {shlex.quote(sys.executable)} {arguments}; exec python3 {arguments}"
