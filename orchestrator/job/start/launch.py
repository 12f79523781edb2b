"""The shell script that each node runs, and the working folder and rendered files that it finds.

The script tells the node's agent what happens on descriptor 8, and waits for its word on descriptor 9.
"""

import importlib.util
import json
import os
import random
import re
import shlex
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.armdir import pythonpath
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.runtime import ScriptRuntime, provide_script_runtime
from orchestrator.armdir.workspace import plain_path, provide_work_folder
from orchestrator.checkpoints.originals import resume_path
from orchestrator.checkpoints.shape import shape_of
from orchestrator.model.arm import ArmSpec, Errand
from orchestrator.model.evaluation import Evaluation
from orchestrator.model.history import History
from orchestrator.model.past_shapes import shape_that_saved
from orchestrator.model.paths import AllocationPaths, ArmPaths, rest_of
from orchestrator.model.placeholders import fill, fill_command, is_told_to_resume, names_in, values_of, with_resume_args
from orchestrator.model.records import spec_in
from orchestrator.model.rendering import render
from orchestrator.model.secrets import strings_in
from orchestrator.schedulers.base import exports
from trainonce.channel import ADDRESS_VARIABLE
from trainonce.hooks import BRIEFING_VARIABLE, HOOK_VARIABLE
from trainonce.hooks.briefing import Briefing
from trainonce.link import REHEARSAL_VARIABLE
from trainonce.saving.kept import Places, scripts_part
from trainonce.storage import write_private


@dataclass(frozen=True)
class Ground:
    spec: ArmSpec
    paths: AllocationPaths
    runtime: ScriptRuntime
    work: Path
    run_id: str
    values: list[dict[str, Any]]  # of the placeholders, for each node
    briefing: Briefing


def prepare(
    history: History,
    spec: ArmSpec,
    paths: AllocationPaths,
    checkpoint: Path | None,
    master_address: str,
    *,
    port: int | None = None,
    early: bool = False,
) -> Ground:
    """The working folder is in use while a job trains, so an evaluation has its own. An `early` job leaves it be."""
    attempt = ArmPaths(spec.directory).attempt(history.attempt)
    places = Places(attempt.output, attempt.work(spec.code_digest))
    spell = partial(_spelled, spec.directory, plain_path(history))
    values = {
        **values_of(spec),
        "output": spell(attempt.output),
        "checkpoint": spell(resume_path(checkpoint, places)) if checkpoint else "",
        "master_addr": master_address,
        "master_port": port or free_port(),
    }
    runtime = provide_script_runtime(Path(spec.root))
    per_node = [_render(spec, paths, {**values, "node_rank": node}, spell) for node in range(spec.resources.nodes)]
    links = {name: fill(to, per_node[0]) for name, to in spec.links.items()}
    own = paths.work if isinstance(history, Evaluation) else None
    work = places.work if early else provide_work_folder(history, links, own)
    run_id = f"{history.arm.id.replace('-', '')[:12]}-{history.attempt}"
    briefing = Briefing(
        output=str(attempt.output),
        work=str(work),
        follows=not spec.is_described,
        checkpoint=str(checkpoint) if checkpoint else None,
        start=values["checkpoint"] or None,
        told=is_told_to_resume(spec),
        names=shape_of(spec).pattern.text,
        only_those=spec.checkpoints.path is not None,
        hooked=False,
    )
    return Ground(spec, paths, runtime, work, run_id, per_node, briefing)


def _spelled(folder: Path, plain: Path, path: Path) -> str:
    return str(plain / path.relative_to(folder) if path.is_relative_to(folder) else path)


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


def _render(
    spec: ArmSpec, paths: AllocationPaths, values: dict[str, Any], spell: Callable[[Path], str]
) -> dict[str, Any]:
    folder = paths.folder / "render" / f"node-{values['node_rank']}"
    targets = {name: folder / name / Path(source).name for name, source in spec.render.items()}
    values = {**values, **{f"render.{name}": spell(target) for name, target in targets.items()}}
    for name, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        template = spec.templates[name]
        write_private(target, render(template, target.name, values) if spec.edition > 1 else fill(template, values))
    return values


