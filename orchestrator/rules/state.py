"""The state of an arm and of its `after` command, with the reason in words, and what a person should do about it."""

from collections.abc import Collection

from orchestrator.model.fields import format_count
from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import STUCK, Observation
from orchestrator.model.reasons import Reason
from orchestrator.model.records import CancelRequest, FailRequest, HandoffRequest, Outcome, State, spec_in
from orchestrator.rules.evaluations import ErrandStatus

_NOT_ITS_FAULT = (Outcome.PREEMPTED, Outcome.NODE_FAILURE)
_IDLE_JOBS, _IDLE_SHARE = 3, 0.1
_BY_OUTCOME = {
    Outcome.CRASHED: "Read the log. Mend the file or the code and submit it again, or resume once the cause is gone.",
    Outcome.HANG: "Read the stacks in the log. If it was only slow, amend its policy. Then resume.",
    Outcome.TIME_LIMIT: "It saved nothing within its limit. Amend resources.time or stop.margin, then resume.",
    Outcome.REFUSED: "Mend what the reason names. Submit again if that is in the file or the code, or else resume.",
}


def after_status(history: History) -> ErrandStatus | None:
    """None if there is no such command, or the arm is not complete."""
    if history.spec.after is None or history.completed_by is None:
        return None
    runs = [each for each in history.allocations[history.completed_by.number :] if not each.trains]
    if running := next((each for each in runs if each.running), None):
        return ErrandStatus(State.RUNNING, f"In allocation {running.number}, job {running.job_id}.")
    ended = [(each, each.ending) for each in runs if each.ending and each.ending.outcome is not Outcome.UNUSED]
    if done := next((ending for _, ending in ended if ending.outcome is Outcome.FINISHED), None):
        return ErrandStatus(State.COMPLETED, done.reason)
    if history.halt:
        return ErrandStatus(State.CANCELLED, history.halt.reason)
    failures = [ending for each, ending in ended if not history.forgiven(each)]
    if failures and (failures[-1].outcome not in _NOT_ITS_FAULT or len(failures) >= history.spec.policy.max_failures):
        last = failures[-1]
        return ErrandStatus(State.CANCELLED if last.outcome is Outcome.CANCELLED else State.FAILED, last.reason)
    return ErrandStatus(State.QUEUED, "Its job has not started yet.")


def state_of(history: History, jobs: Observation) -> tuple[State, str]:
    running = [allocation for allocation in history.allocations if allocation.running and allocation.trains]
    if history.handed_off and history.halt:
        return State.STOPPING if running else State.HANDED_OFF, history.halt.reason
    if history.completion:
        return State.COMPLETED, history.completion.reason
    if history.halt:
        stopped = State.CANCELLED if isinstance(history.halt, CancelRequest) else State.FAILED
        return State.STOPPING if running else State.HELD if history.out_of_budget else stopped, history.halt.reason
    if history.held:
        return State.HELD, "Adopted on hold." if history.adoption else "Submitted on hold."
    if running:
        return State.RUNNING, f"In allocation {running[0].number}, job {running[0].job_id}."
    if history.spec.branch and history.awaits_origin:
        return State.QUEUED, history.origin.reason if history.origin else f"Waiting for {history.spec.branch.origin}."
    newest = _next_in_line(history, jobs)
    if newest is None or newest.ending:
        refused = newest and newest.ending and newest.ending.back_off and newest.ending.reason
        limit = history.spec.policy.max_running
        turn = limit and f"Waiting for its turn (policy.max_running is {limit})."
        return State.QUEUED, refused or turn or "No job is queued yet."
    if newest.job_id is None:
        why = f": {newest.unanswered.reason.rstrip('.')}" if newest.unanswered else ""
        return State.QUEUED, Reason.JOB_UNCONFIRMED.words(why=why)
    status = jobs.get(newest.token)
    why = f" ({status.reason})" if status and status.reason else ""
    rivals = sum(each.pending and each.trains for each in history.allocations_here) - 1
    race = f", in a race with {format_count(rivals, 'other shape')}" if rivals > 0 else ""
    return State.QUEUED, f"Job {newest.job_id} is waiting{why}{race}."


