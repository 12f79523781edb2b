"""The use cases that tidy up: labels and the archive, rename, delete, and finding and freeing space."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import select

from orchestrator.armdir import spare_records, usage, workspace
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluations_of
from orchestrator.chain import pruning
from orchestrator.chain.pinning import pin_and_request
from orchestrator.errors import BadInputError, ConflictError, listed
from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import MAX_TAGS, Note, Tag, check_name, format_size
from orchestrator.model.history import History
from orchestrator.model.labels import labels_of
from orchestrator.model.paths import ArmPaths, trash_of
from orchestrator.model.records import AmendRequest, HandoffRequest, Labels, RenameRequest, Request
from orchestrator.rules.evaluations import is_unsettled
from orchestrator.schemas.bodies import CleanBody, DeleteBody, LabelBody, RenameBody
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.views import Change, Deleted, Freed, Usage
from orchestrator.service import requests
from orchestrator.service.context import Context
from orchestrator.service.control import add_request
from orchestrator.service.reconciler import GoneError, find_ids, open_arm, reconcile
from orchestrator.service.relatives import Readers, branches_of, id_at, tell_parent
from orchestrator.service.reports.arms import describe_change
from orchestrator.service.submit.admission import claim_identity
from orchestrator.spec.relocation import with_paths
from orchestrator.store.index import wake
from orchestrator.store.removal import remove_arm
from orchestrator.store.tables import ArmRow, CampaignRow, EventRow, IdentityRow
from trainonce.saving.checkpoints import Checkpoints

_EVERY = Selection(archived=True)


def label(context: Context, campaign: str, arm: str, body: LabelBody) -> Change:
    """It changes nothing for the arm's jobs, so one that is queued keeps its place."""
    try:
        add, remove = (TypeAdapter(tuple[Tag, ...]).validate_python(each) for each in (body.add, body.remove))
        note = TypeAdapter(Note | None).validate_python(body.note)
    except ValidationError as error:
        raise BadInputError(f"{str(error.errors()[0]['ctx']['error']).capitalize()}.") from None

    def decide(history: History) -> Request | None:
        now, by = labels_of(history), context.actor
        labels = Labels(
            add=tuple(dict.fromkeys(tag for tag in add if tag not in now.tags)),
            remove=tuple(tag for tag in now.tags if tag in remove),
            note=None if note == (now.note or "") else note,
            archived=None if body.archived == now.archived else body.archived,
        )
        if len(now.tags) + len(labels.add) > MAX_TAGS:
            raise BadInputError(f"An arm may have {MAX_TAGS} tags. Remove some of those of {history.spec.full_name}.")
        if labels.archived and (history.goes_on or _has_a_job(directory)):
            raise ConflictError(
                f"{history.spec.full_name} has not ended. Cancel it, and archive it once it has stopped."
            )
        said = [
            *([f"Tagged {', '.join(labels.add)} by {by}."] if labels.add else []),
            *([f"Untagged {', '.join(labels.remove)} by {by}."] if labels.remove else []),
            *([f"Its note was {'set' if note else 'removed'} by {by}."] if labels.note is not None else []),
            *(
                [f"{'Archived' if labels.archived else 'Taken out of the archive'} by {by}."]
                * (labels.archived is not None)
            ),
        ]
        return AmendRequest(time=context.clock.now(), by=by, reason=" ".join(said), labels=labels) if said else None

    arm_id = context.arm_id(campaign, arm)
    reconcile(context, [arm_id], ask=body.archived is True)
    try:
        directory = open_arm(context, arm_id)
    except GoneError as error:
        raise ConflictError(f"{error} To be rid of the arm, delete it.") from None
    if directory.attempts()[-1].history(allocations=False).handed_off:
        return _label_here_alone(context, arm_id, directory, decide)
    request = directory.request(decide)
    wake(context.database, arm_id)
    reconcile(context, [arm_id])
    return describe_change(context, arm_id, directory, request)


def _label_here_alone(
    context: Context, arm_id: int, directory: ArmDirectory, decide: Callable[[History], Request | None]
) -> Change:
    """The history of an arm that has left must still fit the one that comes back, so only the database is told."""
    history = directory.attempts()[-1].history()
    with context.database.write() as session:
        row = session.get_one(ArmRow, arm_id)
        was = Labels(add=tuple(row.tags), note=row.note or "", archived=row.archived)
        dropped = Labels(remove=tuple(labels_of(history).tags))
        history = history.with_requests(
            *(AmendRequest(time=0, by="", reason="", labels=each) for each in (dropped, was))
        )
        if request := decide(history):
            labels = labels_of(history.with_requests(request))
            row.tags, row.note, row.archived = labels.tags, labels.note, labels.archived
            session.add(EventRow(arm_id=arm_id, time=request.time, kind="label", message=request.reason, by=request.by))
    return describe_change(context, arm_id, directory, request)


