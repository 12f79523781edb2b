"""What is amiss with an arm that still goes on: it has had a setback, or it has fallen silent."""

import itertools

from orchestrator.model.history import History
from orchestrator.model.records import Outcome, State
from orchestrator.store.forecasts import at_work
from orchestrator.store.tables import AllocationRow, ArmRow

_LEAST_SILENCE, _LEAST_START_UP = 60.0, 300.0
_SETBACKS = {
    Outcome.CRASHED: "Crashed",
    Outcome.HANG: "Hung",
    Outcome.NODE_FAILURE: "Lost a node",
    Outcome.LOST: "Ended without a word",
    Outcome.SUPERSEDED: "Stalled",
}
_ITS_OWN = (Outcome.CRASHED, Outcome.HANG)


def note_trouble(arm: ArmRow, history: History) -> None:
    """After its state, its next step and its allocations have been brought up to date."""
    rows = [row for row in arm.attempts[-1].allocations if row.purpose == "train" and row.started_at]
    rows = [row for row in rows if row.outcome != Outcome.UNUSED]
    running = at_work(rows) if arm.state == State.RUNNING else None
    arm.heard_at, arm.silent_at = _listen(running, rows, arm.seconds_per_update) if running else (None, None)
    ended = (row for row in reversed(rows) if row.outcome) if history.goes_on else ()
    failed = [
        *itertools.takewhile(
            lambda row: row.outcome in _SETBACKS and not history.forgiven(history.allocations[row.number - 1]), ended
        )
    ]
    if not failed or (running and any(save[0] > (failed[0].last_update or 0) for save in running.saves)):
        arm.setback = None
        return
    last, start = failed[0], running.resumed_from if running else None
    start = history.last_sealed if start is None else start
    when = f"after update {last.last_update}" if last.last_update else "before it had trained"
    then = f"resumes from checkpoint {start}" if start else "starts again from zero"
    count = f" That makes {len(failed)} failures in a row." * (len(failed) > 1)
    arm.setback = f"{_SETBACKS[Outcome(last.outcome or '')]} {when}; {then}.{count}"
    if len(failed) > 1 and all(row.outcome in _ITS_OWN for row in failed[:2]):
        arm.next_step = arm.next_step or "It keeps failing. Read the log, and cancel it unless the cause will pass."


def _listen(running: AllocationRow, rows: list[AllocationRow], pace: float | None) -> tuple[float | None, float | None]:
    """When it last gave news, and when more is overdue. A script that never reports an update is never overdue."""
    start_ups = [row.first_update_at - row.started_at for row in rows if row.first_update_at and row.started_at]
    if not (start_ups and running.started_at):
        return None, None
    if running.last_update_at is None:
        return running.started_at, running.started_at + max(_LEAST_START_UP, 2 * max(start_ups))
    heard = max([running.last_update_at, *(ended for _, ended, _ in running.saves)])
    return heard, heard + max(_LEAST_SILENCE, 10 * (pace or 0.0), 2 * max(row.longest_pause for row in rows))
