"""Brings one arm's rows up to date with its directory. Doing it twice changes nothing.

Files are read outside any transaction, and applied only if the arm's version is still the one that was seen.
"""

import itertools
from dataclasses import dataclass, field

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from orchestrator.job.directory import ArmDirectory
from orchestrator.rules import history as records
from orchestrator.rules.after import after_status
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
    """Of one attempt."""

    history: History
    entries: dict[int, list[tuple[Record, int]]] = field(default_factory=dict)
    whole: bool = True  # no journal has more to read


def index(database: Database, arm_id: int, directory: ArmDirectory, jobs: Observation, now: float) -> None:
    while True:
        with database.read() as session:
            version = session.scalars(select(Arm.version).where(Arm.id == arm_id)).one()
            columns = select(Allocation.token, Allocation.journal_offset, Allocation.outcome)
            known = {
                row[0]: (row[1], row[2])
                for row in session.execute(columns.join(Attempt).where(Attempt.arm_id == arm_id))
            }
        news = [_read(attempt, known) for attempt in directory.attempts()]
        with database.write() as session:
            arm = lock_arm(session, arm_id)
            if arm.version != version or news[-1].history.replaced_by:
                continue
            _apply(session, arm, news, jobs, now)
        if all(each.whole for each in news):
            return


def lock_arm(session: Session, arm_id: int) -> Arm:
    """On SQLite, the write transaction itself is the lock."""
    return session.scalars(select(Arm).where(Arm.id == arm_id).with_for_update(of=Arm)).one()


def set_state(session: Session, arm: Arm, state: State, reason: str, now: float) -> None:
    if arm.state != state:
        session.add(Event(arm_id=arm.id, time=now, kind="state", message=f"Now {state}."))
    arm.state, arm.reason = state.value, reason


def wake(database: Database, arm_id: int) -> None:
    """Have the reconciler look at an arm, even if the caller dies before it can."""
    with database.write() as session:
        session.execute(update(Arm).where(Arm.id == arm_id).values(active=True, version=Arm.version + 1))


def _read(directory: ArmDirectory, known: dict[str, tuple[int, str | None]]) -> _News:
    news = _News(directory.history())  # before the journals: an outcome is written after its entries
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


def _apply(session: Session, arm: Arm, news: list[_News], jobs: Observation, now: float) -> None:
    history = news[-1].history
    requests = history.requests[arm.requests_read :]
    events = [Event(time=each.time, kind=each.kind, message=each.reason, by=each.by) for each in requests]
    if requests:
        arm.requests_read, arm.spec, arm.digest = len(history.requests), history.spec.stored(), history.spec.digest
    while len(arm.attempts) < len(news):
        arm.attempts[-1].live = False
        session.flush()  # only one may be live, at every moment
        arm.attempts.append(Attempt(number=len(arm.attempts) + 1))
        session.flush()
    for attempt, each in zip(arm.attempts, news, strict=True):
        events += _AttemptIndexer(session, arm, attempt, each, jobs).apply()
    for event in sorted(events, key=lambda event: event.time):
        event.arm_id = arm.id
        session.add(event)
    before = arm.state, arm.reason, arm.active
    if all(each.whole for each in news):
        _apply_state(session, arm, [each.history for each in news], jobs, now)
    if events or any(any(each.entries.values()) for each in news) or before != (arm.state, arm.reason, arm.active):
        arm.version += 1


def _apply_state(session: Session, arm: Arm, histories: list[History], jobs: Observation, now: float) -> None:
    # The last reason that the scheduler gave, also when it was not asked this time.
    known = {row.token: JobStatus(Phase.PENDING, reason=row.scheduler_reason) for row in arm.attempts[-1].allocations}
    state, reason = state_of(histories[-1], known)
    set_state(session, arm, state, reason, now)
    statuses = [jobs.get(job.token) for history in histories for job in jobs_of_interest(history)]
    lingering = any(status.alive if status else arm.active for status in statuses)
    after = after_status(histories[-1])
    arm.after_state, arm.after_reason = (after.state.value, after.reason) if after else (None, None)
    moving = state.moving or (after is not None and after.state.moving)
    arm.active = moving or lingering or any(history.open_numbers for history in histories)


class _AttemptIndexer:
    def __init__(self, session: Session, arm: Arm, attempt: Attempt, news: _News, jobs: Observation) -> None:
        self._session = session
        self._arm = arm
        self._attempt = attempt
        self._news = news
        self._history = news.history
        self._jobs = jobs
        self._events: list[Event] = []

    def apply(self) -> list[Event]:
        for allocation in self._history.allocations:
            self._apply_allocation(allocation)
        self._count()
        return self._events

    def _apply_allocation(self, allocation: records.Allocation) -> None:
        def note(time: float, kind: str, message: str) -> None:
            place = {"attempt": self._attempt.number, "allocation": allocation.number}
            self._events.append(Event(time=time, kind=kind, message=message, **place))

        if allocation.number > len(self._attempt.allocations):
            intent = allocation.intent
            self._attempt.allocations.append(
                Allocation(number=allocation.number, token=intent.token, purpose=intent.purpose, queued_at=intent.time)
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
            row.failed_rank, row.failed_node, row.log = ending.failed_rank, ending.failed_node, list(ending.log)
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
                ending = allocation.ending
                open_ended = ending and ending.outcome is Outcome.FINISHED and ending.until is None
                row.counts_until = (ending.sealed or 0) if ending and not open_ended else None
            else:
                row.counts_until = redone_after
            redone_after = row.resumed_from if redone_after is None else min(redone_after, row.resumed_from)
            reached = min(n for n in (row.last_update or 0, row.counts_until) if n is not None)
            if newest is None and reached > row.resumed_from:
                newest = row, reached
        if self._history.replaced_by:
            return
        latest = self._session.get(Update, (newest[0].id, newest[1])) if newest else None
        self._arm.last_update = newest[1] if newest else redone_after or 0
        self._arm.metrics = latest.metrics if latest else {}
        self._arm.seconds_per_update = next(filter(None, map(_pace, reversed(self._attempt.allocations))), None)
        self._arm.until = min((n for n in (self._history.spec.target, self._attempt.total) if n), default=None)


def _pace(row: Allocation) -> float | None:
    updates = (row.last_update or 0) - (row.first_update or 0)
    return ((row.last_update_at or 0.0) - (row.first_update_at or 0.0)) / updates if updates else None
