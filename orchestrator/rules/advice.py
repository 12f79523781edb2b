"""Whether an arm needs a person, and what they should do."""

from orchestrator.model.history import History
from orchestrator.model.observation import STUCK
from orchestrator.model.reasons import Reason
from orchestrator.model.records import HandoffRequest, Outcome, State, spec_in
from orchestrator.rules.state import AfterStatus, code_of_state

_IDLE_JOBS, _IDLE_SHARE = 3, 0.1
_BY_OUTCOME = {
    Outcome.CRASHED: "Read the log. Mend the file or the code and submit it again, or resume once the cause is gone.",
    Outcome.HANG: "Read the stacks in the log. If it was only slow, amend its policy. Then resume.",
    Outcome.TIME_LIMIT: "It saved nothing within its limit. Amend resources.time or stop.margin, then resume.",
    Outcome.REFUSED: "Mend what the reason names. Submit again if that is in the file or the code, or else resume.",
}


def next_step(history: History, state: State, reason: str, after: AfterStatus | None) -> str | None:
    """None if all is well, or as the user left it. Of `reason`, only what Slurm itself has said is read."""
    endings = [each.ending for each in history.allocations if each.ending and each.ending.outcome is not Outcome.UNUSED]
    code = code_of_state(history)
    if state is State.FAILED:
        if code and code.setting and code is not Reason.MISMATCH:  # that is for a change that was meant
            return f"Amend {code.setting.partition('=')[0]}, then resume."
        return _BY_OUTCOME.get(endings[-1].outcome if endings else Outcome.LOST, "Resume to try again.")
    if state is State.HANDED_OFF:
        unfinished = isinstance(history.halt, HandoffRequest)
        return "Its bundle is not finished. Unless `handoff` is still at work, run it again." if unfinished else None
    if after and after.state is State.FAILED:
        return "Its `after` command failed. Read the log, and resume to run that again."
    if state is State.CANCELLED and history.halt and history.halt.by == "scheduler":
        return "It was cancelled through the scheduler. Resume, unless that was meant."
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
