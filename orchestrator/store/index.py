"""Brings one arm's rows up to date with its directory. Doing it twice changes nothing.

Files are read outside any transaction, and applied only if the arm's version is still the one that was seen.
"""

import itertools
from dataclasses import dataclass, field

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from orchestrator.job.directory import ArmDirectory
from orchestrator.rules import history as records
from orchestrator.rules.history import History, Outcome, State
from orchestrator.rules.observation import JobStatus, Observation, Phase, jobs_of_interest
from orchestrator.rules.state import state_of
from orchestrator.store.database import Database
from orchestrator.store.ingest import ingest
from orchestrator.store.models import Allocation, Arm, Attempt, Event, Update
from trainonce.journal import read_journal
from trainonce.storage import Record

BATCH = 20_000


@dataclass
class _News:
    version: int
    history: History
    entries: dict[int, list[tuple[Record, int]]] = field(default_factory=dict)
    whole: bool = True  # no journal has more to read


def index(database: Database, arm_id: int, directory: ArmDirectory, jobs: Observation, now: float) -> None:
    while True:
        news = _read(database, arm_id, directory)
        with database.write() as session:
            arm = lock_arm(session, arm_id)
            if arm.version != news.version:
                continue
            _Indexer(session, arm, news, jobs, now).apply()
        if news.whole:
            return


def lock_arm(session: Session, arm_id: int) -> Arm:
    """On SQLite, the write transaction itself is the lock."""
    return session.scalars(select(Arm).where(Arm.id == arm_id).with_for_update(of=Arm)).one()


def set_state(session: Session, arm: Arm, state: State, reason: str, now: float) -> None:
    if arm.state != state:
        session.add(Event(arm_id=arm.id, time=now, kind="state", message=f"Now {state}. {reason}"))
    arm.state, arm.reason = state.value, reason


def wake(database: Database, arm_id: int) -> None:
    """Have the reconciler look at an arm, even if the caller dies before it can."""
    with database.write() as session:
        session.execute(update(Arm).where(Arm.id == arm_id).values(active=True, version=Arm.version + 1))


def _read(database: Database, arm_id: int, directory: ArmDirectory) -> _News:
    with database.read() as session:
        version = session.scalars(select(Arm.version).where(Arm.id == arm_id)).one()
        rows = session.execute(
            select(Allocation.token, Allocation.journal_offset, Allocation.outcome)
            .join(Attempt)
            .where(Attempt.arm_id == arm_id)
        ).all()
    known = {token: (offset, outcome) for token, offset, outcome in rows}
    news = _News(version, directory.history())  # before the journals: an outcome is written after its entries
    recent = {job.token for job in jobs_of_interest(news.history)}
    for allocation in news.history.allocations:
        offset, outcome = known.get(allocation.token, (0, None))
        if allocation.started and (outcome is None or allocation.token in recent):
            journal = read_journal(directory.allocation(allocation.number).journal, offset)
            news.entries[allocation.number] = list(itertools.islice(journal, BATCH))
            if len(news.entries[allocation.number]) == BATCH:
                news.whole = False
                break
    return news