def rename(context: Context, campaign: str, arm: str, body: RenameBody) -> Change:
    """Once the request is on record, whoever opens the arm next finishes the move."""
    try:
        name = check_name(body.name.removeprefix(f"{campaign}/"))
    except (ValueError, UnicodeEncodeError) as error:
        raise BadInputError(f"That cannot be the new name: {error}.") from None
    arm_id = context.arm_id(campaign, arm)
    reconcile(context, [arm_id], ask=True)
    directory, request = open_arm(context, arm_id).attempts()[-1], None
    history = directory.history()
    if name != history.spec.name:
        _require_renamable(context, directory, history, name)
        waited = _stop_waiting(context, directory)

        def put_on_record(_: Checkpoints) -> None:
            nonlocal request
            decide = partial(_rename_request, context, directory, name)
            request = pin_and_request(directory, context.scheduler_of(history), context.clock, decide)

        if not pruning.under_the_lease(directory, context.scheduler_of(history), context.clock, put_on_record):
            raise _is_busy(history)
        wake(context.database, arm_id)
        directory = open_arm(context, arm_id).attempts()[-1]
        _forget_spares([history])
        if waited:
            directory.request(lambda now: requests.resume(now, context.actor, context.clock.now()))
    reconcile(context, [arm_id, *_relink(context, directory.history())], ask=True)
    change = describe_change(context, arm_id, directory, request)
    change.notes += ["Give it that name in its campaign file too, or the next submit takes it for a twin."] * bool(
        request
    )
    return change


def _require_renamable(context: Context, directory: ArmDirectory, history: History, name: str) -> None:
    spec = history.spec
    requests.require_ours(history)
    requests.require_its_user(history)
    if _has_a_job(directory):
        raise _is_busy(history)
    with context.database.read() as session:
        same = select(ArmRow.id).join(CampaignRow).where(CampaignRow.name == spec.campaign, ArmRow.name == name)
        if session.scalar(same) or os.path.lexists(spec.directory.with_name(name)):
            raise ConflictError(f"{spec.campaign}/{name} exists already. Choose another name, or delete that arm.")
    if "\\" in name:
        raise BadInputError("Slurm cannot log below a name with a backslash. Choose another.")
    queued = [each.spec.full_name for _, each in branches_of(history) if each.needs_its_parent and each.open_numbers]
    if readers := [*Readers(context).of(spec.directory), *queued]:
        raise ConflictError(f"{listed(readers)} has yet to read from {spec.directory}. Rename it once that has ended.")


def _rename_request(context: Context, directory: ArmDirectory, name: str, history: History) -> Request:
    if history.goes_on or _has_a_job(directory):
        raise _is_busy(history)
    old = history.spec
    here, there = f"{old.directory}/", f"{old.directory.with_name(name)}/"
    stored = with_paths(old.stored(), lambda text: text.replace(here, there))  # an adoption puts its code in there
    spec = ArmSpec.model_validate({**stored, "name": name, "first_name": old.first_name or old.name})
    reason = f"Renamed from {old.name} to {name} by {context.actor}."
    return RenameRequest(time=context.clock.now(), by=context.actor, reason=reason, was=old.name, spec=spec)


def _relink(context: Context, history: History) -> list[int]:
    """Tell its parent and its branches where it is. Return the ids of those branches."""
    spec, ids = history.spec, []
    if spec.branch and (parent := _parent_of(history)):
        tell_parent(context, parent, history)

    def decide(branch: History) -> Request | None:
        link = branch.spec.branch
        if link is None or link.directory == str(spec.directory) or branch.handed_off:
            return None
        stored = with_paths(branch.spec.stored(), lambda text: text.replace(f"{link.directory}/", f"{spec.directory}/"))
        moved = link.model_copy(update={"parent": spec.full_name, "directory": str(spec.directory)})
        reason, now = f"Its parent is now called {spec.full_name}.", context.clock.now()
        return AmendRequest(
            time=now, by=context.actor, reason=reason, spec=ArmSpec.model_validate({**stored, "branch": moved})
        )

    for directory, _ in branches_of(history):
        if directory.request(decide) and (arm_id := id_at(context, str(directory.paths.folder))):
            wake(context.database, arm_id)
            ids.append(arm_id)
    return ids


