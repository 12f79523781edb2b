"""The use cases for an arm's checkpoints: verify, export, reseal, and free the space of those that are not kept."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.holds import CheckpointHolds, sealed_checkpoints
from orchestrator.armdir.journal import read_journal
from orchestrator.armdir.resuming import choose_checkpoint
from orchestrator.chain.pruning import lease_for_a_command, prune
from orchestrator.checkpoints.inspection import judge
from orchestrator.checkpoints.shape import shape_of
from orchestrator.checkpoints.weights import WeightsError, write_weights
from orchestrator.clock import Clock
from orchestrator.errors import BadInputError, ConflictError, ImpossibleError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.records import Request, ResealRequest
from orchestrator.model.secrets import Masker
from orchestrator.schemas.bodies import ExportBody, ResealBody
from orchestrator.schemas.views import Change, Exported, VerifiedCheckpoint
from orchestrator.service.context import Context
from orchestrator.service.reconciler import find_ids, open_arm, reconcile
from orchestrator.service.reports.arms import describe_change
from orchestrator.service.requests import check_reason
from orchestrator.store.tables import EventRow
from trainonce.contract import WORLD_SIZE
from trainonce.entries import FreshEntry, ResumedEntry, UpdateEntry
from trainonce.errors import DamagedRecordError
from trainonce.hashing import files_under, hash_files
from trainonce.saving.checkpoints import Checkpoints, Choice, files_of
from trainonce.saving.digests import digest_of
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Files, Seal, measure, member, read_seal
from trainonce.storage import Storage, sync

RECORD_NAME = "trainonce-export.json"


@dataclass(frozen=True)
class _Source:
    history: History
    found: Found
    spec: ArmSpec  # as it was when that was saved, under the name of today
    fell_back: str | None


def verify(context: Context, campaign: str, arm: str, quick: bool = False) -> list[VerifiedCheckpoint]:
    directory = open_arm(context, context.arm_id(campaign, arm)).attempts()[-1]
    found = shape_of(directory.history().spec).pattern.find(directory.paths.attempt(directory.attempt).output)
    reports = (judge(each.path, quick=quick) for each in reversed(found))
    return [VerifiedCheckpoint.model_validate({**vars(report), "path": str(report.path)}) for report in reports]


def export(context: Context, body: ExportBody, homes: Mapping[str, str] | None = None) -> list[Exported]:
    """Write arms' weights for serving, each with a record of where they came from.

    With `homes`, each goes to OUT/CAMPAIGN/ARM, from where the caller takes it to that folder of its own.
    """
    ids = list(find_ids(context, body.names))
    body = body.model_copy(update={"out": os.path.expanduser(body.out)}) if body.on_cluster else body
    exported = _export([open_arm(context, arm_id) for arm_id in ids], body, context.clock, homes)
    with context.database.write() as session:
        for arm_id, each in zip(ids, exported, strict=True):
            message = f"Update {each.update} was exported to {each.out} by {context.actor}."
            session.add(
                EventRow(arm_id=arm_id, time=context.clock.now(), kind="export", message=message, by=context.actor)
            )
    return exported


def _export(
    directories: Sequence[ArmDirectory], body: ExportBody, clock: Clock, homes: Mapping[str, str] | None
) -> list[Exported]:
    """Everything is chosen and checked before anything is written."""
    if not os.path.isabs(body.out):
        raise BadInputError(f"out must be an absolute path, and {body.out!r} is not.")
    if body.best and body.update:
        raise BadInputError("--best and --update each name a checkpoint. Choose one.")
    newest = [directory.attempts()[-1] for directory in directories]
    sources = [_choose(each, _best(each) if body.best else body.update) for each in newest]
    require_one_update({each.history.spec.full_name: (each.found.update, each.fell_back) for each in sources}, body)
    names = [source.history.spec.full_name for source in sources]
    targets = [Path(body.out, name) for name in names] if homes else export_folders(body.out, names)
    return [
        _write(source, target, homes[name] if homes else str(target), body.item, clock)
        for source, target, name in zip(sources, targets, names, strict=True)
    ]


def require_one_update(found: Mapping[str, tuple[int, str | None]], body: ExportBody) -> None:
    """`found` has each arm's update, and why it fell back to that."""
    if len({update for update, _ in found.values()}) > 1 and not (body.mixed or body.best):
        lines = (f"  {name}: {update}. {why or ''}".rstrip() for name, (update, why) in found.items())
        advice = "Choose one update for all with --update N, or allow this with --mixed. Nothing was written."
        raise ConflictError("\n".join(["The arms' newest valid checkpoints are of different updates:", *lines, advice]))


