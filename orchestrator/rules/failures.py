"""Whether an arm goes on after what its allocations came to."""

from typing import Any

from orchestrator.model.arm import Policy
from orchestrator.model.evaluation import Evaluation
from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import JobStatus, Observation, Phase
from orchestrator.model.reasons import Reason
from orchestrator.model.records import CancelRequest, Ending, FailRequest, Outcome, spec_in
from orchestrator.rules import diagnosis, race

MIN_PREEMPTIONS = 20
_NOT_A_FAILURE = (Outcome.UNUSED, Outcome.CANCELLED, Outcome.FINISHED)
_BY_SLURM_ITSELF = (Reason.NOT_LAUNCHED, Reason.FORGOTTEN)
_WITHOUT_A_WORD = {
    Outcome.TIME_LIMIT: Reason.KILLED_AT_LIMIT,
    Outcome.PREEMPTED: Reason.KILLED_BY_PREEMPTION,
    Outcome.CANCELLED: Reason.KILLED_BY_SCANCEL,
    Outcome.NODE_FAILURE: Reason.LOST_A_NODE,
    Outcome.LOST: Reason.FORGOTTEN,
}


def verdict(
    history: History, jobs: Observation, now: float, me: str | None = None
) -> CancelRequest | FailRequest | None:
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
        seen_cancelled = seen_cancelled and not race.is_a_bystander(history, allocation, jobs, me)
        if (seen_cancelled or (ending and ending.external)) and not history.accounts_for(allocation):
            who = next((each.who for each in (status, ending) if each and each.who), None)
            return cancelled_through_scheduler(allocation, now, who)
        if ending is None or ending.code is Reason.RELIEVED or (ending.fatal and ending.code in race.OF_THE_SHAPE):
            before = None if progress else before
            continue
        if ending.fatal:
            return _fail("", ending, now)
        # What fails twice in one job may be due to its nodes, or to what the first start has left on them.
        same_nodes = history.spec.scheduler == "slurm" and before and before.intent.name == allocation.intent.name
        if before and not (progress or same_nodes) and crashed_alike(history, before, allocation):
            return _fail("It ended in the same traceback twice in a row, with nothing new saved. ", ending, now)
        before = before if ending.outcome is Outcome.UNUSED else allocation
        if progress or ending.outcome in _NOT_A_FAILURE:
            continue
        if ending.outcome is Outcome.PREEMPTED or ending.code in _BY_SLURM_ITSELF:
            preemptions += 1
        else:
            failures += 1
        if failures >= limit or preemptions >= max(limit, MIN_PREEMPTIONS):
            count = failures + preemptions
            summary = f"{count} allocations in a row saved nothing new. The last: " if count > 1 else ""
            return _fail(summary, ending, now)
    dropped = list(race.dropped_shapes(history).values())
    if dropped and len(dropped) == len(race.shapes_of(history)):
        return _fail("Every shape has been dropped. The last: " if len(dropped) > 1 else "", dropped[-1], now)
    return None


def crashed_alike(history: History, first: Allocation, second: Allocation) -> bool:
    """Then a third would too. Whoever has allowed more failures than usual expects some to pass."""
    if not (first.start and second.start and first.ending and second.ending):
        return False
    amended = (each.time for each in history.own_requests if spec_in(each))
    changed = any(first.start.time <= time <= second.ending.time for time in amended)
    if changed or history.spec.policy.max_failures > Policy().max_failures:
        return False
    faults = [
        each.outcome is Outcome.CRASHED and diagnosis.own_fault(each.log) for each in (first.ending, second.ending)
    ]
    return bool(faults[0]) and faults[0] == faults[1]


def cancelled_through_scheduler(allocation: Allocation, now: float, who: str | None = None) -> CancelRequest:
    reason = (Reason.CANCELLED_BY_ANOTHER if who else Reason.KILLED_BY_SCANCEL).words(job=allocation.job_id, who=who)
    return CancelRequest(time=now, by="scheduler", reason=reason, allocations=(allocation.number,), who=who)