def delete(context: Context, body: DeleteBody) -> list[Deleted]:
    """All is checked before anything is removed. The database is last, so that running it again finishes the work."""
    ids = list(find_ids(context, body.names, _EVERY))
    reconcile(context, ids, ask=True)
    summaries, readers = context.summaries(ids), Readers(context)
    together, arms = {each.full_name for each in summaries.values()}, {}
    for arm_id in ids:
        with suppress(GoneError):
            arms[arm_id] = open_arm(context, arm_id).attempts()[-1]
    notes = {arm_id: _require_deletable(directory, together, readers) for arm_id, directory in arms.items()}
    deleted = []
    for arm_id in reversed(ids):  # branches first
        with context.database.read() as session:
            folder, record = session.execute(select(ArmRow.directory, ArmRow.record).where(ArmRow.id == arm_id)).one()
        trash, arm = trash_of(Path(folder), record["id"]), summaries[arm_id]
        size = usage.space_freed_by(Path(folder), trash)
        if not body.dry_run:
            _delete(context, arm_id, arms.get(arm_id), Path(folder), trash)
            workspace.link_to_an_arm(Path(folder).parents[1], record["id"]).unlink(missing_ok=True)
        said = {"campaign": arm.campaign, "name": arm.name, "state": arm.state, "update": arm.update}
        deleted.append(
            Deleted.model_validate({**said, "directory": folder, "size": size, "notes": notes.get(arm_id, [])})
        )
    return deleted[::-1]


def _require_deletable(directory: ArmDirectory, together: Collection[str], readers: Readers) -> list[str]:
    """Return what the user should know."""
    history = directory.history()
    name = history.spec.full_name
    requests.require_its_user(history)
    if isinstance(history.halt, HandoffRequest):
        requests.require_ours(history)
    if _has_a_job(directory):
        raise _is_busy(history)
    others = [each for _, each in branches_of(history) if each.spec.full_name not in together]
    waiting = [each for each in others if each.needs_its_parent and not labels_of(each).archived]
    saved = {found.update for found in pruning.checkpoints_of(directory, history).find()}
    needing = [
        each.spec.full_name
        for each in waiting
        if not each.awaits_origin or (each.spec.branch and each.spec.branch.update in saved)
    ]
    if needing := [*needing, *(each for each in readers.of(directory.paths.folder) if each not in together)]:
        raise ConflictError(
            f"{listed(needing)} has yet to read a checkpoint or a file of {name}. Wait for that, or archive or delete "
            "that arm too. Nothing was deleted."
        )
    notes = [f"{each.spec.full_name} branches from it, and will fail." for each in waiting]
    paths = directory.paths
    for branch in others:
        if any(Path(each.path).is_relative_to(paths.folder) for each in branch.spec.all_inputs().values()):
            notes.append(f"{branch.spec.full_name} has an input in its directory, and cannot train further without it.")
    for link in filter(Path.is_symlink, (paths.folder, paths.attempt(history.attempt).output)):
        notes.append(f"{link} is a link, so the files in {link.resolve()} stay.")
    return notes + ["It was handed off, and its science can be submitted here again."] * bool(history.handed_off)


def _delete(context: Context, arm_id: int, directory: ArmDirectory | None, folder: Path, trash: Path) -> None:
    if directory:
        _stop_waiting(context, directory)
        history = directory.history()
        takeover = pruning.lease_for_a_command(directory, context.scheduler_of(history), context.clock)
        context.clock.sleep(takeover.wait if takeover else 0.0)
        if _has_a_job(directory) or directory.history().goes_on or not (takeover or history.handed_off):
            if takeover:
                takeover.lease.release({"checkpoint": takeover.checkpoint})
            raise _is_busy(history)
        _forget_spares([each.history() for each in directory.attempts()], archives=True)
        if parent := _parent_of(history):
            tell_parent(context, parent, history, leaves=True)
    if os.path.lexists(folder):  # it goes out of sight at once, so that no half of it is ever taken for an arm
        usage.remove(trash)
        folder.rename(trash)
    usage.remove(trash)
    with context.database.write() as session:
        digests = session.scalars(select(IdentityRow.digest).where(IdentityRow.arm_id == arm_id)).all()
        remove_arm(session, arm_id)
        for twin in session.scalars(select(ArmRow).where(ArmRow.digest.in_(digests)).order_by(ArmRow.id)).all():
            claim_identity(session, twin, ArmSpec.model_validate(twin.spec))
        waiting = ArmRow.spec[("branch", "directory")].as_string() == str(folder), ArmRow.last_update == 0
        orphans = session.scalars(select(ArmRow.id).where(*waiting)).all()
    for each in orphans:
        wake(context.database, each)
    reconcile(context, orphans, ask=True)


