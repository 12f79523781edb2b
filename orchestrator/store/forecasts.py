"""Keeps what an arm's expected start and finish follow from, so that a list of arms has only to add two numbers."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import bindparam, select, update

from orchestrator.model.history import History
from orchestrator.model.observation import STUCK, Observation, jobs_of_interest
from orchestrator.model.records import State
from orchestrator.rules import forecast
from orchestrator.store.database import Database
from orchestrator.store.tables import AllocationRow, ArmRow

_LATE = 120.0  # a start that is overdue by less is taken to be about to happen
_NEVER = 300 * 86400.0  # Slurm gives a job that it cannot place a start in a year


def note_forecast(arm: ArmRow, history: History, jobs: Observation) -> None:
    """After its state and its allocations have been brought up to date."""
    here = arm.attempts[-1].allocations[len(history.allocations) - len(history.allocations_here) :]
    rows = [row for row in here if row.purpose == "train"]
    live = [row for row in rows if row.outcome is None and row.job_id]
    current = at_work(live) if arm.state == State.RUNNING else None
    waiting = arm.state == State.QUEUED and bool(live) and not STUCK.search(arm.reason)
    estimate = forecast.scheduler_start(jobs, jobs_of_interest(history))
    arm.scheduler_start = (estimate or arm.scheduler_start) if waiting else None
    arm.forecast_from, arm.forecast_seconds = forecast.usual_start(history) if waiting else None, None
    last = next((row for row in reversed(rows) if row.pace), None)
    measured = last and _measure(history, last)
    if not (last and measured and arm.until and (waiting or current)):
        return
    updates = max(0, arm.until - arm.last_update)
    if current is None:
        seconds = forecast.seconds_to_finish(history, updates, measured, measured.limit, measured.startup)
        arm.forecast_seconds = None if seconds is None else measured.startup + seconds
    elif current.started_at and (limit := _limit(history, current)):
        ready = arm.forecast_from = current.last_update_at or current.started_at + measured.startup
        began = min(row.started_at for row in _of_its_job(rows, current) if row.started_at)
        arm.forecast_seconds = forecast.seconds_to_finish(history, updates, measured, limit, ready - began)


def at_work(rows: Sequence[AllocationRow]) -> AllocationRow | None:
    """The one that trains, or else is about to. An early successor or a racer may run beside it."""
    running = [row for row in reversed(rows) if row.started_at and row.outcome is None]
    return next((row for row in running if row.resumed_from is not None), running[0] if running else None)


def _of_its_job(rows: Sequence[AllocationRow], row: AllocationRow) -> list[AllocationRow]:
    """Since it last came through the queue."""
    same = [each for each in rows if each.job_id == row.job_id and each.number <= row.number]
    return same[max((place for place, each in enumerate(same) if not each.in_place), default=0) :]


def _limit(history: History, row: AllocationRow) -> float | None:
    """Of its whole job. Slurm's default is not known until Slurm has been asked."""
    allocation = history.allocations[row.number - 1]
    known = row.time_limit or allocation.intent.resources.time or (allocation.ending and allocation.ending.limit)
    return known or (math.inf if row.scheduler_state or history.spec.scheduler == "local" else None)


def _measure(history: History, row: AllocationRow) -> forecast.LastPace | None:
    limit = history.spec.resources.shapes[row.shape or 0].time or _limit(history, row)
    if not (limit and row.pace and row.started_at and row.first_update_at):
        return None
    before_the_first = ((row.first_update or 0) - (row.resumed_from or 0)) * row.pace
    startup = max(0.0, row.first_update_at - before_the_first - row.started_at)
    return forecast.LastPace(row.pace, startup, row.saves[-1][2] if row.saves else None, limit)


def note_scheduler_starts(database: Database, starts: Mapping[int, float]) -> None:
    """By arm. Slurm's estimates move all the time, which is no reason to open the arms."""
    if not starts:
        return
    queued = (ArmRow.active, ArmRow.state == State.QUEUED.value, ArmRow.next_step.is_(None))
    with database.read() as session:
        known = session.execute(select(ArmRow.id, ArmRow.scheduler_start).where(*queued)).all()
    if moved := [{"arm": arm, "start": starts[arm]} for arm, start in known if starts.get(arm, start) != start]:
        change = update(ArmRow).where(ArmRow.id == bindparam("arm"), *queued).values(scheduler_start=bindparam("start"))
        with database.write() as session:
            session.connection().execute(change, moved)


def expected(arm: Any, now: float) -> dict[str, Any]:
    """The fields of its view."""
    since, fields = arm.forecast_from, dict[str, Any]()
    if arm.state == State.QUEUED:
        starts = (("scheduler", arm.scheduler_start), ("waits", since))
        by, since = next(((by, max(now, at)) for by, at in starts if at and -_LATE < at - now < _NEVER), (None, None))
        fields = {"expected_start": since and moment(since), "expected_by": by}
    elif arm.state != State.RUNNING:
        return fields
    if since and arm.forecast_seconds is not None and arm.forecast_seconds < 100 * _NEVER:
        fields["expected_finish"] = moment(max(now, since + arm.forecast_seconds))
    return fields


def moment(time: float) -> datetime:
    return datetime.fromtimestamp(round(time), UTC)
