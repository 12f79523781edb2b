"""Ends a job whose supervisor has frozen. The job cannot notice that itself, and the scheduler sees it running."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.lease import LeaseBook
from orchestrator.clock import Clock
from orchestrator.model.fields import format_duration
from orchestrator.model.history import History
from orchestrator.model.observation import Observation
from orchestrator.model.records import Ending, Outcome

PATIENCE = 10  # lease TTLs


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
