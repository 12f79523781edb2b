"""The steps of a submit: resolve the file, admit its arms, record them, and let the reconciler queue their jobs."""

import itertools
import os
from dataclasses import replace
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.exc import IntegrityError

from orchestrator.checkpoints.discovery import find_checkpoints
from orchestrator.checkpoints.origin import candidates, fingerprint
from orchestrator.checkpoints.shape import Shape, shape_of
from orchestrator.errors import BadInputError, ConflictError, UnavailableError, suggest
from orchestrator.model.arm import ArmSpec, CampaignFile
from orchestrator.model.placeholders import fill, names_in, values_of
from orchestrator.schemas.bodies import CampaignBody, SubmitBody
from orchestrator.schemas.views import Plan
from orchestrator.service.context import Context
from orchestrator.service.control import revise
from orchestrator.service.cron import OFFER, wants_a_tick
from orchestrator.service.environment import recorded_site
from orchestrator.service.reconciler import reconcile
from orchestrator.service.requests import check_reason
from orchestrator.service.submit import admission, elsewhere, outlay
from orchestrator.service.submit.admission import store_code
from orchestrator.service.submit.command import require_programs, shared_outputs
from orchestrator.service.submit.moved_arms import MovedArms
from orchestrator.service.submit.plan import Alike, plan_arm
from orchestrator.service.submit.starts import trial_starts
from orchestrator.spec.identity.science import beginning_at
from orchestrator.spec.parsing.documents import parse_document
from orchestrator.spec.parsing.nodes import Node, Origin
from orchestrator.spec.ranks import numbers_of_ranks
from orchestrator.spec.resolve import ResolvedArm, resolve
from orchestrator.store.forecasts import moment, note_scheduler_starts
from orchestrator.store.tables import ArmRow, CampaignRow
from trainonce.contract import WORLD_SIZE
from trainonce.hashing import hash_json
from trainonce.saving.pattern import Found
from trainonce.saving.seal import find_problems, read_seal, seal_path

_RACES = 5
_SIBLINGS = 200


def submit(context: Context, body: SubmitBody) -> Plan:
    check_reason("--duplicate", body.duplicate)
    check_reason("--accept", body.accept)
    if body.restart and body.accept is not None:
        raise BadInputError("--accept goes on from the checkpoint, and --restart begins from zero. Choose one.")
    arms = resolve_campaign(context, body)
    if body.start_from is not None:
        folder = Path(body.base_dir, body.set_dir or "")
        arms = [_starting_from(arm, body.start_from, folder, accepted=body.accept is not None) for arm in arms]
    return submit_resolved(context, arms, body)


def submit_resolved(context: Context, arms: list[ResolvedArm], body: SubmitBody) -> Plan:
    """Of `body`, only the options count."""
    with context.database.read() as session:
        admissions = admission.admit(session, arms, body)
    taken = [each.revision.arm if each.revision else arm for arm, each in zip(arms, admissions, strict=True)]
    to_run = [arm for arm, each in zip(taken, admissions, strict=True) if each.new or each.revision]
    require_programs(to_run)
    planned_as = hash_json([arm.spec.stored() for arm in to_run])
    if body.confirm not in (None, planned_as):
        raise ConflictError(
            "The campaign, its code or its inputs have changed since the plan was made. Look at the plan again."
        )
    previews = [_preview(context, each, body) for each in admissions]
    starts = trial_starts(context, [each.spec for each in admissions if each.new and not body.hold])
    aspiring = [
        each.revision.arm.spec if each.revision else each.spec
        for each in admissions
        if each.new or (each.revision and (each.revision.changes.science or each.revision.changes.code))
    ]
    with elsewhere.announced(context, aspiring, body.duplicate, dry_run=body.dry_run) as abroad:
        if not body.dry_run:
            admissions = _record(context, arms, admissions, body, abroad)
        else:
            admission.note_twins(admissions, abroad)
    site = context.settings.site()
    unchained = {name for name in {arm.spec.cluster for arm in arms} if wants_a_tick(context.settings.home, name, site)}
    for each, notes in zip(admissions, previews, strict=True):
        if each.revision and not body.dry_run:
            notes = [*notes, *revise(context, each.spec, each.revision, body)]
        each.notes += dict.fromkeys(notes)
        if each.new and each.spec.cluster in unchained:
            each.notes.append(f"On this cluster a job may not submit a job. {OFFER}")
    ids = [each.arm_id for each in admissions if each.arm_id]
    if not body.dry_run:
        tried = (each for each in admissions if each.new and each.spec.name in starts)
        reconcile(context, ids, ask=True)
        note_scheduler_starts(context.database, {each.arm_id or 0: starts[each.spec.name] for each in tried})
    current = context.summaries(ids)
    shared = shared_outputs([*arms, *_siblings(context, arms)] if to_run else [])
    alike = Alike(context, len(arms))
    planned = [
        plan_arm(context, each, arm.code, current.get(each.arm_id or 0), shared.get(arm.spec.name), body.dry_run, alike)
        for each, arm in zip(admissions, arms, strict=True)
    ]
    for arm in (arm for arm in planned if body.dry_run and arm.name in starts):
        arm.expected_start, arm.expected_by = moment(starts[arm.name]), "scheduler"
    campaign = arms[0].spec.campaign
    with context.database.read() as session:
        size = session.scalars(
            select(func.count(ArmRow.id)).join(CampaignRow).where(CampaignRow.name == campaign)
        ).one()
    specs = [each.revision.arm.spec if each.revision else each.spec for each in admissions]  # with their parents
    new = [each.spec for each in admissions if each.new]
    space, budgets = outlay.space_of(context, specs), [each.policy.max_gpu_hours or 0.0 for each in new]
    return Plan(
        campaign=campaign,
        campaign_size=size,
        dry_run=body.dry_run,
        fingerprint=planned_as,
        wants_a_tick=bool(unchained),
        arms=planned,
        varies=outlay.what_varies(specs),
        gpu_hours=outlay.gpu_hours_of_one_job_each(new),
        max_gpu_hours=sum(budgets) if budgets and all(budgets) else None,
        space=space,
        notes=outlay.notes_on(specs, space),
    )


