"""Ends a job whose supervisor has frozen. The job cannot notice that itself, and the scheduler sees it running."""

from sqlalchemy import select

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.lease import LeaseBook
from orchestrator.clock import Clock
from orchestrator.model.fields import format_duration
from orchestrator.model.history import History
from orchestrator.model.observation import Observation
from orchestrator.model.records import Ending, Outcome
from orchestrator.store.database import Database
from orchestrator.store.models import Allocation

PATIENCE = 10  # lease TTLs


def evict_if_frozen(
    database: Database, directory: ArmDirectory, history: History, jobs: Observation, clock: Clock
) -> None:
    """What was seen is kept in the database, so that the looks of separate `tick` commands add up."""
    running = {a.token: a for a in history.allocations if a.running and a.token in jobs}
    claim = LeaseBook(directory.paths.lease, directory.storage, clock).newest() if running else None
    if claim is None or claim.release is not None or claim.holder.token not in running:
        return
    now, ttl = clock.now(), claim.holder.ttl
    with database.write() as session:
        row = session.scalar(select(Allocation).where(Allocation.token == claim.holder.token))
        if row is None:
            return
        if row.heartbeat_at is None or row.heartbeat != claim.heartbeat or jobs[row.token].state != "RUNNING":
            row.heartbeat, row.heartbeat_at, row.suspected_at = claim.heartbeat, now, None
        elif now - row.heartbeat_at > PATIENCE * ttl and row.suspected_at is None:
            row.suspected_at = now  # look once more: a stalled file system may have come back this very moment
        frozen = row.suspected_at is not None and now - row.suspected_at > ttl
    if frozen:
        number = claim.holder.allocation
        reason = f"Job {claim.holder.job_id} gave no sign of life for over {format_duration(PATIENCE * ttl)}."
        directory.end(
            number,
            Ending(outcome=Outcome.HANG, reason=reason, time=now, sealed=directory.sealed_by(number), evicted=True),
        )
