"""Accepts a deliberate edit of the files in a checkpoint."""

import secrets
from dataclasses import replace

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.takeover import take_lease
from orchestrator.checkpoints.shape import shape_of
from orchestrator.clock import Clock
from orchestrator.errors import BadInputError, ConflictError, ImpossibleError
from orchestrator.model.history import History
from orchestrator.model.observation import Holder
from orchestrator.model.records import Request
from orchestrator.schedulers.base import Scheduler
from trainonce.contract import WORLD_SIZE
from trainonce.errors import DamagedRecordError
from trainonce.saving.checkpoints import Checkpoints
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Files, Seal, measure, member, read_seal
from trainonce.storage import sync


def reseal(
    directory: ArmDirectory, scheduler: Scheduler, clock: Clock, update: int | None, by: str, why: str
) -> Request | None:
    history = directory.history()
    _require_rest(history)
    paths, shape = directory.paths.attempt(history.attempt), shape_of(history.spec)
    present = shape.pattern.find(paths.output)
    found = next((each for each in present if update in (None, each.update)), None)
    if found is None:
        kept = ", ".join(str(each.update) for each in reversed(present)) or "none"
        raise BadInputError(f"{history.spec.full_name} has no such checkpoint. It has: {kept}.")
    seal = _read_seal(found)
    files = measure(found.path, shape.names_in(found))
    if files == seal.files:
        return None
    report = shape.examine(found, seal.contract.get(WORLD_SIZE))
    gone = [f"{name} is missing" for name in seal.files.keys() - files.keys()]
    if problems := gone or (report.problems if report.status == "invalid" else []):
        raise ImpossibleError(
            f"{found.path} is not whole, so it was not sealed again: {'; '.join(problems)}. Restore that first."
        )
    reason = f"{found.name} was sealed again by {by}: {_changes(found, seal.files, files)}. Accepted, because: {why}"
    request = Request(kind="reseal", time=clock.now(), by=by, reason=reason)
    me = Holder(history.attempt, 0, secrets.token_hex(8), "", history.site.lease_ttl)
    takeover = take_lease(directory, scheduler, clock, me, lambda: False)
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
        return f"{shown} {old[name]['sha256'][:12] if name in old else '(new)'} -> {new[name]['sha256'][:12]}"

    return "; ".join(change(name) for name in new if old.get(name) != new[name])