def canceller_named(history: History, jobs: Observation, now: float) -> CancelRequest | None:
    """A job records its scancel at once, and the accounts say only later whose it was."""
    halt = history.halt
    if not isinstance(halt, CancelRequest) or halt.by != "scheduler" or halt.who or isinstance(history, Evaluation):
        return None
    for allocation in history.allocations:
        if allocation.number in halt.allocations and (status := jobs.get(allocation.token)) and status.who:
            return cancelled_through_scheduler(allocation, now, status.who)
    return None


def ending_without_a_word(allocation: Allocation, status: JobStatus, another_lives: bool, now: float) -> Ending:
    """The ending of a job that is over and recorded no outcome."""

    def ending(outcome: Outcome, code: Reason, state: str | None = None, **fields: Any) -> Ending:
        reason = code.words(job=allocation.job_id, state=state, nodes=status.nodes, who=status.who)
        return Ending(outcome=outcome, code=code, reason=reason, time=now, **fields)

    cause = status.cause
    if not allocation.started and (cause in (Outcome.CANCELLED, Outcome.LOST) or status.phase is Phase.ABSENT):
        if another_lives:
            return ending(Outcome.UNUSED, Reason.STANDBY_LEFT)
        if status.phase is Phase.ABSENT:
            return ending(Outcome.LOST, Reason.VANISHED, fatal=True)
    if cause is Outcome.CANCELLED and status.who:
        return ending(cause, Reason.CANCELLED_BY_ANOTHER, external=True, who=status.who)
    if cause is Outcome.NODE_FAILURE and status.state == "CANCELLED":
        return ending(cause, Reason.NOT_LAUNCHED)
    nodes = allocation.start.nodes if allocation.start else None
    only_node = nodes if allocation.intent.resources.nodes == 1 else None
    if cause is Outcome.OUT_OF_MEMORY:
        reason = Reason.HOST_MEMORY.words(job=f"Job {allocation.job_id}", kept="")
        return Ending(outcome=cause, code=Reason.HOST_MEMORY, reason=reason, time=now, fatal=True)
    if cause in _WITHOUT_A_WORD:
        failed_node = only_node if cause is Outcome.NODE_FAILURE else None
        return ending(cause, _WITHOUT_A_WORD[cause], failed_node=failed_node, external=cause is Outcome.CANCELLED)
    if allocation.started:
        state = f" ({status.state})" if status.state else ""
        return ending(Outcome.LOST, Reason.NO_WORD, state, failed_node=only_node)
    reason = Reason.NO_SUPERVISOR.words(job=allocation.job_id, state=status.state, said="")
    return Ending(outcome=Outcome.CRASHED, code=Reason.NO_SUPERVISOR, reason=reason, time=now)


def _fail(summary: str, last: Ending, now: float) -> FailRequest:
    return FailRequest(time=now, by="trainonce", code=last.code, reason=summary + last.reason)


DAY = 86400.0
NODE_FAILS_EVERY, LONGEST = 100 * DAY, 7 * DAY  # a guess, which counts as one failure seen
_LOSES_WORK = (Outcome.NODE_FAILURE, Outcome.LOST, Outcome.CRASHED, Outcome.HANG, Outcome.SUPERSEDED, Outcome.PREEMPTED)


def between_failures(history: History) -> float:
    """The seconds of training that can be expected before work is lost."""
    ran, failures = 0.0, 0
    for each in history.allocations_here:
        if each.start and each.ending and each.started and each.trains:
            ran += max(0.0, each.ending.time - each.start.time)
            failures += each.ending.outcome in _LOSES_WORK and not each.ending.saved_at_stop
    guess = min(LONGEST, NODE_FAILS_EVERY / history.spec.resources.nodes)
    # After a few failures, the guess must not outweigh a cluster that preempts every hour.
    return (ran + guess / (1 + failures) ** 2) / (1 + failures)
