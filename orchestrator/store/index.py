"""Brings one arm's rows up to date with its directory. Doing it twice changes nothing.

Files are read outside any transaction, and applied only if the arm's version is still the one that was seen.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from sqlalchemy import bindparam, select, update
from sqlalchemy.orm import Session

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluations_of
from orchestrator.armdir.journal import read_journal
from orchestrator.model.evaluation import Evaluation
from orchestrator.model.history import Allocation, History
from orchestrator.model.labels import labels_of
from orchestrator.model.observation import JobStatus, Observation, Phase, jobs_of_interest
from orchestrator.model.records import (
    AdoptRequest,
    AmendRequest,
    ArmRecord,
    CancelRequest,
    FailRequest,
    Outcome,
    RenameRequest,
    Request,
    State,
    spec_in,
)
from orchestrator.model.secrets import Masker, shown_params
from orchestrator.rules.evaluations import is_unsettled
from orchestrator.rules.race import dropped_shapes
from orchestrator.rules.state import after_status, next_step, state_of
from orchestrator.rules.waits import eligible_since
from orchestrator.store import records
from orchestrator.store.database import Database
from orchestrator.store.evaluations import counting_row, index_evaluations
from orchestrator.store.forecasts import note_forecast
from orchestrator.store.ingest import JournalPortion, forget_deleted, ingest, replace_checkpoints
from orchestrator.store.results import results_of, results_with, setting_of
from orchestrator.store.shapes import place_of, why_dropped
from orchestrator.store.sketches import store_sketches
from orchestrator.store.tables import AllocationRow, ArmRow, AttemptRow, EventRow, UpdateRow
from orchestrator.store.trouble import note_trouble
from orchestrator.store.unchanged import describe_rest
from trainonce.entries import FellBackEntry

BATCH = 25_000
_LINGERS_AT_MOST = 3600.0


@dataclass
class News:
    """Of one attempt."""

    history: History
    portions: dict[int, JournalPortion] = field(default_factory=dict)
    evaluations: list[Evaluation] = field(default_factory=list)
    whole: bool = True  # no journal has more to read
    lags: bool = False  # but this host cannot see it yet
    purged: set[int] = field(default_factory=set)  # the allocations whose journals were gone before they were read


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
            if (
                seen := session.execute(select(ArmRow.version, ArmRow.rest).where(ArmRow.id == arm_id)).first()
            ) is None:
                return  # it has been deleted
            version, rest = seen
            columns = select(AllocationRow.token, AllocationRow.journal_offset, AllocationRow.outcome)
            known = {
                row[0]: (row[1], row[2])
                for row in session.execute(columns.join(AttemptRow).where(AttemptRow.arm_id == arm_id))
            }
        news = [_read(attempt, known, now) for attempt in directory.attempts()]
        evaluating = any(is_unsettled(evaluation) for each in news for evaluation in each.evaluations)
        if news[-1].history == settled and all(each.whole for each in news) and not evaluating:
            offsets = {each.number: known.get(each.token, (0, None))[0] for each in settled.allocations}
            offsets |= {number: portion.end for number, portion in news[-1].portions.items()}
            rest = describe_rest(directory, [each.history for each in news], offsets, jobs, rest)
        else:
            rest = None
        with database.write() as session:
            arm = lock_arm(session, arm_id) if session.get(ArmRow, arm_id) else None
            if arm is None or arm.version != version or news[-1].history.replaced_by:
                continue
            arm.rest = rest
            records.keep(session, arm, directory, news[-1].history)
            _apply(session, arm, news, jobs, now)
        if all(each.whole or each.lags for each in news):
            return


def index_held(session: Session, arms: Mapping[int, ArmRecord]) -> None:
    """What `index` comes to for arms that were submitted on hold, and whose directories have only their records."""
    rows = [
        {
            "arm": arm_id,
            "reason": state_of(History(record, (), (), 1), {})[1],
            "results": results_with({}, setting_of(record.spec.stored()), record.spec),
        }
        for arm_id, record in arms.items()
    ]
    change = update(ArmRow).where(ArmRow.id == bindparam("arm")).values(active=False, version=ArmRow.version + 1)
    if rows:
        session.connection().execute(change, rows)


def lock_arm(session: Session, arm_id: int) -> ArmRow:
    """On SQLite, the write transaction itself is the lock."""
    return session.scalars(select(ArmRow).where(ArmRow.id == arm_id).with_for_update(of=ArmRow)).one()


def set_state(session: Session, arm: ArmRow, state: State, reason: str, now: float) -> None:
    if arm.state != state:
        alert = "completed" if state is State.COMPLETED else None  # the event of a failure is its request
        session.add(EventRow(arm_id=arm.id, time=now, kind="state", message=f"Now {state}.", alert=alert))
    arm.state, arm.reason = state.value, reason


def wake(database: Database, arm_id: int) -> None:
    """Have the reconciler look at an arm, even if the caller dies before it can."""
    with database.write() as session:
        session.execute(
            update(ArmRow).where(ArmRow.id == arm_id).values(active=True, rest=None, version=ArmRow.version + 1)
        )


def _read(directory: ArmDirectory, known: dict[str, tuple[int, str | None]], now: float) -> News:
    news = News(directory.history())  # before the journals: an outcome is written after its entries
    news.evaluations = evaluations_of(directory, news.history)
    recent = {job.token for job in jobs_of_interest(news.history)}
    for allocation in news.history.allocations:
        offset, outcome = known.get(allocation.token, (0, None))
        if allocation.started and (outcome is None or allocation.token in recent):
            journal = read_journal(directory.allocation(allocation.number).journal, offset)
            portion = news.portions[allocation.number] = JournalPortion(itertools.islice(journal, BATCH), offset)
            if portion.size == BATCH:
                news.whole = False
                break
            ending, read = allocation.ending, portion.end
            fresh = ending and now - ending.time <= news.history.site.visible_within
            if ending and fresh and read < (ending.journal_size or 0) and allocation in news.history.allocations_here:
                news.whole, news.lags = False, True
                break
            must_show = ending and ending.startup_seconds and not fresh
            if must_show and not directory.storage.exists(directory.allocation(allocation.number).journal):
                news.purged.add(allocation.number)
    return news


def _apply(session: Session, arm: ArmRow, news: list[News], jobs: Observation, now: float) -> None:
    history = news[-1].history
    mask = Masker(history.specs)
    requests = history.requests[arm.requests_read :]
    events = [
        EventRow(
            time=each.time,
            kind=_kind_of(each),
            message=each.reason,
            by=each.by,
            alert=_alert_of(each),
        )
        for each in requests
    ]
    if requests:
        arm.requests_read, labels = len(history.requests), labels_of(history)
        arm.tags, arm.note = labels.tags, labels.note and mask(labels.note)
    if any(map(spec_in, requests)):
        arm.scheduler_start = None  # its job may have been replaced
    if requests and not history.spec.outline:
        arm.spec, arm.digest, arm.params = history.spec.stored(), history.spec.digest, shown_params(history.spec)
        arm.family = history.spec.family
    while len(arm.attempts) < len(news):
        arm.attempts[-1].live = False
        session.flush()  # only one may be live, at every moment
        arm.attempts.append(AttemptRow(number=len(arm.attempts) + 1))
        session.flush()
    for attempt, each in zip(arm.attempts, news, strict=True):
        _drop_strays(session, attempt, each.history)
        events += AttemptIndexer(session, arm, attempt, each, jobs, mask).apply()
        _place_shapes(attempt, each.history, mask, anew=bool(requests))
        events += index_evaluations(session, attempt, each.evaluations, mask, now) if each.whole else []
    if news[-1].evaluations:
        _show_the_latest(session, arm)
    for event in sorted(events, key=lambda event: event.time):
        event.arm_id, event.message = arm.id, mask(event.message)
        session.add(event)
    before = arm.state, arm.reason, arm.active, arm.evaluations
    if all(each.whole for each in news):
        _apply_state(session, arm, news, jobs, now, mask)
    changed = before != (arm.state, arm.reason, arm.active, arm.evaluations)
    if events or changed or any(portion.size for each in news for portion in each.portions.values()):
        arm.version += 1
        _note_change(arm, news, now)
        arm.results = None if arm.state in (State.RUNNING, State.STOPPING) else results_of(session, arm, history.spec)
        store_sketches(session, arm, moving=State(arm.state).moving)


def _place_shapes(attempt: AttemptRow, history: History, mask: Masker, *, anew: bool) -> None:
    shapes = history.spec.resources.shapes
    for row, allocation in zip(attempt.allocations, history.allocations, strict=False):
        if anew or row.differs is None:
            row.shape, differs = place_of(allocation.intent, shapes)
            row.differs = mask.within(differs)


def _kind_of(request: Request) -> str:
    if isinstance(request, AmendRequest) and (request.deleted or request.labels):
        return "pruned" if request.deleted else "label"
    return "hold" if isinstance(request, CancelRequest) and request.hold else request.kind


def _show_the_latest(session: Session, arm: ArmRow) -> None:
    """An evaluation may just have added to the newest update."""
    row = counting_row(arm.attempts[-1], arm.last_update)
    if latest := row and session.get(UpdateRow, (row.id, arm.last_update)):
        arm.metrics = latest.metrics


def _alert_of(request: Request) -> str | None:
    if isinstance(request, CancelRequest) and (request.who or request.hold):
        return "cancelled"
    return "failed" if isinstance(request, FailRequest) and not request.of_origin else None


def _drop_strays(session: Session, attempt: AttemptRow, history: History) -> None:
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


def _apply_state(session: Session, arm: ArmRow, news: list[News], jobs: Observation, now: float, mask: Masker) -> None:
    histories, history = [each.history for each in news], news[-1].history
    # The last reason that the scheduler gave, also when it was not asked this time.
    known = {row.token: JobStatus(Phase.PENDING, reason=row.scheduler_reason) for row in arm.attempts[-1].allocations}
    state, reason = state_of(history, known)
    set_state(session, arm, state, mask(reason), min(now, _last_moment(history)))
    after = after_status(history)
    if after and after.state is State.FAILED != arm.after_state:
        session.add(EventRow(arm_id=arm.id, time=now, kind="after", message=mask(after.reason), alert="failed"))
    arm.after_state, arm.after_reason = (after.state.value, mask(after.reason)) if after else (None, None)
    arm.evaluations = dict(Counter(row.state for row in arm.attempts[-1].evaluations if row.counts))
    arm.archived = labels_of(history).archived or (arm.archived and state is State.HANDED_OFF)
    arm.next_step = None if arm.archived else next_step(history, state, reason, after, [*map(State, arm.evaluations)])
    note_trouble(arm, history)
    note_forecast(arm, history, jobs)
    arm.dropped_shapes = {str(number): mask(why_dropped(ending)) for number, ending in dropped_shapes(history).items()}
    statuses = [jobs.get(job.token) for each in histories for job in jobs_of_interest(each)]
    # There is never any news of another user's jobs.
    unknown = arm.active and now - _last_moment(history) < _LINGERS_AT_MOST
    lingering = any(status.alive if status else unknown for status in statuses)
    moving = state.moving or (after is not None and after.state.moving)
    moving |= any(is_unsettled(evaluation) for each in news for evaluation in each.evaluations)
    arm.active = moving or lingering or any(each.open_numbers for each in histories)


def _last_moment(history: History) -> float:
    """When the arm came to be as it is, which may be long before anyone looks."""
    records = (record for each in history.allocations for record in (each.start, each.ending))
    return max(record.time for record in (history.arm, *history.requests, *records) if record)


def _note_change(arm: ArmRow, news: list[News], now: float) -> None:
    history, evaluations = news[-1].history, [evaluation for each in news for evaluation in each.evaluations]
    rows = [row for attempt in arm.attempts for row in attempt.allocations]
    arm.changed_at = then = min(
        now, max([*map(_last_moment, (history, *evaluations)), *(row.last_update_at or 0.0 for row in rows)])
    )
    arm.gpu_seconds = sum(
        row.gpus * max(0.0, (row.ended_at or then) - row.started_at) for row in rows if row.started_at
    )
    arm.gpu_seconds += sum(each.gpu_seconds(then) for each in evaluations)
    arm.gpus = sum(row.gpus for row in rows if row.started_at and row.ended_at is None)
    arm.gpus += sum(job.intent.resources.gpus for each in evaluations for job in each.allocations if job.running)


class AttemptIndexer:
    """Brings one attempt's allocations, updates and checkpoints up to date, and says which events that makes."""

    def __init__(
        self, session: Session, arm: ArmRow, attempt: AttemptRow, news: News, jobs: Observation, mask: Masker
    ) -> None:
        self._session = session
        self._arm = arm
        self._attempt = attempt
        self._news = news
        self._history = news.history
        self._jobs = jobs
        self._mask = mask
        self._events: list[EventRow] = []
        self._renames = [each for each in news.history.requests if isinstance(each, RenameRequest)]

    def apply(self) -> list[EventRow]:
        for row in self._attempt.checkpoints if self._renames else ():
            row.path = self._renamed(row.path)
        self._apply_adoptions(0)
        for allocation in self._history.allocations:
            self._apply_allocation(allocation)
            self._apply_adoptions(allocation.number)
        self._apply_deletions()
        self._count()
        return self._events

    def _apply_adoptions(self, after: int) -> None:
        """The journals so far speak of checkpoints on another cluster."""
        adoptions = [request for request in self._history.own_requests if isinstance(request, AdoptRequest)]
        if self._news.whole or after < max(self._news.portions):
            for request in itertools.takewhile(lambda each: each.after <= after, adoptions[self._attempt.adoptions :]):
                replace_checkpoints(self._session, self._attempt, request.checkpoints, self._renamed)
                self._attempt.adoptions += 1

    def _apply_deletions(self) -> None:
        """Those by a command, unless a later job has saved the same update again."""
        for request in (each for each in self._history.own_requests if isinstance(each, AmendRequest)):
            later = (save[0] for row in self._attempt.allocations[request.after :] for save in row.saves)
            if request.deleted and request.deleted not in later:
                forget_deleted(self._session, self._attempt, request.deleted)
        for rollback in self._history.rollbacks:
            again = {save[0] for row in self._attempt.allocations[rollback.after :] for save in row.saves}
            for number in {each.number for each in self._attempt.checkpoints if each.number > rollback.to} - again:
                forget_deleted(self._session, self._attempt, number)

    def _renamed(self, path: str) -> str:
        """The journals name the directory as it was."""
        for request in self._renames:
            if path.startswith(before := f"{request.spec.directory.with_name(request.was)}/"):
                path = f"{request.spec.directory}/{path.removeprefix(before)}"
        return path

    def _apply_allocation(self, allocation: Allocation) -> None:
        def note(time: float, kind: str, message: str, alert: str | None = None) -> None:
            place = {"attempt": self._attempt.number, "allocation": allocation.number}
            self._events.append(EventRow(time=time, kind=kind, message=message, alert=alert, **place))

        if allocation.number > len(self._attempt.allocations):
            intent = allocation.intent
            self._attempt.allocations.append(
                AllocationRow(
                    number=allocation.number,
                    token=intent.token,
                    purpose=intent.purpose,
                    gpus=intent.resources.gpus * intent.resources.nodes,
                    in_place=intent.in_place,
                    queued_at=intent.time,
                )
            )
            self._session.flush()
        row = self._attempt.allocations[allocation.number - 1]
        if allocation.job_id and row.job_id is None:
            row.job_id = allocation.job_id
            if not row.in_place:
                how = "Joined in" if allocation.intent.joined else "Queued as"
                note(row.queued_at, "queued", f"{how} job {row.job_id}.")
        here = allocation.number > len(self._history.allocations) - len(self._history.allocations_here)
        if row.outcome is None and here and (allocation.started or allocation.pending):
            row.eligible_at = eligible_since(self._history, allocation)
        if allocation.start and allocation.started and row.started_at is None:
            row.started_at, row.nodes = allocation.start.time, allocation.start.nodes
            how = "went on in place," if row.in_place else "started"
            note(row.started_at, "started", f"Job {row.job_id} {how} on {row.nodes}.")
        if (portion := self._news.portions.get(allocation.number)) and portion.size:
            ingest(self._session, self._attempt, row, portion, self._renamed)
            row.journal_offset = portion.end
            for entry in portion.entries:
                if entry.message is not None:
                    note(
                        entry.time, entry.kind, entry.message, entry.kind if isinstance(entry, FellBackEntry) else None
                    )
        if (ending := allocation.ending) and row.outcome is None and self._news.whole:
            row.outcome, row.reason, row.ended_at = ending.outcome.value, self._mask(ending.reason), ending.time
            row.stood_aside = allocation.stood_aside
            row.failed_rank, row.failed_node, row.log = (
                ending.failed_rank,
                ending.failed_node,
                [*map(self._mask, ending.log)],
            )
            if allocation.number in self._news.purged:
                message = "is gone, as after a purge, so some of its updates may be missing from the curve."
                note(ending.time, "warning", f"The journal of allocation {allocation.number} {message}")
            note(
                ending.time,
                "ended",
                f"Ended: {ending.outcome.replace('_', ' ')}. {ending.reason}",
                "hung" if ending.outcome is Outcome.HANG else None,
            )
        if (status := self._jobs.get(allocation.token)) and status.state:
            row.scheduler_state, row.scheduler_reason = status.state, status.reason
            row.time_limit = status.time_limit if status.time_limit and math.isfinite(status.time_limit) else None

    def _count(self) -> None:
        """Work out, from the newest allocation back, which updates still count."""
        redone_after: int | None = None
        newest: tuple[AllocationRow, int] | None = None
        for row, allocation in reversed(list(zip(self._attempt.allocations, self._history.allocations, strict=False))):
            if row.resumed_from is None:
                continue
            if redone_after is None:
                ending = allocation.ending
                open_ended = ending and ending.outcome is Outcome.FINISHED and ending.until is None
                row.counts_until = (ending.sealed or 0) if ending and not open_ended else None
            else:
                row.counts_until = redone_after
            if (kept := self._history.kept_of(row.number)) is not None:
                row.counts_until = kept if row.counts_until is None else min(kept, row.counts_until)
            redone_after = min(n for n in (redone_after, row.resumed_from, kept) if n is not None)
            reached = min(n for n in (row.last_update or 0, row.counts_until) if n is not None)
            if newest is None and reached > row.resumed_from:
                newest = row, reached
        if self._history.replaced_by:
            return
        latest = self._session.get(UpdateRow, (newest[0].id, newest[1])) if newest else None
        self._arm.last_update = newest[1] if newest else redone_after or 0
        self._arm.metrics = latest.metrics if latest else {}
        self._arm.updated_at = latest.time if latest else None
        self._arm.loss = loss if isinstance(loss := self._arm.metrics.get("loss"), float) else None
        self._arm.seconds_per_update = next((row.pace for row in reversed(self._attempt.allocations) if row.pace), None)
        self._arm.until = min((n for n in (self._history.spec.target, self._attempt.total) if n), default=None)
