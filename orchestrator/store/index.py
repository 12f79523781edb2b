"""Brings one arm's rows up to date with its directory. Doing it twice changes nothing.

Files are read outside any transaction, and applied only if the arm's version is still the one that was seen.
"""

import itertools

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import read_journal
from orchestrator.model.history import History
from orchestrator.model.observation import JobStatus, Observation, Phase, jobs_of_interest
from orchestrator.model.records import State
from orchestrator.model.secrets import Masker, shown_params
from orchestrator.rules.advice import next_step
from orchestrator.rules.state import after_status, state_of
from orchestrator.store.attempts import AttemptIndexer, News
from orchestrator.store.database import Database
from orchestrator.store.entries import parse_entry
from orchestrator.store.models import Allocation, Arm, Attempt, Event
from orchestrator.store.rest import describe_rest

BATCH = 10_000
_LINGERS_AT_MOST = 3600.0


def index(
    database: Database,
    arm_id: int,
    directory: ArmDirectory,
    jobs: Observation,
    now: float,
    settled: History | None = None,
) -> None:
    """`settled` is the history in which the chain rule has just found nothing to do."""
    while True:
        with database.read() as session:
            version, rest = session.execute(select(Arm.version, Arm.rest).where(Arm.id == arm_id)).one()
            columns = select(Allocation.token, Allocation.journal_offset, Allocation.outcome)
            known = {
                row[0]: (row[1], row[2])
                for row in session.execute(columns.join(Attempt).where(Attempt.arm_id == arm_id))
            }
        news = [_read(attempt, known) for attempt in directory.attempts()]
        if news[-1].history == settled and all(each.whole for each in news):
            offsets = {each.number: known.get(each.token, (0, None))[0] for each in settled.allocations}
            offsets |= {number: entries[-1][1] for number, entries in news[-1].entries.items() if entries}
            rest = describe_rest(directory, [each.history for each in news], offsets, jobs, rest)
        else:
            rest = None
        with database.write() as session:
            arm = lock_arm(session, arm_id)
            if arm.version != version or news[-1].history.replaced_by:
                continue
            arm.rest = rest
            _apply(session, arm, news, jobs, now)
        if all(each.whole for each in news):
            return


def lock_arm(session: Session, arm_id: int) -> Arm:
    """On SQLite, the write transaction itself is the lock."""
    return session.scalars(select(Arm).where(Arm.id == arm_id).with_for_update(of=Arm)).one()


def set_state(session: Session, arm: Arm, state: State, reason: str, now: float) -> None:
    if arm.state != state:
        alert = "completed" if state is State.COMPLETED else None  # the event of a failure is its request
        session.add(Event(arm_id=arm.id, time=now, kind="state", message=f"Now {state}.", alert=alert))
    arm.state, arm.reason = state.value, reason


def wake(database: Database, arm_id: int) -> None:
    """Have the reconciler look at an arm, even if the caller dies before it can."""
    with database.write() as session:
        session.execute(update(Arm).where(Arm.id == arm_id).values(active=True, rest=None, version=Arm.version + 1))


def _read(directory: ArmDirectory, known: dict[str, tuple[int, str | None]]) -> News:
    news = News(directory.history())  # before the journals: an outcome is written after its entries
    recent = {job.token for job in jobs_of_interest(news.history)}
    for allocation in news.history.allocations:
        offset, outcome = known.get(allocation.token, (0, None))
        if allocation.started and (outcome is None or allocation.token in recent):
            journal = read_journal(directory.allocation(allocation.number).journal, offset, parse_entry)
            news.entries[allocation.number] = list(itertools.islice(journal, BATCH))
            if len(news.entries[allocation.number]) == BATCH:
                news.whole = False
                break
    return news