_SITE_FIRST = f'export PYTHONPATH="${pythonpath.SITE_VARIABLE}${{PYTHONPATH:+:$PYTHONPATH}}"'
_SHIELD = (  # `env --block-signal` is missing from older images
    "import os, signal as s, sys; s.pthread_sigmask(s.SIG_BLOCK, [s.SIGTERM]); "
    "s.signal(s.SIGPIPE, s.SIG_DFL); os.execvp(sys.argv[1], sys.argv[1:])"
)
# The command's exit ends all else on the node, so a quick one gives the probe of the versions up to 5 s more.
_AWAIT_PROBE = "for _ in {1..50}; do kill -0 $trainonce_probe 2>/dev/null || break; sleep 0.1; done; "
_ONCE = """trainonce_once() {
    local folder=FOLDER mark=.once-$((++trainonce_steps)) status=0
    if [ "$TRAINONCE_NODE_RANK" = 0 ]; then
        eval "$*" || status=$?
        echo $status >"$folder/$mark.new" && mv "$folder/$mark.new" "$folder/$mark"
    fi
    until [ -e "$folder/$mark" ]; do sleep 0.2; done
    return "$(<"$folder/$mark")"
}
trainonce_steps=0"""
_GO = "echo ready >&8\nread -r -u 9 _ || exit\n"
_COUNTS_OF_TASKS = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
_IN_QUOTES = re.compile(r'(\$\(.*\)|\$\{.*\})|["\\`]')  # what is expanded keeps its own quotes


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
    port: int

    def after(self, early: "Launch") -> list[str] | None:
        """What is left of each node's script once those of an early launch have run. None if they begin otherwise."""
        heads = [each.script.rpartition(_GO)[0] + _GO for each in early.nodes]
        same = [replace(each, script="") for each in self.nodes] == [replace(each, script="") for each in early.nodes]
        pairs = [(each.script, head) for each, head in zip(self.nodes, heads, strict=False)]
        if not (same and all(script.startswith(head) for script, head in pairs)):
            return None
        return [script.removeprefix(head) for script, head in pairs]


def can_set_up_early(history: History, number: int) -> bool:
    """Whether the set-up and the gate need no checkpoint, and find the working folder of the job that trains."""
    spec, others = history.spec, (each for each in history.allocations if each.running and each.number != number)
    names = {name for text in strings_in([spec.gate, spec.env, spec.links]) for name in names_in(text)}
    amended = any(spec_in(request) for each in others for request in history.requests[each.intent.requests :])
    return not (amended or any(name == "checkpoint" or name.startswith("render.") for name in names))


def plan_launch(
    history: History,
    number: int,
    checkpoint: Path | None,
    master_address: str,
    *,
    hooked: bool = False,
    turns: bool = False,
    unverified: bool = False,
    port: int | None = None,
    early: bool = False,
) -> Launch:
    """Also makes the working folder and the rendered files. `hooked` says that the ranks attached the last time.

    An `early` launch ends after the set-up and the gate, and then takes the rest from another's scripts.
    """
    # A job may have been queued with other resources than the arm has now.
    spec = history.spec.model_copy(update={"resources": history.allocations[number - 1].intent.resources})
    ground = prepare(history, spec, _paths(history, number), checkpoint, master_address, port=port, early=early)
    ground = replace(ground, briefing=replace(ground.briefing, hooked=hooked, turns=turns, unverified=unverified))
    if spec.trainer:
        write_private(ground.paths.folder / "trainer.json", json.dumps(trainer_settings(spec), indent=1))
    stop_file = ground.work / fill(spec.stop.file, ground.values[0]) if spec.stop.file else None
    nodes = [_plan_node(ground, values) for values in ground.values]
    return Launch([*map(_up_to_the_go, nodes)] if early else nodes, stop_file, ground.values[0]["master_port"])


def _up_to_the_go(plan: NodePlan) -> NodePlan:
    rest = shlex.quote(str(rest_of(Path(plan.script_path))))
    return replace(plan, script=f"{plan.script.partition(_GO)[0]}{_GO}source {rest}\n")


def forget_set_up(paths: AllocationPaths) -> None:
    """What `trainonce_once` has noted, in a launch that was given up."""
    for mark in paths.folder.glob(".once-*"):
        mark.unlink()


def trainer_settings(spec: ArmSpec) -> dict[str, Any]:
    assert spec.trainer is not None
    return {**spec.trainer.plain(), "seed": spec.seed, "until": spec.target, "tuned": spec.edition > 3}


def plan_after(history: History, number: int, checkpoint: Path | None, master_address: str) -> str:
    """Its placeholders describe the run that was trained, such as its world size."""
    paths, checkpoint = _paths(history, number), checkpoint and scripts_part(checkpoint)
    spec = history.spec.in_shape(shape_that_saved(history, history.last_sealed))
    return _errand(prepare(history, spec, paths, checkpoint, master_address), spec.after, {})


