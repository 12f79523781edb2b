"""What `submit` tells the user about each arm: what it gets, and which promises hold for it."""

import importlib.util
import json
import os
import re
import shlex

from sqlalchemy import select

from orchestrator.armdir.runtime import installed_runtime
from orchestrator.armdir.spare_records import spare_named
from orchestrator.chain.advance import job_request
from orchestrator.errors import listed
from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import format_count, format_duration, format_memory
from orchestrator.model.placeholders import is_a_guess
from orchestrator.model.records import State
from orchestrator.model.resources import Resources
from orchestrator.model.secrets import mask_line
from orchestrator.schedulers.base import Scheduler
from orchestrator.schemas.views import LARGE_PLAN, ArmSummary, Expected, PlannedArm
from orchestrator.service.context import Context
from orchestrator.service.reconciler import read_code
from orchestrator.service.submit.admission import Admission
from orchestrator.service.submit.command import doubtful_factory, launch_pitfalls
from orchestrator.service.submit.outlay import arm_notes
from orchestrator.service.submit.promises import Outlook, sources_in
from orchestrator.spec.identity.science import named_paths
from orchestrator.spec.identity.snapshot import CodeTree
from orchestrator.spec.ranks import describe_ranks
from orchestrator.spec.trainer_section import describe_supply
from orchestrator.store.results import without_seed
from orchestrator.store.tables import ArmRow

_NAMED = 8


class Alike:
    """What the arms of one plan have in common, so that it is looked up once."""

    def __init__(self, context: Context, count: int) -> None:
        self.site = context.settings.site()
        self._scripts = 1 if count > LARGE_PLAN else count
        self._sources: dict[tuple[str, ...], str] = {}
        self._warnings: dict[tuple[str, str], list[str]] = {}

    def sources(self, spec: ArmSpec, code: CodeTree | None) -> str:
        named = (spec.code or "", *spec.science.get("files", {}))
        if code and named not in self._sources:
            self._sources[named] = sources_in(code.folder, named[1:], code.files)
        return self._sources[named] if code else ""

    def warnings(self, scheduler: Scheduler, spec: ArmSpec) -> list[str]:
        if (key := (spec.scheduler, spec.resources.model_dump_json())) not in self._warnings:
            notes = (note for shape in spec.resources.shapes for note in scheduler.warnings(shape))
            self._warnings[key] = list(dict.fromkeys(notes))
        return self._warnings[key]

    def wants_a_script(self) -> bool:
        self._scripts -= 1
        return self._scripts >= 0


def plan_arm(
    context: Context,
    admission: Admission,
    code: CodeTree | None,
    now: ArmSummary | None,
    shared: tuple[str, str] | None,
    dry_run: bool,
    alike: Alike,
) -> PlannedArm:
    """`shared` is a path that it writes to, and another arm that does too."""
    revision, notes, script = admission.revision, list(admission.notes), None
    spec = revision.arm.spec if revision else admission.spec
    outlook = Outlook(spec, alike.sources(spec, code))
    if admission.new or revision:
        site = alike.site
        scheduler = context.schedulers(spec.scheduler, site)
        notes += [
            *outlook.notes(),
            *_shapes(spec.resources, {} if dry_run else _dropped(context, admission)),
            *describe_ranks(spec),
            *alike.warnings(scheduler, spec),
            *arm_notes(spec, saves_on_request=outlook.saves_on_request),
            *launch_pitfalls(spec),
            *_shared(shared),
            *_linked(spec, code),
            *_left_out(spec, code),
            *_resume_args(spec),
            *describe_supply(spec),
            *doubtful_factory(spec),
            *_without_deepspeed(spec),
        ]
        if dry_run and alike.wants_a_script():
            spare = spare_named("ARM", spec, site)
            script = scheduler.script(job_request(spec, site, installed_runtime(), 1, 1, "TOKEN", spare=spare))
        notes += _on_each_node(spec) if dry_run else []
    stopped = now and now.state in (State.HELD, State.CANCELLED, State.FAILED)
    goes_on = dry_run and revision and (revision.resumes or revision.action == "restart")
    if not (admission.new or os.path.isdir(spec.directory)):
        notes.append(
            f"Its directory, {spec.directory}, is missing. "
            "Restore it from a backup, `trainonce restart` it from zero, or `trainonce delete` it."
        )
    elif now and stopped and not (admission.new or goes_on):
        resume = shlex.join(["trainonce", "resume", spec.full_name])
        notes.append(f"It is {now.state}, and was left so. Carry it on with `{resume}`.")
    return PlannedArm(
        campaign=spec.campaign,
        name=spec.name,
        new=admission.new,
        action=revision.action if revision else None,
        state=now.state if now else None,
        reason=now.reason if now else None,
        code=read_code(spec.directory, now.reason) if now and admission.new and now.state is not State.HELD else None,
        digest=spec.digest,
        directory=str(spec.directory),
        cluster=spec.cluster,
        resources=describe_resources(spec.resources),
        until=spec.target,
        notes=list(dict.fromkeys(notes)),
        promises=outlook.promises(shares_a_path=shared is not None),
        script=script,
        family=without_seed(spec.name) if spec.family is None else spec.family,
        **({name: getattr(now, name) for name in Expected.model_fields} if now else {}),
    )