def export_folders(out: str, names: Sequence[str]) -> list[Path]:
    """For arms by their full names. Raises unless all are free."""
    one_campaign = len({name.partition("/")[0] for name in names}) == 1
    targets = [Path(out, "" if len(names) == 1 else name.partition("/")[2] if one_campaign else name) for name in names]
    for target in targets:
        if file := next((path for path in target.parents if os.path.isfile(path)), None):
            raise BadInputError(f"{target} cannot be made, as {file} is a file. Name another --out.")
        if os.path.lexists(target) and not (target.is_dir() and not os.listdir(target)):
            raise ConflictError(f"{target} exists and is not an empty folder. Name another. Nothing was written.")
    return targets


def _best(directory: ArmDirectory) -> int:
    history = directory.history()
    best, name = history.spec.checkpoints.best, history.spec.full_name
    if best is None:
        raise BadInputError(
            f"{name} does not say what is best. Amend it, as in --set 'checkpoints.best={{metric: loss, mode: min}}'."
        )
    if update := CheckpointHolds(directory).best(history, best, sealed_checkpoints(directory, history)):
        return update
    raise ImpossibleError(
        f"No checkpoint of {name} has a value of {best.metric}. `evaluate` must give it, or the script must report it "
        "for an update that is saved. `trainonce results` shows the metrics."
    )


def _choose(directory: ArmDirectory, update: int | None) -> _Source:
    history = directory.history()
    shape, name = shape_of(history.spec), history.spec.full_name
    found = shape.pattern.find(directory.paths.attempt(history.attempt).output)
    wanted = [each for each in found if update in (None, each.update)]
    if update and not wanted:
        kept = ", ".join(str(each.update) for each in reversed(found)) or "none"
        raise BadInputError(f"{name} has no checkpoint of update {update}. It has: {kept}.")
    choice = choose_checkpoint(directory, wanted, shape)
    if choice.found is None:
        raise ImpossibleError(
            f"{name} has no valid checkpoint to export ({choice.describe_rejected() or 'none is there'}). "
            "Wait for a save, or restore one."
        )
    last_sealed = history.last_sealed
    gone = update is None and last_sealed > choice.update and f"the checkpoint of update {last_sealed} is gone"
    why = choice.describe_rejected() or gone or (update is None and _unsaved_end(directory, history, choice))
    return _Source(
        history,
        choice.found,
        _trained_with(directory, history, choice.update).model_copy(update={"name": history.spec.name}),
        f"Fell back to update {choice.update} ({why})." if why else None,
    )


def _unsaved_end(directory: ArmDirectory, history: History, choice: Choice) -> str | None:
    if history.completion is None or choice.seal is None or choice.seal.pinned:
        return None
    number = next(each.number for each in history.allocations if each.ending == history.completion)
    entries = (entry for entry, _ in read_journal(directory.allocation(number).journal))
    last = max((entry.update for entry in entries if isinstance(entry, UpdateEntry)), default=0)
    return f"the script trained on to update {last}, and saved no checkpoint of that" if last > choice.update else None


def _trained_with(directory: ArmDirectory, history: History, update: int) -> ArmSpec:
    """That of the last job which began before this update: the arm may have been amended since."""
    known = len(history.requests)
    for allocation in reversed([each for each in history.allocations if each.started]):
        entries = (entry for entry, _ in read_journal(directory.allocation(allocation.number).journal))
        start = next((entry for entry in entries if isinstance(entry, FreshEntry | ResumedEntry)), None)
        if start and (start.update if isinstance(start, ResumedEntry) else 0) < update:
            known = known if start.requests is None else start.requests
            break
    return replace(history, requests=history.requests[:known]).spec


def _write(source: _Source, target: Path, home: str, item: str | None, clock: Clock) -> Exported:
    history, spec, found = source.history, source.spec, source.found
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        draft = Path(scratch, "weights")
        draft.mkdir()
        try:
            written = write_weights(found.path, draft, item=item)
        except WeightsError as error:
            raise ImpossibleError(str(error)) from None
        if not found.path.exists():
            raise ImpossibleError(f"{found.path} was pruned while it was being read. Export again.")
        names = files_under(draft)
        record = Exported(
            campaign=spec.campaign,
            name=spec.name,
            id=history.arm.id,
            attempt=history.attempt,
            update=found.update,
            checkpoint=str(found.path),
            source=written.source,
            fell_back=source.fell_back,
            notes=[*written.notes, *([] if history.completion else ["The arm is not complete."])],
            out=home,
            files=dict(zip(names, hash_files([draft / name for name in names]), strict=True)),
            digest=spec.digest,
            code_digest=spec.code_digest or None,
            commit=spec.snapshot.commit if spec.snapshot else None,
            seed=spec.seed,
            params=Masker([spec]).within(spec.params),
            time=datetime.fromtimestamp(clock.now(), UTC),
        )
        Storage().replace(draft / RECORD_NAME, record.model_dump(mode="json"))
        if target.is_dir():  # it may be the user's current folder, or a link
            move_export(draft, target)
        else:
            draft.rename(target)
    return record


