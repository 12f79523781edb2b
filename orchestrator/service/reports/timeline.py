"""An arm's allocations on the clock: where the time of each went, and its goodput."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, get_args

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from orchestrator.model.records import Activity
from orchestrator.schemas.views import SaveView, SpanView, Timeline
from orchestrator.service.context import Context
from orchestrator.store.queries import get_arm, turns_in_the_queue
from orchestrator.store.tables import AllocationRow, ArmRow, AttemptRow, UpdateRow

_LAG = 10.0  # before a journal is seen


class TimedSave(NamedTuple):
    update: int
    ended: float
    seconds: float


class Span(NamedTuple):
    phase: Activity
    start: float
    end: float


@dataclass(frozen=True)
class Moments:
    eligible: float  # when it began to wait for nodes
    started: float
    ended: float  # now, if it lives
    training: float | None = None
    counted: float | None = None  # the last update that counts; None if training goes on and all do
    reported: float | None = None  # the last update of all
    saves: Sequence[TimedSave] = ()


def timeline(context: Context, campaign: str, arm: str) -> Timeline:
    with context.database.read() as session:
        whole = selectinload(ArmRow.attempts).selectinload(AttemptRow.allocations).undefer(AllocationRow.saves)
        query = select(ArmRow).where(ArmRow.id == get_arm(session, campaign, arm).id).options(whole)
        return _timeline(session, session.scalars(query).one(), context.clock.now())


def _timeline(session: Session, arm: ArmRow, now: float) -> Timeline:
    spans, saves = [], []
    for attempt, row, waited, _, counts in turns_in_the_queue(arm, now):
        moments = _moments(session, row, (row.started_at or now) - waited * counts, now)
        spans += [
            SpanView(attempt=attempt.number, allocation=row.number, phase=phase, start=round(a, 3), end=round(b, 3))
            for phase, a, b in spans_of(moments)
            if row.purpose == "train" or phase == "queued"
        ]
        saves += [SaveView(attempt=attempt.number, update=save.update, time=save.ended) for save in moments.saves]
    totals = {
        phase: sum(span.end - span.start for span in spans if span.phase == phase) for phase in get_args(Activity)
    }
    allocated = sum(totals.values()) - totals["queued"]
    goodput = totals["training"] / allocated if allocated else None
    return Timeline(spans=spans, saves=saves, seconds=totals, allocated=allocated, goodput=goodput)


def _moments(session: Session, row: AllocationRow, eligible: float, now: float) -> Moments:
    if row.started_at is None:
        return Moments(eligible, started=now, ended=now)
    saves = [TimedSave(int(update), ended, seconds) for update, ended, seconds in row.saves]
    counted = reported = row.last_update_at or row.training_at
    if row.ended_at is None and not _is_overdue(session, row, saves, now):
        counted = reported = None
    if row.counts_until is not None and row.counts_until < (row.last_update or 0):
        kept = select(UpdateRow.time).where(UpdateRow.allocation_id == row.id, UpdateRow.number <= row.counts_until)
        logged = session.scalar(kept.order_by(UpdateRow.number.desc()).limit(1)) or row.training_at or 0.0
        # The log may have left out the update that was saved.
        counted = max([logged, *(save.ended - save.seconds for save in saves if save.update <= row.counts_until)])
    return Moments(eligible, row.started_at, row.ended_at or now, row.training_at, counted, reported, saves)


def _is_overdue(session: Session, row: AllocationRow, saves: list[TimedSave], now: float) -> bool:
    """Whether a running job has been silent for much longer than it lately was between updates."""
    newest = select(UpdateRow.time).where(UpdateRow.allocation_id == row.id).order_by(UpdateRow.number.desc()).limit(20)
    times = session.scalars(newest).all()
    usual = max((later - earlier for later, earlier in pairwise(times)), default=math.inf)
    return bool(times) and now - times[0] > _LAG + 2 * usual + max((save.seconds for save in saves), default=0.0)


def spans_of(moments: Moments) -> list[Span]:
    """They follow one another without a gap. The times come from several clocks, so none is trusted to be in order."""
    edges: list[tuple[Activity, float | None]] = [("queued", moments.started), ("starting", moments.training)]
    edges += [("training", moments.counted), ("redone", moments.reported), ("other", moments.ended)]
    spans, start = list[Span](), min(moments.eligible, moments.started)
    for phase, edge in edges:
        end = max(start, moments.ended if edge is None else min(edge, max(moments.ended, moments.started)))
        spans += _around_saves(Span(phase, start, end), moments.saves)
        start = end
    return [span for span in spans if span.end > span.start]


def _around_saves(span: Span, saves: Sequence[TimedSave]) -> Iterator[Span]:
    start = span.start
    for save in saves if span.phase != "queued" else ():
        begins, ends = max(start, save.ended - save.seconds), min(span.end, save.ended)
        if begins < ends:
            yield from (Span(span.phase, start, begins), Span("saving", begins, ends))
            start = ends
    yield Span(span.phase, start, span.end)
