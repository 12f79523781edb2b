"""What `submit` tells the user about each arm: what it gets, and which promises hold for it."""

import importlib.util
import os
from pathlib import Path

from orchestrator.job.chain import job_request
from orchestrator.rules.history import Site, State
from orchestrator.schedulers.choose import scheduler_for
from orchestrator.service.admission import Admission
from orchestrator.service.promises import promises_for
from orchestrator.service.views import ArmSummary, PlannedArm
from orchestrator.spec.models import ArmSpec, Resources
from orchestrator.spec.resuming import is_a_guess
from orchestrator.spec.science import named_paths
from orchestrator.spec.snapshot import CodeTree
from orchestrator.spec.units import format_duration, format_memory


def plan_arm(
    admission: Admission, code: CodeTree | None, site: Site, now: ArmSummary | None, dry_run: bool
) -> PlannedArm:
    spec, notes, script = admission.spec, list(admission.notes), None
    if admission.new:
        scheduler = scheduler_for(spec.scheduler, site)
        notes += [
            *scheduler.warnings(spec.resources),
            *_left_out(spec, code),
            *_resume_args(spec),
            *_epochs(spec),
            *_without_deepspeed(spec),
        ]
        script = scheduler.script(job_request(spec, site, 1, 1, "TOKEN", ())) if dry_run else None
    elif not os.path.isdir(spec.directory):
        notes.append(f"Its directory, {spec.directory}, is missing. To train it again, give it another name.")
    elif now and now.state in (State.HELD, State.CANCELLED, State.FAILED):
        notes.append(f"It is {now.state}, and was left so. Carry it on with `trainonce resume {spec.full_name}`.")
    return PlannedArm(
        campaign=spec.campaign,
        name=spec.name,
        new=admission.new,
        state=now.state if now else None,
        reason=now.reason if now else None,
        digest=spec.digest,
        directory=str(spec.directory),
        cluster=spec.cluster,
        resources=describe_resources(spec.resources),
        until=spec.target,
        notes=notes,
        promises=promises_for(spec, code),
        script=script,
    )


def describe_resources(resources: Resources) -> str:
    def count(number: int, thing: str) -> str:
        return f"{number} {thing}{'' if number == 1 else 's'}"

    each = [
        count(resources.gpus, f"{resources.gpu_type} GPU" if resources.gpu_type else "GPU") if resources.gpus else "",
        count(resources.cpus_per_node, "CPU"),
        format_memory(resources.memory) if resources.memory else "",
    ]
    parts = [
        f"{count(resources.nodes, 'node')} of {', '.join(filter(None, each))}",
        f"chunks of {format_duration(resources.time)}" if resources.time else "",
        f"partition {resources.partition}" if resources.partition else "",
    ]
    return "; ".join(filter(None, parts))


def _left_out(spec: ArmSpec, code: CodeTree | None) -> list[str]:
    if code is None:
        return []
    present = {*code.files, *code.symlinks, *code.inputs, *spec.links}
    return [
        f"The command names {name}, which is not in the code snapshot. If it is read, declare it under `inputs`."
        for name in sorted(named_paths(spec))
        if os.path.isfile(code.folder / name) and present.isdisjoint(map(str, (name, *Path(name).parents)))
    ]


def _resume_args(spec: ArmSpec) -> list[str]:
    if not (spec.command and spec.resume_args and is_a_guess(spec.command)):
        return []
    return ["resume_args go to the last part of the command. To put them elsewhere, write {{resume_args}} there."]


def _epochs(spec: ArmSpec) -> list[str]:
    if spec.trainer is None or spec.target is None:
        return []
    samples = (os.path.getsize(spec.trainer.data[0].path) - 1) // spec.trainer.model.gpt.context
    batch = spec.trainer.batch.micro * spec.trainer.batch.accumulation * spec.resources.world_size
    epochs = spec.target * batch / samples
    return (
        [f"{spec.target} updates of {batch} samples go through the {samples} samples {epochs:.2f} times."]
        if epochs > 1
        else []
    )


def _without_deepspeed(spec: ArmSpec) -> list[str]:
    if spec.trainer is None or spec.setup or importlib.util.find_spec("deepspeed"):
        return []
    return [
        "This installation has no DeepSpeed, so the trainer will fail unless the python3 on the PATH has it. "
        "Install the `train` extra, or activate an environment in `setup`."
    ]