class _Indexer:
    def __init__(self, session: Session, arm: Arm, news: _News, jobs: Observation, now: float) -> None:
        self._session = session
        self._arm = arm
        self._news = news
        self._history = news.history
        self._jobs = jobs
        self._now = now
        self._attempt = arm.attempts[-1]
        self._events: list[Event] = []

    def apply(self) -> None:
        for request in self._history.requests[self._arm.requests_read :]:
            self._events.append(Event(time=request.time, kind=request.kind, message=request.reason, by=request.by))
        if len(self._history.requests) > self._arm.requests_read:
            self._arm.requests_read = len(self._history.requests)
            self._arm.spec = self._history.spec.stored()
        for allocation in self._history.allocations:
            self._apply_allocation(allocation)
        for event in sorted(self._events, key=lambda event: event.time):
            event.arm_id = self._arm.id
            self._session.add(event)
        self._count()
        if self._news.whole:
            self._apply_state()
        if self._events or any(self._news.entries.values()) or self._session.is_modified(self._arm):
            self._arm.version += 1

    def _apply_allocation(self, allocation: records.Allocation) -> None:
        def note(time: float, kind: str, message: str) -> None:
            place = {"attempt": self._attempt.number, "allocation": allocation.number}
            self._events.append(Event(time=time, kind=kind, message=message, **place))

        if allocation.number > len(self._attempt.allocations):
            queued_at = allocation.intent.time
            self._attempt.allocations.append(
                Allocation(number=allocation.number, token=allocation.token, queued_at=queued_at)
            )
            self._session.flush()
        row = self._attempt.allocations[allocation.number - 1]
        if allocation.job_id and row.job_id is None:
            row.job_id = allocation.job_id
            note(row.queued_at, "queued", f"Queued as job {row.job_id}.")
        if allocation.start and allocation.started and row.started_at is None:
            row.started_at, row.nodes = allocation.start.time, allocation.start.nodes
            note(row.started_at, "started", f"Job {row.job_id} started on {row.nodes}.")
        if entries := self._news.entries.get(allocation.number):
            ingest(self._session, self._attempt, row, [entry for entry, _ in entries])
            row.journal_offset = entries[-1][1]
            for entry, _ in entries:
                if "message" in entry:
                    note(entry["time"], entry["kind"], entry["message"])
        if (ending := allocation.ending) and row.outcome is None and self._news.whole:
            row.outcome, row.reason, row.ended_at = ending.outcome.value, ending.reason, ending.time
            note(ending.time, "ended", f"Ended: {ending.outcome.replace('_', ' ')}. {ending.reason}")
        if (status := self._jobs.get(allocation.token)) and status.state:
            row.scheduler_state, row.scheduler_reason = status.state, status.reason

    def _count(self) -> None:
        """Work out, from the newest allocation back, which updates still count."""
        redone_after: int | None = None
        newest: tuple[Allocation, int] | None = None
        for row, allocation in reversed(list(zip(self._attempt.allocations, self._history.allocations, strict=False))):
            if row.resumed_from is None:
                continue
            if redone_after is None:
                cut_short = allocation.ending and allocation.ending.outcome is not Outcome.FINISHED
                row.counts_until = (allocation.ending.sealed or 0) if allocation.ending and cut_short else None
            else:
                row.counts_until = redone_after
            redone_after = row.resumed_from if redone_after is None else min(redone_after, row.resumed_from)
            reached = min(n for n in (row.last_update or 0, row.counts_until) if n is not None)
            if newest is None and reached > row.resumed_from:
                newest = row, reached
        latest = self._session.get(Update, (newest[0].id, newest[1])) if newest else None
        self._arm.last_update = newest[1] if newest else redone_after or 0
        self._arm.metrics = latest.metrics if latest else {}
        self._arm.seconds_per_update = next(filter(None, map(_pace, reversed(self._attempt.allocations))), None)
        self._arm.until = min((n for n in (self._history.spec.target, self._attempt.total) if n), default=None)

    def _apply_state(self) -> None:
        # The last reason that the scheduler gave, also when it was not asked this time.
        known = {row.token: JobStatus(Phase.PENDING, reason=row.scheduler_reason) for row in self._attempt.allocations}
        state, reason = state_of(self._history, known)
        set_state(self._session, self._arm, state, reason, self._now)
        jobs = [self._jobs.get(job.token) for job in jobs_of_interest(self._history)]
        lingering = any(job.alive if job else self._arm.active for job in jobs)
        self._arm.active = state.moving or lingering or bool(self._history.open_numbers)


def _pace(row: Allocation) -> float | None:
    updates = (row.last_update or 0) - (row.first_update or 0)
    return ((row.last_update_at or 0.0) - (row.first_update_at or 0.0)) / updates if updates else None
