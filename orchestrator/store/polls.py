"""What the service and every command remember together: when Slurm was asked, and each heartbeat that was seen."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from orchestrator.store.database import Database
from orchestrator.store.tables import AllocationRow, ArmRow, PollRow

_AT_ONCE = 10_000


def take_turn(
    database: Database, queue: str, arm_ids: Sequence[int], covered: Collection[int], now: float, interval: float
) -> bool:
    """A pass that has not `covered` every active arm waits twice as long, and so leaves the turn to one that has."""

    def is_due(session: Session) -> bool:
        poll = session.get(PollRow, queue)
        if poll and 0 <= now - poll.asked_at < interval:
            return False
        asked = dict(session.execute(select(ArmRow.id, ArmRow.asked_at).where(ArmRow.active)).all())
        patience = interval if asked.keys() <= set(covered) else 2 * interval
        return any(not 0 <= now - asked[arm_id] < patience for arm_id in arm_ids if arm_id in asked)

    with database.read() as session:
        if not is_due(session):
            return False
    with database.write() as session:
        if due := is_due(session):
            session.merge(PollRow(queue=queue, asked_at=now))
        return due


def note_asked(database: Database, arm_ids: Sequence[int], now: float) -> None:
    with database.write() as session:
        for start in range(0, len(arm_ids), _AT_ONCE):
            session.execute(update(ArmRow).where(ArmRow.id.in_(arm_ids[start : start + _AT_ONCE])).values(asked_at=now))


@contextmanager
def sighting(database: Database, token: str) -> Iterator[AllocationRow | None]:
    with database.write() as session:
        yield session.scalar(select(AllocationRow).where(AllocationRow.token == token))