def _next_in_line(history: History, jobs: Observation) -> Allocation | None:
    """Of a race, the first job that can start. With none waiting, the last allocation."""

    def stuck(each: Allocation) -> bool:
        return each.job_id is None or (each.token in jobs and bool(STUCK.search(jobs[each.token].reason or "")))

    waiting = [each for each in history.allocations_here if each.pending and each.trains]
    return min(waiting, key=stuck, default=next(reversed(history.allocations_here), None))


def code_of_state(history: History) -> Reason | None:
    """Of the reason that `state_of` gives, if the arm has failed or the scheduler has yet to take its job."""
    state = state_of(history, {})[0]
    if state is State.FAILED and isinstance(history.halt, FailRequest):
        return history.halt.code
    if state is not State.QUEUED or (newest := _next_in_line(history, {})) is None:
        return None
    if newest.ending:
        return Reason.JOB_PUT_OFF if newest.ending.back_off else None
    return None if newest.job_id else Reason.JOB_UNCONFIRMED


def next_step(
    history: History, state: State, reason: str, after: ErrandStatus | None, evaluations: Collection[State] = ()
) -> str | None:
    """None if all is well, or as the user left it. Of `reason`, only what Slurm itself has said is read."""
    endings = [each.ending for each in history.allocations if each.ending and each.ending.outcome is not Outcome.UNUSED]
    code = code_of_state(history)
    if state is State.FAILED:
        if code is Reason.ENVIRONMENT_GONE:
            return "Amend it with --environment, from a shell like the one that it was submitted in. Then resume."
        if code is Reason.NO_ORIGIN:
            return "See to the arm that it branches from, or change `from` and submit the file again."
        if code is Reason.NO_CHECKPOINT:
            return "Restore a checkpoint from a backup and resume, or restart it from zero."
        if code is Reason.DIVERGED:
            return "It has diverged. Roll it back or restart it with other settings, or archive it."
        if code and code.setting and code is not Reason.MISMATCH:  # that is for a change that was meant
            return f"Amend {code.setting.partition('=')[0]}, then resume."
        return _BY_OUTCOME.get(endings[-1].outcome if endings else Outcome.LOST, "Resume to try again.")
    if state is State.HANDED_OFF:
        unfinished = isinstance(history.halt, HandoffRequest)
        return "Its bundle is not finished. Unless `handoff` is still at work, run it again." if unfinished else None
    if history.out_of_budget and (state is State.HELD or State.HELD in evaluations):
        return "Its budget is spent. Amend policy.max_gpu_hours, then resume."
    if State.FAILED in evaluations:
        return "An evaluation failed. Read its log, mend the cause, and resume to run it again."
    if after and after.state is State.FAILED:
        return "Its `after` command failed. Read the log, and resume to run that again."
    if state is State.CANCELLED and history.halt and history.halt.by == "scheduler":
        who = history.halt.who if isinstance(history.halt, CancelRequest) else None
        advice = f"Ask {who} why, then resume." if who else "Resume, unless that was meant."
        return f"It was cancelled through the scheduler. {advice}"
    if state is State.QUEUED and STUCK.search(reason):
        return "The scheduler will not start this job as it is. Amend its resources, or have the job released."
    if code is Reason.JOB_PUT_OFF:
        return "The scheduler is turning jobs away. That is retried while `serve` or `tick` runs."
    return _of_idle_jobs(history) if state in (State.QUEUED, State.RUNNING) else None


def _of_idle_jobs(history: History) -> str | None:
    """Each of them saves an update or two, so the chain would go on for ever without failing."""
    amended = max((each.time for each in history.own_requests if spec_in(each)), default=0.0)
    ran = [(each.start.time, each.ending) for each in history.allocations if each.start and each.ending]
    last = [(began, ending) for began, ending in ran if ending.outcome is not Outcome.UNUSED][-_IDLE_JOBS:]
    shares = [
        (ending.time - began - (ending.startup_seconds or 0.0) - (ending.save_seconds or 0.0)) / ending.limit
        for began, ending in last
        if ending.outcome is Outcome.TIME_LIMIT and ending.limit and began > amended
    ]
    if len(shares) < _IDLE_JOBS or max(shares) >= _IDLE_SHARE:
        return None
    margin = "lower stop.margin or " if history.spec.stop.margin else ""
    return (
        f"Its last {_IDLE_JOBS} jobs each trained for under {_IDLE_SHARE:.0%} of their time. "
        f"Amend it to {margin}raise resources.time."
    )