def disk_usage(context: Context, names: Sequence[str] = ()) -> list[Usage]:
    seen, found = usage.Inodes(), []
    for arm_id, arm in context.summaries(_all_or(context, names)).items():
        with suppress(GoneError):
            kinds = usage.space_by_kind(open_arm(context, arm_id, check_records=False), seen)
            found.append(Usage(campaign=arm.campaign, name=arm.name, total=kinds.total(), kinds=dict(kinds)))
    return found


def clean(context: Context, body: CleanBody) -> list[Freed]:
    ids, readers, freed = _all_or(context, body.names), Readers(context), []
    for arm_id in ids:
        with suppress(GoneError):
            directory = open_arm(context, arm_id).attempts()[-1]
            if directory.history(allocations=False).site.uid == os.getuid():
                freed += _clean(context, arm_id, directory, readers, body)
    return freed


def _clean(context: Context, arm_id: int, directory: ArmDirectory, readers: Readers, body: CleanBody) -> list[Freed]:
    history, clock = directory.history(), context.clock
    spec, scheduler = history.spec, context.scheduler_of(history)
    read = [path for paths in readers.of(spec.directory).values() for path in paths]

    def may_go(path: Path) -> bool:
        needed = any(path.is_relative_to(each) or each.is_relative_to(path) for each in read)
        return not needed and usage.is_inside(path, directory) and (body.only is None or str(path) in body.only)

    surplus = {
        found: why
        for found, why in pruning.surplus(directory, verify=False, sparing=True).items()
        if may_go(found.path)
    }
    cut_short = pruning.checkpoints_of(directory, history).leftovers() if pruning.is_at_rest(history) else []
    leased = [usage.Leftover("checkpoints", found.path, why) for found, why in surplus.items()]
    leased += [usage.Leftover("set_aside", path, "its save was cut short") for path in cut_short if may_go(path)]
    unneeded = [each for each in usage.leftovers(directory) if may_go(each.path)]
    sizes = {each: usage.space_freed_by(each.path, *each.beside) for each in (*leased, *unneeded)}
    if sizes and not body.dry_run:
        _remove_all([path for each in unneeded for path in (*each.beside, each.path)])
        pruning.prune(directory, scheduler, clock, context.actor, only=surplus)
        if cut_short := [each.path for each in leased if each.kind == "set_aside"]:
            pruning.under_the_lease(directory, scheduler, clock, lambda _: _remove_all(cut_short))
        sizes = {each: size for each, size in sizes.items() if not os.path.lexists(each.path)}
        message = f"{format_size(sum(sizes.values()))} that nothing needed were freed by {context.actor}."
        with context.database.write() as session:
            session.add(EventRow(arm_id=arm_id, time=clock.now(), kind="clean", message=message, by=context.actor))
        wake(context.database, arm_id)
        reconcile(context, [arm_id])
    return [
        Freed(campaign=spec.campaign, name=spec.name, kind=each.kind, path=str(each.path), size=size, why=each.why)
        for each, size in sizes.items()
    ]


def _remove_all(paths: Sequence[Path]) -> None:
    for path in paths:
        usage.remove(path)


def _all_or(context: Context, names: Sequence[str]) -> list[int]:
    if names:
        return list(find_ids(context, names, _EVERY))
    with context.database.read() as session:
        return list(session.scalars(select(ArmRow.id).where(ArmRow.bound).order_by(ArmRow.id)))


def _has_a_job(directory: ArmDirectory) -> bool:
    attempts = [(each, each.history()) for each in directory.attempts()]
    return any(
        history.open_numbers or any(map(is_unsettled, evaluations_of(each, history))) for each, history in attempts
    )


def _is_busy(history: History) -> ConflictError:
    return ConflictError(f"{history.spec.full_name} has a job. Cancel it, and run this once it has stopped.")


def _stop_waiting(context: Context, directory: ArmDirectory) -> bool:
    """An arm that waits for its origin or its turn has no job, and could get one at any moment."""
    spec = directory.history(allocations=False).spec

    def decide(history: History, time: float) -> Request | None:
        return requests.cancel(history, context.actor, time, now=False) if history.goes_on else None

    return directory.history().goes_on and add_request(context, spec.campaign, spec.name, decide).changed


def _parent_of(history: History) -> ArmDirectory | None:
    link = history.spec.branch
    return (
        ArmDirectory(Path(link.directory)) if link and os.path.exists(ArmPaths(Path(link.directory)).record) else None
    )


def _forget_spares(histories: Sequence[History], *, archives: bool = False) -> None:
    for history in histories:
        spares = spare_records.spare_of(history), workspace.spare_archive(history) if archives else None
        _remove_all([*filter(None, spares)])
