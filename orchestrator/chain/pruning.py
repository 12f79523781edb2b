"""Changes to the checkpoints of an arm that has no job to make them, under its lease."""

import math
import secrets
from collections.abc import Callable, Collection
from dataclasses import replace

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.holds import CheckpointHolds
from orchestrator.armdir.resuming import choose_checkpoint
from orchestrator.chain.takeover import Takeover, take_lease
from orchestrator.checkpoints.shape import shape_of
from orchestrator.clock import Clock
from orchestrator.errors import BadInputError, ConflictError, listed
from orchestrator.model.history import History
from orchestrator.model.observation import Holder
from orchestrator.model.records import AmendRequest, FailRequest, Outcome, Request
from orchestrator.schedulers.base import Scheduler
from trainonce.errors import TrainonceError
from trainonce.saving.checkpoints import Checkpoints, Doubt, Mover, PlainMover
from trainonce.saving.pattern import Found
from trainonce.saving.retention import Retention


def lease_for_a_command(directory: ArmDirectory, scheduler: Scheduler, clock: Clock) -> Takeover | None:
    """None if the arm trains, or has been handed off."""
    me = Holder(directory.attempt, 0, secrets.token_hex(8), "", directory.history().site.lease_ttl)
    return take_lease(directory, scheduler, clock, me, lambda: False)


def checkpoints_of(directory: ArmDirectory, history: History, mover: Mover | None = None) -> Checkpoints:
    """Without the lease as `mover`, only to look at."""
    paths, spec = directory.paths.attempt(history.attempt), history.spec
    folders, work = (paths.output, paths.staging, paths.quarantine), paths.work(spec.code_digest)
    return Checkpoints(
        *folders, mover or PlainMover(), shape_of(spec), directory.storage, work, CheckpointHolds(directory)
    )


def require_checkpoint(directory: ArmDirectory, history: History, update: int) -> list[Found]:
    """Those of that update, unverified."""
    present = checkpoints_of(directory, history).find()
    if update not in (updates := sorted({each.update for each in present})):
        kept = listed([*map(str, updates)], 50) or "none"
        raise BadInputError(f"{history.spec.full_name} has no checkpoint of update {update}. It has: {kept}.")
    return [each for each in present if each.update == update]


def is_at_rest(history: History) -> bool:
    training = any(each.running and each.trains for each in history.allocations)
    return not (history.goes_on or history.handed_off or training)


def surplus(directory: ArmDirectory, *, verify: bool, sparing: bool = False) -> dict[Found, str]:
    """What `checkpoints.keep` has no place for. With `sparing`, an arm that is complete has none to fall back to."""
    history = directory.history()
    if not is_at_rest(history):
        return {}
    checkpoints, policy = checkpoints_of(directory, history), history.spec.checkpoints
    present, below = checkpoints.find(), math.inf
    if verify:  # every byte of the one that the others go for
        below = choose_checkpoint(directory, present, checkpoints.shape).update + 1
    if isinstance(history.halt, FailRequest) and present:  # nothing has shown that its newest is any good
        below = min(below - 1, present[0].update)
    trained = (each.ending for each in reversed(history.allocations) if each.ending and each.ending.startup_seconds)
    retention = Retention(policy.keep, policy.pin, next((ending.own_limit for ending in trained), None))
    return checkpoints.surplus(replace(retention, newest=1) if sparing and history.completion else retention, below)


def prune(
    directory: ArmDirectory, scheduler: Scheduler, clock: Clock, by: str, only: Collection[Found] | None = None
) -> list[AmendRequest]:
    """Delete the surplus, each on record. `only` are those of `surplus(sparing=True)` that a user has agreed to."""
    deleted: list[AmendRequest] = []

    def delete(checkpoints: Checkpoints) -> None:
        for found, why in surplus(directory, verify=True, sparing=only is not None).items():
            if only is not None and found not in only:
                continue
            history, reason = directory.history(), f"Deleted {found.name}: {why}."
            after = len(history.allocations)
            request = AmendRequest(time=clock.now(), by=by, reason=reason, after=after, deleted=found.update)
            while not directory.append(directory.history(), request):
                pass
            checkpoints.take_out_originals(found, Retention(history.spec.checkpoints.keep))
            checkpoints.take_out(found)
            deleted.append(request)

    if surplus(directory, verify=False, sparing=only is not None):
        under_the_lease(directory, scheduler, clock, delete)
    return deleted


def under_the_lease(
    directory: ArmDirectory, scheduler: Scheduler, clock: Clock, work: Callable[[Checkpoints], str | None]
) -> bool:
    """False if the lease could not be had. `work` returns the newest checkpoint, if it has made that another."""
    takeover = lease_for_a_command(directory, scheduler, clock)
    if takeover is None:
        return False
    checkpoints = checkpoints_of(directory, directory.history(), takeover.lease)

    def work_and_tidy() -> str | None:
        newest = work(checkpoints)
        checkpoints.discard_staging()
        return newest

    takeover.wait_and_release(clock, work_and_tidy)
    return True


def roll_back(
    directory: ArmDirectory, scheduler: Scheduler, clock: Clock, to: Found, ask: Callable[[], Request | None]
) -> Request | None:
    """For an arm that has stopped. `ask` adds the request. The doubt stays, and has the next job mend the pointers."""
    name, requests = directory.history(allocations=False).spec.full_name, []

    def set_aside(checkpoints: Checkpoints) -> str:
        before = directory.doubt()
        if to not in checkpoints.find() or (before and before.after < to.update):
            raise ConflictError(f"{name} has lost that checkpoint as it stopped. Choose another, or resume it.")
        directory.note_doubt(_rolled_back_to(to.update))
        try:
            requests.append(ask())
        except TrainonceError:
            before = _of_a_fresh_rollback(directory.history()) or before
            directory.note_doubt(before) if before else directory.clear_doubt()
            raise
        for found in (each for each in checkpoints.find() if each.update > to.update):
            checkpoints.set_aside(found)
        return to.path.relative_to(directory.paths.folder).as_posix()

    if not under_the_lease(directory, scheduler, clock, set_aside):
        raise ConflictError(f"{name} has begun to train again, or has been handed off. Nothing was rolled back.")
    return requests[0]


def _rolled_back_to(update: int) -> Doubt:
    return Doubt(update, f"the arm was rolled back to update {update}")


def _of_a_fresh_rollback(history: History) -> Doubt | None:
    """A command that stalled may have got in first, and its doubt be slow to show. No job has acted on it yet."""
    if not history.rollbacks:
        return None
    last = history.rollbacks[-1]
    endings = (each.ending for each in history.allocations[last.after :] if each.started and each.ending)
    return _rolled_back_to(last.to) if all(each.outcome is Outcome.UNUSED for each in endings) else None
