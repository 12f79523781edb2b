"""Getting the lease from whoever had it."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.job.directory import ArmDirectory
from orchestrator.rules.observation import JobStatus, reference
from orchestrator.rules.takeover import Move, next_move
from orchestrator.schedulers.base import Scheduler, SchedulerError
from trainonce.clock import Clock
from trainonce.lease import Claim, Holder, Lease, LeaseBook


@dataclass(frozen=True)
class Takeover:
    lease: Lease
    wait: float  # seconds that must pass before ranks may start
    previous: Holder | None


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
        move = _look(directory, scheduler, claim, clock.monotonic() - since) if claim else Move.CLAIM
        if move is Move.LEAVE:
            return None
        if move is Move.ASK_AGAIN:
            clock.sleep(min(me.ttl / 10, 5.0))
            continue
        lease = book.claim(claim.generation + 1 if claim else 1, me, directory.paths.attempt(me.attempt).quarantine)
        if lease is not None:
            wait = claim.holder.ttl if claim and move is Move.CLAIM_AND_WAIT else 0.0
            return Takeover(lease, wait, claim.holder if claim else None)
    return None


def _look(directory: ArmDirectory, scheduler: Scheduler, claim: Claim, still_for: float) -> Move:
    holder = directory.of_attempt(claim.holder.attempt).history().allocations[claim.holder.allocation - 1 :][:1]
    job: JobStatus | None = None
    if claim.release is None and holder:
        try:
            job = scheduler.observe([reference(holder[0])])[claim.holder.token]
        except SchedulerError:
            job = None
    checkpoint = (claim.release or {}).get("checkpoint")
    return next_move(
        claim,
        directory.attempt,
        job=job,
        outcome_visible=bool(holder and holder[0].ending),
        work_visible=checkpoint is None or directory.storage.exists(directory.paths.folder / checkpoint),
        still_for=still_for,
    )
