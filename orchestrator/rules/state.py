"""The state of an arm, with the reason in words, and that of its `after` command."""

from dataclasses import dataclass

from orchestrator.model.history import History
from orchestrator.model.observation import Observation
from orchestrator.model.reasons import Reason
from orchestrator.model.records import CancelRequest, FailRequest, Outcome, State

_NOT_ITS_FAULT = (Outcome.PREEMPTED, Outcome.NODE_FAILURE)


@dataclass(frozen=True)
class AfterStatus:
    state: State
    reason: str


def after_status(history: History) -> AfterStatus | None:
    """None if there is no such command, or the arm is not complete."""
    if history.spec.after is None or history.completed_by is None:
        return None
    runs = [each for each in history.allocations[history.completed_by.number :] if not each.trains]
    if running := next((each for each in runs if each.running), None):
        return AfterStatus(State.RUNNING, f"In allocation {running.number}, job {running.job_id}.")
    ended = [(each, each.ending) for each in runs if each.ending and each.ending.outcome is not Outcome.UNUSED]
    if done := next((ending for _, ending in ended if ending.outcome is Outcome.FINISHED), None):
        return AfterStatus(State.COMPLETED, done.reason)
    if history.halt:
        return AfterStatus(State.CANCELLED, history.halt.reason)
    failures = [ending for each, ending in ended if not history.forgiven(each)]
    if failures and (failures[-1].outcome not in _NOT_ITS_FAULT or len(failures) >= history.spec.policy.max_failures):
        last = failures[-1]
        return AfterStatus(State.CANCELLED if last.outcome is Outcome.CANCELLED else State.FAILED, last.reason)
    return AfterStatus(State.QUEUED, "Its job has not started yet.")


def state_of(history: History, jobs: Observation) -> tuple[State, str]:
    running = [allocation for allocation in history.allocations if allocation.running and allocation.trains]
    if history.handed_off and history.halt:
        return State.STOPPING if running else State.HANDED_OFF, history.halt.reason
    if history.completion:
        return State.COMPLETED, history.completion.reason
    if history.halt:
        stopped = State.CANCELLED if isinstance(history.halt, CancelRequest) else State.FAILED
        return State.STOPPING if running else stopped, history.halt.reason
    if history.held:
        return State.HELD, "Adopted on hold." if history.adoption else "Submitted on hold."
    if running:
        return State.RUNNING, f"In allocation {running[0].number}, job {running[0].job_id}."
    newest = history.allocations_here[-1] if history.allocations_here else None
    if newest is None or newest.ending:
        refused = newest and newest.ending and newest.ending.back_off and newest.ending.reason
        limit = history.spec.policy.max_running
        turn = limit and f"Waiting for its turn (policy.max_running is {limit})."
        return State.QUEUED, refused or turn or "No job is queued yet."
    if newest.job_id is None:
        why = f": {newest.unanswered.reason.rstrip('.')}" if newest.unanswered else ""
        return State.QUEUED, Reason.JOB_UNCONFIRMED.words(why=why)
    status = jobs.get(newest.token)
    return State.QUEUED, f"Job {newest.job_id} is waiting" + (
        f" ({status.reason})." if status and status.reason else "."
    )


def code_of_state(history: History) -> Reason | None:
    """Of the reason that `state_of` gives, if the arm has failed or the scheduler has yet to take its job."""
    state = state_of(history, {})[0]
    if state is State.FAILED and isinstance(history.halt, FailRequest):
        return history.halt.code
    if state is not State.QUEUED or not history.allocations_here:
        return None
    newest = history.allocations_here[-1]
    if newest.ending:
        return Reason.JOB_PUT_OFF if newest.ending.back_off else None
    return None if newest.job_id else Reason.JOB_UNCONFIRMED