def move_export(draft: Path, target: Path) -> None:
    """Its record comes last."""
    for name in sorted(os.listdir(draft), key=RECORD_NAME.__eq__):
        shutil.move(draft / name, target / name)


def reseal(context: Context, campaign: str, arm: str, body: ResealBody) -> Change:
    """Accept a deliberate edit of the files in a checkpoint."""
    check_reason("--accept", body.accept)
    arm_id = context.arm_id(campaign, arm)
    reconcile(context, [arm_id], ask=True)
    directory = open_arm(context, arm_id).attempts()[-1]
    request = _seal_again(context, directory, body.update, body.accept)
    reconcile(context, [arm_id], ask=True)
    change = describe_change(context, arm_id, directory, request)
    change.message = change.message if change.changed else "Nothing to change: the checkpoint matches its seal."
    return change


def _seal_again(context: Context, directory: ArmDirectory, update: int | None, why: str) -> Request | None:
    clock, by = context.clock, context.actor
    history = directory.history()
    _require_rest(history)
    paths, shape = directory.paths.attempt(history.attempt), shape_of(history.spec)
    present = shape.pattern.find(paths.output)
    found = next((each for each in present if update in (None, each.update)), None)
    if found is None:
        kept = ", ".join(str(each.update) for each in reversed(present)) or "none"
        raise BadInputError(f"{history.spec.full_name} has no such checkpoint. It has: {kept}.")
    seal = _read_seal(found)
    files = measure(found.path, files_of(found, shape), whole=not seal.has_pieces)  # in the form that its jobs can read
    if files == seal.files:
        return None
    report = shape.examine(found, seal.contract.get(WORLD_SIZE))
    gone = [f"{name} is missing" for name in seal.files.keys() - files.keys()]
    if problems := gone or (report.problems if report.status == "invalid" else []):
        raise ImpossibleError(
            f"{found.path} is not whole, so it was not sealed again: {'; '.join(problems)}. Restore that first."
        )
    reason = f"{found.name} was sealed again by {by}: {_changes(found, seal.files, files)}. Accepted, because: {why}"
    request = ResealRequest(time=clock.now(), by=by, reason=reason)
    takeover = lease_for_a_command(directory, context.scheduler_of(history), clock)
    if takeover is None:
        raise ConflictError(
            f"{history.spec.full_name} has begun to train, or has been handed off. Nothing was sealed. "
            "See `trainonce show`."
        )

    def decide(now: History) -> Request:
        _require_rest(now)
        return request

    def seal_again() -> None:
        """On record first, so that no edit is ever accepted unseen."""
        directory.request(decide)
        for name in files:
            sync(member(found.path, name))
        checkpoints = Checkpoints(paths.output, paths.staging, paths.quarantine, takeover.lease, shape)
        checkpoints.seal_in_place(found.path, replace(seal, files=files))
        checkpoints.discard_staging()

    takeover.wait_and_release(clock, seal_again)
    return request


def _require_rest(history: History) -> None:
    if history.handed_off:
        raise ConflictError(f"{history.spec.full_name} has been handed off. Edit the checkpoint where it is adopted.")
    if history.running:
        raise ConflictError(
            f"{history.spec.full_name} is running. Cancel it, wait until it has stopped, and then edit."
        )


def _read_seal(found: Found) -> Seal:
    try:
        return read_seal(found.path)
    except DamagedRecordError as error:
        raise ImpossibleError(
            f"{found.path} cannot be sealed again, as nothing shows that it ever was whole: {error}. Restore its seal."
        ) from None


def _changes(found: Found, old: Files, new: Files) -> str:
    def change(name: str) -> str:
        shown = name if found.path.is_dir() else member(found.path, name).name
        return f"{shown} {digest_of(old[name])[:12] if name in old else '(new)'} -> {digest_of(new[name])[:12]}"

    return "; ".join(change(name) for name in new if old.get(name) != new[name])


def free_space(context: Context, campaign: str, arm: str) -> list[str]:
    """Apply `checkpoints.keep` to an arm that has no job to do so. Return a note for each deletion."""
    arm_id = context.arm_id(campaign, arm)
    directory = open_arm(context, arm_id).attempts()[-1]
    deleted = prune(directory, context.scheduler_of(directory.history()), context.clock, context.actor)
    reconcile(context, [arm_id])
    return [request.reason for request in deleted]
