"""Getting the lease from whoever had it."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.lease import Lease, LeaseBook
from orchestrator.clock import Clock
from orchestrator.model.observation import Claim, Holder, JobStatus, reference
from orchestrator.model.records import AdoptRequest
from orchestrator.rules.takeover import Move, next_move
from orchestrator.schedulers.base import Scheduler, SchedulerError


@dataclass(frozen=True)
class Takeover:
    lease: Lease
    wait: float  # seconds that must pass before ranks may start
    previous: Holder | None
    checkpoint: str | None  # the newest one, as far as the records name it

    def wait_and_release(self, clock: Clock, work: Callable[[], None] = lambda: None) -> None:
        """For a command, which holds the lease only to know that nothing trains."""
        clock.sleep(self.wait)
        try:
            work()
        finally:
            self.lease.release({"checkpoint": self.checkpoint})


def take_lease(
    directory: ArmDirectory, scheduler: Scheduler, clock: Clock, me: Holder, give_up: Callable[[], bool]
) -> Takeover | None:
    """None if the holder lives, or `give_up` said so."""
    book = LeaseBook(directory.paths.lease, directory.storage, clock)
    seen, since = None, clock.monotonic()
    while not give_up():
        claim = book.newest()
        if claim != seen:
            seen, since = claim, clock.monotonic()
        move = _look(directory, scheduler, claim, me, clock.monotonic() - since) if claim else Move.CLAIM
        if move is Move.LEAVE:
            return None
        if move is Move.ASK_AGAIN:
            clock.sleep(min(me.ttl / 10, 5.0))
            continue
        lease = book.claim(claim.generation + 1 if claim else 1, me, directory.paths.attempt(me.attempt).quarantine)
        if lease is not None:
            wait = claim.holder.ttl if claim and move is Move.CLAIM_AND_WAIT else 0.0
            return Takeover(
                lease, wait, claim.holder if claim else None, _checkpoint_after(directory, claim) if claim else None
            )
    return None


def _look(directory: ArmDirectory, scheduler: Scheduler, claim: Claim, me: Holder, still_for: float) -> Move:
    history = directory.of_attempt(claim.holder.attempt).history()
    holder = [each for each in history.allocations if each.number == claim.holder.allocation]
    tombstone = claim.holder.tombstone
    job: JobStatus | None = None
    if claim.release is None and holder:
        try:
            job = scheduler.observe([reference(holder[0])])[claim.holder.token]
        except SchedulerError:
            job = None
    checkpoint = _checkpoint_after(directory, claim)
    return next_move(
        claim,
        directory.attempt,
        job=job,
        outcome_visible=bool(holder and holder[0].ending) or not claim.holder.allocation,
        work_visible=checkpoint is None or directory.storage.exists(directory.paths.folder / checkpoint),
        still_for=still_for,
        lifted=tombstone is not None and (tombstone == me.tombstone or history.has_lifted(tombstone)),
    )


def _checkpoint_after(directory: ArmDirectory, claim: Claim) -> str | None:
    """The newest that its release names, unless the arm has since come back in a bundle."""
    since = directory.history().moves_since(claim.holder.tombstone) if claim.holder.tombstone else ()
    brought = [each.checkpoints[-1].path for each in since if isinstance(each, AdoptRequest) and each.checkpoints]
    return brought[-1] if brought else (claim.release or {}).get("checkpoint")
