"""How long an arm's jobs have waited for nodes, and so how early its standby should begin to."""

from orchestrator.model.history import Allocation, History
from orchestrator.model.reasons import Reason
from orchestrator.model.records import FIRST_LEVEL, Ending, Outcome

RECENT = 3  # waits
_AND_A_BIT = 1.25  # a standby that comes early costs a start-up, and one that comes late the rest of its wait
_NO_WAIT, _NO_WAIT_SHARE = 10.0, 0.002  # the scheduler's own pace: seconds, and a share of a job
MOST_OF_A_JOB = 0.5
_MOST_OVERLAP = 0.05  # of a job


def eligible_since(history: History, allocation: Allocation) -> float | None:
    """When it began to wait for nodes. None while it waits for another job."""
    if allocation.ahead_since is not None:
        return allocation.ahead_since
    ahead = {each.job_id: each for each in history.allocations_here if each.job_id in allocation.intent.behind}
    ends = [each.ending.time for each in ahead.values() if each.ending]
    return max([allocation.intent.time, *ends]) if len(ends) == len(ahead) else None


def wait_of(history: History, allocation: Allocation) -> float | None:
    """None unless its job has come through the queue."""
    intent, start = allocation.intent, allocation.start
    if start is None or not allocation.started or intent.joined or intent.in_place or intent.held_over:
        return None
    since = eligible_since(history, allocation)
    return 0.0 if since is None else max(0.0, start.time - since)


def recent_waits(history: History) -> list[float]:
    """Of the last few jobs that trained on this cluster, oldest first."""
    waits: list[float] = []
    for allocation in reversed(history.allocations_here):
        if allocation.trains and not allocation.stood_aside and (wait := wait_of(history, allocation)) is not None:
            waits.insert(0, wait)
        if len(waits) == RECENT:
            break
    return waits


def lead(history: History, limit: float, to_make_way: float = 0.0) -> float:
    """For how long the standby should have waited for nodes when a job of that length stops.

    `to_make_way` is how long a script that cannot be asked to save may keep its successor's nodes idle.
    """
    seconds = history.spec.resources.queue_ahead
    if seconds is None:
        longest = max(recent_waits(history), default=0.0)
        worth_it = longest > max(_NO_WAIT, _NO_WAIT_SHARE * limit) and to_make_way <= _MOST_OVERLAP * limit
        seconds = _AND_A_BIT * longest if worth_it else 0.0
    return min(seconds, MOST_OF_A_JOB * limit)


def may_wait_ahead(history: History, number: int) -> list[Allocation]:
    """The standbys of that running allocation. None do once one has started in vain, as the next would too."""
    mine = history.allocations[number - 1]
    alone = all(each is mine or not each.running for each in history.allocations)
    if not (alone and history.goes_on and history.level > FIRST_LEVEL and history.spec.scheduler == "slurm"):
        return []
    behind = [each for each in history.allocations_here if mine.job_id in each.intent.behind and each.trains]
    if mine.intent.joined or any(_started_in_vain(each.ending) for each in behind if each.ending):
        return []
    return [each for each in behind if each.pending and each.job_id and not each.intent.in_place]


def _started_in_vain(ending: Ending) -> bool:
    """A shape that Slurm has refused says nothing about the others."""
    return ending.code is Reason.STOOD_BY or not (ending.outcome is Outcome.UNUSED or ending.fatal)