def resolve_campaign(context: Context, body: CampaignBody) -> list[ResolvedArm]:
    """Their epochs and their data have yet to be counted."""
    if not (os.path.isabs(body.base_dir) and os.path.isdir(body.base_dir)):
        raise BadInputError(
            f"The campaign's folder (base_dir) must be a folder on this host, by its absolute path, "
            f"and {body.base_dir!r} is not."
        )
    folder = Path(body.base_dir)
    if isinstance(body.spec, str):
        document = parse_document(body.spec, Origin(body.file, 1, folder))
    else:
        document = Node.wrap(body.spec, Origin(body.file, None, folder))
    set_dir = folder / (body.set_dir or "")
    home, moved = context.settings.home, MovedArms(context)
    arms = resolve(document, home, body.set, body.arms, set_dir, counted=False, here=body.cluster, copies=moved.paths)
    arms = [*map(moved.follow, arms)]
    match body.spec:
        case {"include": [str(file)], **rest} if not rest:  # as the dashboard names a file
            path = folder / file
        case _:
            path = folder / body.file
    source = CampaignFile(file=str(path), set=body.set, set_dir=str(set_dir)) if os.path.isfile(path) else None
    return [replace(arm, spec=arm.spec.model_copy(update={"source": source})) for arm in arms]


def _record(
    context: Context,
    arms: list[ResolvedArm],
    admissions: list[admission.Admission],
    body: SubmitBody,
    abroad: dict[str, str],
) -> list[admission.Admission]:
    """Snapshots and the environment first: once an arm is in the database, anyone may queue it."""
    stored = set[tuple[str, str, int]]()
    for arm, each in zip(arms, admissions, strict=True):
        if (what := (arm.spec.root, arm.spec.campaign, id(arm.code))) in stored:
            continue
        # Storing it again mends it after a purge, which leaves the folders. A missing mount does not.
        again = arm.code and arm.spec.code_folder == each.spec.code_folder and each.spec.directory.is_dir()
        if each.new or again:
            store_code(arm, context.settings.make_home())
            stored.add(what)
    roots = {each.spec.root for each in admissions if each.new}
    site = recorded_site(context, roots) if roots else context.settings.site()
    for _ in range(_RACES):
        try:
            with context.database.write() as session:
                admissions = admission.admit(session, arms, body, admissions)
                admission.note_twins(admissions, abroad)
                now = context.clock.now()
                admission.record(
                    session, admissions, site, context.actor, now, hold=body.hold, duplicate=body.duplicate
                )
        except IntegrityError:
            continue  # someone else recorded one of them just now
        return admissions
    raise UnavailableError("Others kept submitting the same arms at the same moment. Submit again.")


