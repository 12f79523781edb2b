"""Writes arms' weights for serving, each with a record of where they came from."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import read_journal
from orchestrator.checkpoints.shape import shape_of
from orchestrator.checkpoints.weights import WeightsError, write_weights
from orchestrator.errors import BadInputError, ConflictError, ImpossibleError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.secrets import Masker
from orchestrator.schemas.bodies import ExportBody
from orchestrator.schemas.views import Exported
from trainonce.hashing import files_under, hash_files
from trainonce.saving.pattern import Found
from trainonce.storage import Storage

RECORD_NAME = "trainonce-export.json"


@dataclass(frozen=True)
class _Source:
    history: History
    found: Found
    spec: ArmSpec  # as it was when that was saved
    fell_back: str | None


def export(directories: Sequence[ArmDirectory], body: ExportBody) -> list[Exported]:
    """Everything is chosen and checked before anything is written."""
    if not os.path.isabs(body.out):
        raise BadInputError(f"out must be an absolute path, and {body.out!r} is not.")
    sources = [_choose(directory.attempts()[-1], body.update) for directory in directories]
    if len({source.found.update for source in sources}) > 1 and not body.mixed:
        lines = (
            f"  {each.history.spec.full_name}: {each.found.update}. {each.fell_back or ''}".rstrip() for each in sources
        )
        advice = "Choose one update for all with --update N, or allow this with --mixed. Nothing was written."
        raise ConflictError("\n".join(["The arms' newest valid checkpoints are of different updates:", *lines, advice]))
    specs = [source.history.spec for source in sources]
    one_campaign = len({spec.campaign for spec in specs}) == 1
    targets = [
        Path(body.out, "" if len(specs) == 1 else spec.name if one_campaign else spec.full_name) for spec in specs
    ]
    for target in targets:
        if file := next((path for path in target.parents if os.path.isfile(path)), None):
            raise BadInputError(f"{target} cannot be made, as {file} is a file. Name another --out.")
        if os.path.lexists(target) and not (target.is_dir() and not os.listdir(target)):
            raise ConflictError(f"{target} exists and is not an empty folder. Name another. Nothing was written.")
    return [_write(source, target, body.item) for source, target in zip(sources, targets, strict=True)]


def _choose(directory: ArmDirectory, update: int | None) -> _Source:
    history = directory.history()
    shape, name = shape_of(history.spec), history.spec.full_name
    found = shape.pattern.find(directory.paths.attempt(history.attempt).output)
    wanted = [each for each in found if update in (None, each.update)]
    if update and not wanted:
        kept = ", ".join(str(each.update) for each in reversed(found)) or "none"
        raise BadInputError(f"{name} has no checkpoint of update {update}. It has: {kept}.")
    choice = directory.choose(wanted, shape)
    if choice.found is None:
        raise ImpossibleError(
            f"{name} has no valid checkpoint to export ({choice.describe_rejected() or 'none is there'}). "
            "Wait for a save, or restore one."
        )
    last_sealed = history.last_sealed
    gone = update is None and last_sealed > choice.update and f"the checkpoint of update {last_sealed} is gone"
    why = choice.describe_rejected() or gone
    return _Source(
        history,
        choice.found,
        _trained_with(directory, history, choice.update),
        f"Fell back to update {choice.update} ({why})." if why else None,
    )


def _trained_with(directory: ArmDirectory, history: History, update: int) -> ArmSpec:
    """That of the last job which began before this update: the arm may have been amended since."""
    known = len(history.requests)
    for allocation in reversed([each for each in history.allocations if each.started]):
        entries = (entry for entry, _ in read_journal(directory.allocation(allocation.number).journal))
        start = next((entry for entry in entries if entry["kind"] in ("fresh", "resumed")), None)
        if start and start.get("update", 0) < update:
            known = start.get("requests", known)
            break
    return replace(history, requests=history.requests[:known]).spec


def _write(source: _Source, target: Path, item: str | None) -> Exported:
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
            out=str(target),
            files=dict(zip(names, hash_files([draft / name for name in names]), strict=True)),
            digest=spec.digest,
            code_digest=spec.code_digest or None,
            commit=spec.snapshot.commit if spec.snapshot else None,
            seed=spec.seed,
            params=Masker([spec]).within(spec.params),
            time=datetime.now(UTC),
        )
        Storage().replace(draft / RECORD_NAME, record.model_dump(mode="json"))
        if target.is_dir():  # it may be the user's current folder, or a link
            for name in sorted(os.listdir(draft), key=RECORD_NAME.__eq__):
                shutil.move(draft / name, target / name)
        else:
            draft.rename(target)
    return record