def plan_evaluation(evaluation: Evaluation, paths: AllocationPaths, checkpoint: Path, master_address: str) -> str:
    trained = ArmDirectory(evaluation.spec.directory, attempt=evaluation.attempt).history()
    spec = evaluation.spec.in_shape(shape_that_saved(trained, evaluation.update))
    ground = prepare(evaluation, spec, paths, scripts_part(checkpoint), master_address)
    result = _spelled(evaluation.spec.directory, plain_path(evaluation), paths.metrics)
    return _errand(ground, evaluation.spec.evaluate, {"result": result, "update": evaluation.update})


def _errand(ground: Ground, errand: Errand | None, more: dict[str, Any]) -> str:
    assert errand is not None
    spec, values = ground.spec, {**ground.values[0], **more}
    alone = exports(dict.fromkeys(_COUNTS_OF_TASKS, 1)) if spec.scheduler == "slurm" else []
    command = _subshell(_wrapped(spec, fill_command(errand.command, values)))
    return "\n".join([*_prologue(ground, values), *alone, command, ""])


def _paths(history: History, number: int) -> AllocationPaths:
    return ArmPaths(history.spec.directory).attempt(history.attempt).allocation(number)


def _prologue(ground: Ground, values: dict[str, Any]) -> list[str]:
    spec, work = ground.spec, ground.work
    linked = [path for path in spec.links.values() if "{{" not in path and os.path.exists(path)]
    if spec.code and spec.snapshot and spec.snapshot.ignored and os.path.exists(spec.code):
        linked.append(spec.code)  # the working folder has links into it
    ours = {
        "TRAINONCE_RUN_ID": ground.run_id,
        "TRAINONCE_ROOT": spec.root,
        "TRAINONCE_PATHS": ",".join(
            dict.fromkeys([spec.root, *(each.path for each in spec.all_inputs().values()), *linked])
        ),
        "TRAINONCE_OUTPUT": values["output"],
        "TRAINONCE_NODE_RANK": values["node_rank"],
        "TRAINONCE_NODES": values["nodes"],
        pythonpath.SITE_VARIABLE: ground.runtime.site,
        "MASTER_ADDR": values["master_addr"],
        "MASTER_PORT": values["master_port"],
        "PYTHONUNBUFFERED": 1,
        # torchrun's defaults
        "PET_MASTER_PORT": values["master_port"],
        **(
            {f"PET_{name.upper()}": values[name] for name in ("master_addr", "node_rank")}
            if values["nodes"] > 1
            else {}
        ),
        **({"PET_NNODES": values["nodes"]} if values["nodes"] > 1 else {}),
        **({REHEARSAL_VARIABLE: 1} if spec.rehearse_until else {}),
    }
    enter = f"cd {shlex.quote(str(work))} || exit"
    return [
        "#!/bin/bash",
        enter,
        *exports(ours),
        f'export PATH="$PATH":{shlex.quote(str(Path(sys.executable).parent))}',
        "trainonce_python_before=$(command -v python3)",
        _ONCE.replace("FOLDER", shlex.quote(str(ground.paths.folder))),
        *(_export_expanded(name, value) for name, value in spec.exports.items()),
        *([f"eval {shlex.quote(chr(10).join(spec.setup))} 8>&- 9<&-"] if spec.setup else []),
        "set +eu -o pipefail",
        enter,
        *exports({name: fill(value, values) for name, value in spec.env.items()}),
        _SITE_FIRST,
    ]