def _apply(session: Session, arm: Arm, news: list[News], jobs: Observation, now: float) -> None:
    history = news[-1].history
    mask = Masker(history.specs)
    requests = history.requests[arm.requests_read :]
    events = [
        Event(
            time=each.time,
            kind="pruned" if each.deleted else each.kind,
            message=each.reason,
            by=each.by,
            alert="failed" if each.kind == "fail" else None,
        )
        for each in requests
    ]
    if requests:
        arm.requests_read = len(history.requests)
    if requests and not history.spec.outline:
        arm.spec, arm.digest, arm.params = history.spec.stored(), history.spec.digest, shown_params(history.spec)
    while len(arm.attempts) < len(news):
        arm.attempts[-1].live = False
        session.flush()  # only one may be live, at every moment
        arm.attempts.append(Attempt(number=len(arm.attempts) + 1))
        session.flush()
    for attempt, each in zip(arm.attempts, news, strict=True):
        _drop_strays(session, attempt, each.history)
        events += AttemptIndexer(session, arm, attempt, each, jobs, mask).apply()
    for event in sorted(events, key=lambda event: event.time):
        event.arm_id, event.message = arm.id, mask(event.message)
        session.add(event)
    before = arm.state, arm.reason, arm.active
    if all(each.whole for each in news):
        _apply_state(session, arm, [each.history for each in news], jobs, now, mask)
    if events or any(any(each.entries.values()) for each in news) or before != (arm.state, arm.reason, arm.active):
        arm.version += 1
        _note_change(arm, history, now)


def _drop_strays(session: Session, attempt: Attempt, history: History) -> None:
    """An allocation that was begun just after a hand-off never trains, and gives way when the arm comes back."""
    kept = sum(
        1
        for _ in itertools.takewhile(
            lambda pair: pair[0].token == pair[1].token, zip(attempt.allocations, history.allocations, strict=False)
        )
    )
    if history.adoption and kept < min(len(attempt.allocations), len(history.allocations)):
        for row in attempt.allocations[kept:]:
            session.delete(row)
        session.flush()
        session.expire(attempt, ["allocations"])


def _apply_state(
    session: Session, arm: Arm, histories: list[History], jobs: Observation, now: float, mask: Masker
) -> None:
    history = histories[-1]
    # The last reason that the scheduler gave, also when it was not asked this time.
    known = {row.token: JobStatus(Phase.PENDING, reason=row.scheduler_reason) for row in arm.attempts[-1].allocations}
    state, reason = state_of(history, known)
    set_state(session, arm, state, mask(reason), min(now, _last_moment(history)))
    after = after_status(history)
    if after and after.state is State.FAILED != arm.after_state:
        session.add(Event(arm_id=arm.id, time=now, kind="after", message=mask(after.reason), alert="failed"))
    arm.after_state, arm.after_reason = (after.state.value, mask(after.reason)) if after else (None, None)
    arm.next_step = next_step(history, state, reason, after)
    statuses = [jobs.get(job.token) for each in histories for job in jobs_of_interest(each)]
    # There is never any news of another user's jobs.
    unknown = arm.active and now - _last_moment(history) < _LINGERS_AT_MOST
    lingering = any(status.alive if status else unknown for status in statuses)
    moving = state.moving or (after is not None and after.state.moving)
    arm.active = moving or lingering or any(each.open_numbers for each in histories)


def _last_moment(history: History) -> float:
    """When the arm came to be as it is, which may be long before anyone looks."""
    records = (record for each in history.allocations for record in (each.start, each.ending))
    return max(record.time for record in (history.arm, *history.requests, *records) if record)


def _note_change(arm: Arm, history: History, now: float) -> None:
    rows = [row for attempt in arm.attempts for row in attempt.allocations]
    arm.changed_at = then = min(now, max([_last_moment(history), *(row.last_update_at or 0.0 for row in rows)]))
    arm.gpu_seconds = sum(
        row.gpus * max(0.0, (row.ended_at or then) - row.started_at) for row in rows if row.started_at
    )
    arm.gpus = sum(row.gpus for row in rows if row.started_at and row.ended_at is None)