def describe_resources(resources: Resources) -> str:
    each = [
        format_count(resources.gpus, f"{resources.gpu_type} GPU" if resources.gpu_type else "GPU")
        if resources.gpus
        else "",
        format_count(resources.cpus, "CPU") if resources.cpus else "",
        format_memory(resources.memory) if resources.memory else "",
    ]
    parts = [
        " of ".join(filter(None, (format_count(resources.nodes, "node"), ", ".join(filter(None, each))))),
        f"chunks of {format_duration(resources.time)}" if resources.time else "",
        f"partition {resources.partition}" if resources.partition else "",
    ]
    return "; ".join(filter(None, parts))


def _dropped(context: Context, admission: Admission) -> dict[str, str]:
    """Slurm may have refused a shape just now."""
    if not admission.spec.resources.alternatives:
        return {}
    with context.database.read() as session:
        return session.scalar(select(ArmRow.dropped_shapes).where(ArmRow.id == admission.arm_id)) or {}


def _shapes(resources: Resources, dropped: dict[str, str]) -> list[str]:
    own, *others = (shape.model_dump(mode="json") for shape in resources.shapes)
    differences = (
        ", ".join(f"{key}: {json.dumps(value)}".replace('"', "") for key, value in other.items() if value != own[key])
        for other in others
    )
    names = {str(number): f"{{{mask_line(each)}}}" for number, each in enumerate(differences, 1)}
    listing = " and ".join(name for number, name in names.items() if number not in dropped)
    out = [f"The shape {names.get(number, 'in `resources`')} is dropped. {why}" for number, why in dropped.items()]
    return [*[f"Each job is also queued with {listing}. The first to start trains."] * bool(listing), *out]


def _shared(shared: tuple[str, str] | None) -> list[str]:
    if shared is None:
        return []
    return [
        f"IT SHARES THE OUTPUT PATH {shared[0]} with {shared[1]}, so each may overwrite the other's files, or resume "
        "from them. Write {{output}} in its place."
    ]


def _linked(spec: ArmSpec, code: CodeTree | None) -> list[str]:
    names = [name for name in code.ignored if name not in spec.links] if code and spec.edition > 1 else []
    return [
        "What git ignores is linked into the working folder, or copied if it is small: "
        f"{listed(names, _NAMED)}. To have every job check that data is unchanged, declare it under `inputs`."
    ] * bool(names)


def _left_out(spec: ArmSpec, code: CodeTree | None) -> list[str]:
    if code is None:
        return []
    in_setup = {
        os.path.normpath(word) for word in re.split(r"""[\s=;|&<>()'"]+""", " ".join(spec.setup)) if word[:1] not in "/"
    }
    return [
        f"{'`setup`' if name in in_setup else 'The command'} names {name}, which is not in the working folder. "
        "If it is read, declare it under `inputs`."
        for name in sorted({*named_paths(spec, spec.spellings), *in_setup})
        if (name in code.left_out and os.path.isfile(code.folder / name))
        or (name.startswith("../") and os.path.exists(code.folder / name))
    ]


def _on_each_node(spec: ArmSpec) -> list[str]:
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in spec.exports.items())
    notes = [exports and f"Each node exports {exports}", spec.wrap and f"The command runs behind: {spec.wrap}"]
    return [mask_line(note) for note in notes if note]


def _resume_args(spec: ArmSpec) -> list[str]:
    if not (spec.command and spec.resume_args and is_a_guess(spec.command)):
        return []
    return ["resume_args go to the last part of the command. To put them elsewhere, write {{resume_args}} there."]


def _without_deepspeed(spec: ArmSpec) -> list[str]:
    if spec.trainer is None or spec.setup or importlib.util.find_spec("deepspeed"):
        return []
    return [
        "This installation has no DeepSpeed, so the trainer will fail unless the python3 on the PATH has it. "
        "Install the `train` extra, or activate an environment in `setup`."
    ]