def _plan_node(ground: Ground, values: dict[str, Any]) -> NodePlan:
    spec, paths, runtime = ground.spec, ground.paths, ground.runtime
    node, ranks = values["node_rank"], spec.resources.ranks_per_node
    lines = _prologue(ground, values)
    lines.insert(1, 'trainonce_logs=("$@"); set --')  # a descriptor for each process
    if spec.gate:  # it may run the training script, which must not take itself for the run
        gate = f"unset {ADDRESS_VARIABLE}; {_wrapped(spec, fill_command(spec.gate, values))}"
        report = shlex.quote(str(paths.gate_report(node)))
        lines += [
            f"{_subshell(gate)} >{report} 2>&1; trainonce_gate=$?; cat {report}",
            'echo "gate $trainonce_gate" >&8; [ $trainonce_gate = 0 ] || exit',
        ]
    linger = ""
    if node == 0 and spec.command:  # a script with no hook does not tell
        probe = _subshell(_wrapped(spec, "python3 -m trainonce.versions"))
        lines.append(
            f"{probe} >{shlex.quote(str(paths.versions))} 2>/dev/null & trainonce_probe=$!; export -n trainonce_probe"
        )
        linger = _AWAIT_PROBE
    lines += [_GO.rstrip(), *exports({HOOK_VARIABLE: 1} if spec.hook else {})]
    if spec.is_briefed:
        lines += exports({BRIEFING_VARIABLE: ground.briefing.as_text()})
    command = _wrapped(spec, _command(spec, paths, runtime, values))
    processes = list(range(node * ranks, (node + 1) * ranks)) if spec.per_rank else [node]
    if spec.per_rank:
        shared = {"WORLD_SIZE": values["world_size"], "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": node}
        lines += [*exports(shared), *_cpus_of_a_rank(spec), *(_as_tasks(spec) if spec.scheduler == "slurm" else ())]
    for index, process in enumerate(processes):
        place = f"export RANK={process} LOCAL_RANK={process % ranks}; " if spec.per_rank else ""
        if spec.per_rank and spec.scheduler == "slurm":
            place += "export SLURM_PROCID=$RANK SLURM_LOCALID=$LOCAL_RANK; "
        log = f"${{trainonce_logs[{index}]}}"
        report = f'trainonce_status=$?; {linger}echo "exit {process} $trainonce_status" >&8'
        lines.append(f"{{ {place}{_subshell(command)} >&{log} 2>&1; {report}; }} &")
    script = "\n".join([*lines, "wait", ""])
    logs, watch = [str(paths.log(process)) for process in processes], [spec.watch.fail, spec.watch.update]
    return NodePlan(script, str(paths.folder / f"node-{node}.sh"), logs, processes, list(filter(None, watch)))


def _export_expanded(name: str, value: str) -> str:
    quoted = _IN_QUOTES.sub(lambda match: match[1] or f"\\{match[0]}", re.sub("^~(?=/|$)", "$HOME", value))
    return "eval " + shlex.quote(f'export {name}="{quoted}"')


def _cpus_of_a_rank(spec: ArmSpec) -> list[str]:
    resources = spec.resources
    cpus = "${SLURM_CPUS_ON_NODE:-1}" if spec.scheduler == "slurm" and not resources.cpus else resources.cpus_per_node
    return [
        f"trainonce_cpus=$(({cpus} / {resources.ranks_per_node})); ((trainonce_cpus)) || trainonce_cpus=1",
        "export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$trainonce_cpus}",
    ]


def _as_tasks(spec: ArmSpec) -> list[str]:
    """A script that was written for one task per GPU reads its place from Slurm's variables."""
    resources = spec.resources
    ranks, per_node = resources.ranks_per_node, f"{resources.ranks_per_node}(x{resources.nodes})"
    variables = {
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), resources.world_size),
        **dict.fromkeys(
            ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), per_node if resources.nodes > 1 else ranks
        ),
        "SLURM_NTASKS_PER_NODE": ranks,
    }
    # From 23.11 on, an srun in the command dies if the two differ.
    return [*exports(variables), "export SLURM_CPUS_PER_TASK=$trainonce_cpus", "unset SLURM_TRES_PER_TASK"]


def _wrapped(spec: ArmSpec, command: str) -> str:
    """An image may set a PYTHONPATH of its own, and Apptainer lifts the shield."""
    shield = ["python3", "-ISc", _SHIELD] if spec.scheduler == "slurm" else []
    inside = shlex.join([*shield, "bash", "-o", "pipefail", "-c", f"{_SITE_FIRST}; {command}"])
    return f"{spec.wrap} {inside}" if spec.wrap else command


def _subshell(command: str) -> str:
    return f"( eval {shlex.quote(command)} ) 8>&- 9<&-"  # eval: a syntax error stays the command's own


def _command(spec: ArmSpec, paths: AllocationPaths, runtime: ScriptRuntime, values: dict[str, Any]) -> str:
    if spec.command is not None:
        command = with_resume_args(spec.command, spec.resume_args if values["checkpoint"] else None)
        return fill_command(pythonpath.keep_site(command, runtime.site), values)
    arguments = shlex.join([str(runtime.trainer), str(paths.folder / "trainer.json")])
    if spec.wrap or importlib.util.find_spec("deepspeed") is None:
        return f"exec python3 {arguments}"
    # Ours can train, so use it, unless the set-up has activated another environment.
    unchanged = '[ "$(command -v python3)" = "$trainonce_python_before" ]'
    return f"{unchanged} && exec {shlex.quote(sys.executable)} {arguments}; exec python3 {arguments}"
