"""Whether an arm goes on after what its allocations came to."""

from orchestrator.model.arm import Policy
from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import JobStatus, Observation, Phase
from orchestrator.model.records import Ending, Outcome, Request
from orchestrator.rules import diagnosis
from orchestrator.rules.exits import MORE_MEMORY

MIN_PREEMPTIONS = 20
_NOT_A_FAILURE = (Outcome.UNUSED, Outcome.CANCELLED, Outcome.FINISHED)
_WITHOUT_A_WORD = {
    Outcome.TIME_LIMIT: "was killed at its time limit",
    Outcome.PREEMPTED: "was preempted",
    Outcome.CANCELLED: "was cancelled through the scheduler",
    Outcome.NODE_FAILURE: "lost a node",
    Outcome.OUT_OF_MEMORY: "ran out of memory",
}


def verdict(history: History, jobs: Observation, now: float) -> Request | None:
    """The request that ends the arm, if it should end."""
    limit = history.spec.policy.max_failures
    best = failures = preemptions = 0
    before: Allocation | None = None  # the last one that ran, since the arm was resumed
    for allocation in history.allocations:
        ending, status = allocation.ending, jobs.get(allocation.token)
        progress = ending is not None and (ending.sealed or 0) > best
        if ending and progress:
            best, failures, preemptions = ending.sealed or 0, 0, 0
        if history.forgiven(allocation) or not allocation.trains:
            continue
        seen_cancelled = allocation.started and status is not None and status.cause is Outcome.CANCELLED
        if (seen_cancelled or (ending and ending.external)) and not history.accounts_for(allocation):
            return cancelled_through_scheduler(allocation, now)
        if ending is None:
            continue
        if ending.fatal:
            return _fail(ending.reason, now)
        if before and not progress and _crashed_alike(history, before, allocation):
            return _fail(f"Two jobs in a row ended in the same traceback, with nothing new saved. {ending.reason}", now)
        before = before if ending.outcome is Outcome.UNUSED else allocation
        if progress or ending.outcome in _NOT_A_FAILURE:
            continue
        if ending.outcome is Outcome.PREEMPTED:
            preemptions += 1
        else:
            failures += 1
        if failures >= limit or preemptions >= max(limit, MIN_PREEMPTIONS):
            count = failures + preemptions
            summary = f"{count} allocations in a row saved nothing new. The last: " if count > 1 else ""
            return _fail(summary + ending.reason, now)
    return None


def _crashed_alike(history: History, first: Allocation, second: Allocation) -> bool:
    """Then a third job would too. Whoever has allowed more failures than usual expects some to pass."""
    if not (first.start and second.start and first.ending and second.ending):
        return False
    changed = any(each.spec and first.start.time <= each.time <= second.ending.time for each in history.own_requests)
    if changed or history.spec.policy.max_failures > Policy().max_failures:
        return False
    faults = [
        each.outcome is Outcome.CRASHED and diagnosis.own_fault(each.log) for each in (first.ending, second.ending)
    ]
    return bool(faults[0]) and faults[0] == faults[1]


def cancelled_through_scheduler(allocation: Allocation, now: float) -> Request:
    reason = f"Job {allocation.job_id} was cancelled through the scheduler."
    return Request(kind="cancel", time=now, by="scheduler", reason=reason, allocations=(allocation.number,))


def ending_without_a_word(allocation: Allocation, status: JobStatus, another_lives: bool, now: float) -> Ending:
    """The ending of a job that is over and recorded no outcome."""
    job, cause = f"Job {allocation.job_id}", status.cause
    if not allocation.started and (cause is Outcome.CANCELLED or status.phase is Phase.ABSENT):
        if another_lives:
            return Ending(outcome=Outcome.UNUSED, reason=f"{job}, the standby, left the queue.", time=now)
        if status.phase is Phase.ABSENT:
            reason = f"{job} vanished from the queue without starting. It may have been cancelled."
            return Ending(outcome=Outcome.LOST, reason=reason, time=now, fatal=True)
    nodes = allocation.start.nodes if allocation.start else None
    only_node = nodes if allocation.intent.resources.nodes == 1 else None
    if cause in _WITHOUT_A_WORD:
        return Ending(
            outcome=cause,
            reason=f"{job} {_WITHOUT_A_WORD[cause]}." + (f" {MORE_MEMORY}" if cause is Outcome.OUT_OF_MEMORY else ""),
            failed_node=only_node if cause is Outcome.NODE_FAILURE else None,
            time=now,
            fatal=cause is Outcome.OUT_OF_MEMORY,
            external=cause is Outcome.CANCELLED,
        )
    if allocation.started:
        reason = f"{job} ended without a word" + (f" ({status.state})." if status.state else ".")
        return Ending(outcome=Outcome.LOST, reason=reason, time=now, failed_node=only_node)
    reason = f"{job} ended as {status.state} before its supervisor started. Can the nodes see root and our Python?"
    return Ending(outcome=Outcome.CRASHED, reason=reason, time=now)


def _fail(reason: str, now: float) -> Request:
    return Request(kind="fail", time=now, by="trainonce", reason=reason)