def _preview(context: Context, admitted: admission.Admission, body: SubmitBody) -> list[str]:
    """Raises for what could not be done, while nothing has been done yet."""
    revision = admitted.revision
    if revision is None:
        return _preview_origin(admitted.spec) if admitted.new else []
    notes = revise(context, admitted.spec, revision, body.model_copy(update={"dry_run": True}))
    return [*notes, *(_preview_origin(revision.arm.spec) if revision.action == "restart" else ())]


def _siblings(context: Context, arms: list[ResolvedArm]) -> list[ResolvedArm]:
    """The campaign's latest arms that this submit does not name."""
    names = {arm.spec.name for arm in arms}
    recorded = (
        select(ArmRow).join(CampaignRow).where(CampaignRow.name == arms[0].spec.campaign).order_by(ArmRow.id.desc())
    )
    with context.database.read() as session:
        others = itertools.islice((arm for arm in session.scalars(recorded) if arm.name not in names), _SIBLINGS)
        return [ResolvedArm(ArmSpec.model_validate(arm.spec), None) for arm in others]


def _starting_from(arm: ResolvedArm, source: str, folder: Path, *, accepted: bool) -> ResolvedArm:
    if not source.strip():
        raise BadInputError("--from needs a folder. Is a variable not set?")
    if arm.spec.branch:
        return arm
    values = values_of(arm.spec)
    for name in names_in(source):
        if name not in values:
            raise BadInputError(f"--from: {{{{{name}}}}} has no value here. {suggest(name, values, 'placeholders')}")
    path = os.path.abspath(folder / os.path.expanduser(fill(source, values)))
    shape = shape_of(arm.spec)
    newest = next((each for each in candidates(Path(path), shape) if not _judge(each, shape)[0]), None)
    spec = beginning_at(arm.spec, start_from=path, start_digest=newest and fingerprint(newest.path))
    if accepted and newest and _has_other_ranks(spec, ranks := _judge(newest, shape)[1]):
        spec = spec.model_copy(update={"batch_ranks": ranks})
    return replace(arm, spec=spec)


def _preview_origin(spec: ArmSpec) -> list[str]:
    """`--from`: notes for the plan, from a first look. Raises if there is nothing that this arm could continue.

    Its first job reads every byte.
    """
    if spec.start_from is None:
        return []
    source, shape, passed_over = Path(spec.start_from), shape_of(spec), []
    if not source.exists():
        raise BadInputError(
            f"--from: {source} does not exist. Nothing was recorded or queued. Name a folder of checkpoints."
        )
    for found in candidates(source, shape):
        problems, ranks = _judge(found, shape)
        if problems:
            passed_over.append(f"{found.name}: {', '.join(problems)}")
            continue
        _check_world_size(spec, found, ranks)
        fallback = [f"It falls back past {'; '.join(passed_over)}."] if passed_over else []
        return [f"It continues from update {found.update}, with a copy of {found.path}.", *fallback]
    if not passed_over and (unnumbered := find_checkpoints(source)):
        raise BadInputError(
            f"--from: neither the name nor the contents of {unnumbered[-1]} say which update it is of. Copy it to a "
            f"name that does, such as step_1200{''.join(unnumbered[-1].suffixes[-2:])}, and name that. "
            "Nothing was recorded or queued."
        )
    why = "; ".join(passed_over) or f"nothing there is named like {shape.pattern.text}"
    raise BadInputError(
        f"--from: {source} has no valid checkpoint ({why}). Nothing was recorded or queued. "
        "See `trainonce verify`, or set checkpoints.path."
    )


def _judge(found: Found, shape: Shape) -> tuple[list[str], int | None]:
    if not seal_path(found.path).exists():
        report = shape.examine(found, quick=True)
        return [] if report.status == "valid" else report.problems, report.world_size
    problems = find_problems(found.path, found.update, quick=True)
    return problems, None if problems else read_seal(found.path).contract.get(WORLD_SIZE)


def _has_other_ranks(spec: ArmSpec, ranks: int | None) -> bool:
    resources = spec.resources
    known = spec.per_rank or resources.ranks or resources.gpus  # otherwise the command's own launcher decides
    return bool(known and ranks and ranks not in (spec.written_for, *numbers_of_ranks(spec)))


def _check_world_size(spec: ArmSpec, found: Found, ranks: int | None) -> None:
    if _has_other_ranks(spec, ranks):
        own = spec.resources.world_size
        raise ConflictError(
            f"{found.path} was saved with a world size of {ranks}, and {spec.full_name} has {own}. "
            f"Make nodes times ranks {ranks}. Or add `--accept REASON`, to go on at the global batch that its settings "
            f"give on {ranks}. Nothing was recorded or queued."
        )
