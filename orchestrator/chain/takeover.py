"""Getting the lease from whoever had it, and ending a job that has frozen while it holds it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.lease import Lease, LeaseBook
from orchestrator.clock import Clock
from orchestrator.model.fields import format_duration
from orchestrator.model.history import History
from orchestrator.model.observation import Claim, Holder, JobStatus, Observation, Phase, reference
from orchestrator.model.records import VISIBLE_TTLS, AdoptRequest, Ending, Outcome, RollbackRequest
from orchestrator.schedulers.base import Scheduler, SchedulerError

PATIENCE = 10  # lease TTLs


class LeaseMove(Enum):
    CLAIM = auto()
    CLAIM_AND_WAIT = auto()  # the holder's ranks may still be running: a TTL must pass after the claim
    LEAVE = auto()
    ASK_AGAIN = auto()


def next_move(
    claim: Claim | None,
    attempt: int,
    *,
    job: JobStatus | None,
    outcome_visible: bool,
    work_visible: bool,
    still_for: float,
    lifted: bool = False,
) -> LeaseMove:
    """`still_for` is how long the newcomer has seen the claim unchanged, on its own clock.

    `lifted` says that a tombstone does not bind the newcomer: the arm has come back, or this is that very hand-off.
    """
    if claim is None:
        return LeaseMove.CLAIM
    if claim.holder.tombstone and not lifted:
        return LeaseMove.LEAVE
    if claim.holder.tombstone and claim.release is None:
        return LeaseMove.CLAIM_AND_WAIT  # its maker may not have lived to outwait the ranks before it
    if claim.release is not None:
        # Another node's writes can show late. What never shows is dealt with as a damaged checkpoint.
        never = still_for >= VISIBLE_TTLS * claim.holder.ttl
        return LeaseMove.CLAIM if (outcome_visible and work_visible) or never else LeaseMove.ASK_AGAIN
    if job is not None and job.phase is Phase.RUNNING and not outcome_visible and claim.holder.attempt == attempt:
        return LeaseMove.LEAVE  # the holder of an earlier attempt is about to stop, so that one is waited for
    if (job is not None and job.over) or still_for >= claim.holder.ttl:
        return LeaseMove.CLAIM_AND_WAIT
    return LeaseMove.ASK_AGAIN


@dataclass(frozen=True)
class Takeover:
    lease: Lease
    wait: float  # seconds that must pass before ranks may start
    previous: Holder | None
    checkpoint: str | None  # the newest one, as far as the records name it

    def wait_and_release(self, clock: Clock, work: Callable[[], str | None] = lambda: None) -> None:
        """For a command, which holds the lease only to know that nothing trains. `work` may name another checkpoint."""
        clock.sleep(self.wait)
        newest = None
        try:
            newest = work()
        finally:
            self.lease.release({"checkpoint": newest or self.checkpoint})


def take_lease(
    directory: ArmDirectory, scheduler: Scheduler, clock: Clock, me: Holder, give_up: Callable[[], bool]
) -> Takeover | None:
    """None if the holder lives, or `give_up` said so."""
    book = LeaseBook(directory.paths.lease, directory.storage, clock)
    seen, since = None, clock.monotonic()
    while not give_up():
        claim = book.newest_for_sure(me.ttl)
        if claim != seen:
            seen, since = claim, clock.monotonic()
        move = _look(directory, scheduler, claim, me, clock.monotonic() - since) if claim else LeaseMove.CLAIM
        if move is LeaseMove.LEAVE:
            return None
        if move is LeaseMove.ASK_AGAIN:  # soon at first: a job that has just made way is about to release it
            clock.sleep(min(me.ttl / 10, 5.0, 0.05 + clock.monotonic() - since))
            continue
        lease = book.claim(claim.generation + 1 if claim else 1, me, directory.paths.attempt(me.attempt).quarantine)
        if lease is not None:
            wait = claim.holder.ttl if claim and move is LeaseMove.CLAIM_AND_WAIT else 0.0
            return Takeover(
                lease, wait, claim.holder if claim else None, _checkpoint_after(directory, claim) if claim else None
            )
    return None


def _look(directory: ArmDirectory, scheduler: Scheduler, claim: Claim, me: Holder, still_for: float) -> LeaseMove:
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
    saved = checkpoint is None or directory.storage.exists(directory.paths.folder / checkpoint)
    return next_move(
        claim,
        directory.attempt,
        job=job,
        outcome_visible=bool(holder and holder[0].ending) or not claim.holder.allocation,
        work_visible=saved and not (_is_first_after_a_rollback(history, me) and directory.doubt() is None),
        still_for=still_for,
        lifted=tombstone is not None and (tombstone == me.tombstone or history.has_lifted(tombstone)),
    )


def _is_first_after_a_rollback(history: History, me: Holder) -> bool:
    """That job must see the rollback's doubt and end it, or it would disown all that is saved later."""
    after = [each.after for each in history.requests if isinstance(each, RollbackRequest)]
    if not (after and me.allocation and me.attempt == history.attempt):
        return False
    others = (each for each in history.allocations[after[-1] :] if each.started and each.number != me.allocation)
    # One with a higher number that has yet to end is a racer, which leaves.
    return all(each.ending.outcome is Outcome.UNUSED if each.ending else each.number > me.allocation for each in others)


def _checkpoint_after(directory: ArmDirectory, claim: Claim) -> str | None:
    """The newest that its release names, unless the arm has since come back in a bundle."""
    since = directory.history().moves_since(claim.holder.tombstone) if claim.holder.tombstone else ()
    brought = [each.checkpoints[-1].path for each in since if isinstance(each, AdoptRequest) and each.checkpoints]
    return brought[-1] if brought else (claim.release or {}).get("checkpoint")


class Sighting(Protocol):
    """What was last seen of a job's heartbeat."""

    heartbeat: int | None
    heartbeat_at: float | None  # when that count was first seen
    suspected_at: float | None


def evict_if_frozen(
    directory: ArmDirectory,
    history: History,
    jobs: Observation,
    clock: Clock,
    sighting_of: Callable[[str], AbstractContextManager[Sighting | None]],
) -> None:
    """`sighting_of` lends a job's by its token, and stores it, so that the looks of separate commands add up."""
    running = {a.token: a for a in history.allocations if a.running and a.token in jobs}
    claim = LeaseBook(directory.paths.lease, directory.storage, clock).newest() if running else None
    if claim is None or claim.release is not None or claim.holder.token not in running:
        return
    now, ttl = clock.now(), claim.holder.ttl
    with sighting_of(claim.holder.token) as seen:
        if seen is None:
            return
        if (
            seen.heartbeat_at is None
            or seen.heartbeat != claim.heartbeat
            or jobs[claim.holder.token].state != "RUNNING"
        ):
            seen.heartbeat, seen.heartbeat_at, seen.suspected_at = claim.heartbeat, now, None
        elif now - seen.heartbeat_at > PATIENCE * ttl and seen.suspected_at is None:
            seen.suspected_at = now  # look once more: a stalled file system may have come back this very moment
        frozen = seen.suspected_at is not None and now - seen.suspected_at > ttl
    if frozen:
        number = claim.holder.allocation
        reason = f"Job {claim.holder.job_id} gave no sign of life for over {format_duration(PATIENCE * ttl)}."
        directory.end(
            number,
            Ending(outcome=Outcome.HANG, reason=reason, time=now, sealed=directory.sealed_by(number), evicted=True),
        )
