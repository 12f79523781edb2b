"""An arm's shapes, whose jobs race for each chunk: which are still in the race, and which job goes first."""

import math

from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import Observation, Phase
from orchestrator.model.reasons import Reason
from orchestrator.model.records import FIRST_LEVEL, Ending, Intent
from orchestrator.model.resources import Resources

# Another job of the same shape would end alike, and one of another shape need not.
OF_THE_SHAPE = (Reason.GPU_MEMORY, Reason.HOST_MEMORY, Reason.JOB_REFUSED, Reason.OTHER_RANKS)


def shapes_of(history: History) -> list[Resources]:
    """A job of the first release would withdraw every shape but one."""
    shapes = history.spec.resources.shapes
    return shapes if len(shapes) == 1 or history.level > FIRST_LEVEL else shapes[:1]


def races(history: History) -> bool:
    return bool(history.spec.resources.alternatives) and len(shapes_of(history)) > 1


def shape_of_job(shapes: list[Resources], intent: Intent) -> int | None:
    """Its place among today's shapes, whatever time it asked for. None if the arm has that shape no more."""
    alike = [index for index, shape in enumerate(shapes) if intent.resources.same_but_for_time(shape)]
    return intent.shape if intent.shape in alike else next(iter(alike), None)


def dropped_shapes(history: History) -> dict[int, Ending]:
    """By their place among the arm's shapes, in the order in which they were dropped. A resume brings all back."""
    dropped = {}
    for each in history.allocations_here:
        ending = each.ending
        if not (ending and ending.fatal and ending.code in OF_THE_SHAPE and each.trains) or history.forgiven(each):
            continue
        # A checkpoint shows what the batch is meant to be, which that job could not know.
        lapsed = ending.code is Reason.OTHER_RANKS and ending.sealed is None and history.sealed is not None
        if lapsed or (index := shape_of_job(shapes := shapes_of(history), each.intent)) is None:
            continue
        shorter = (shapes[index].time or math.inf) < (each.intent.resources.time or math.inf)
        if not (shorter and ending.code is Reason.JOB_REFUSED):
            dropped[index] = ending
    return dropped


def in_the_race(history: History) -> dict[int, Resources]:
    """A shape whose job someone has cancelled sits out for as long as the other jobs of that race wait."""
    shapes = shapes_of(history)
    if len(shapes) == 1:
        return dict(enumerate(shapes))
    out: set[int | None] = {*dropped_shapes(history)}
    left = [each for each in history.allocations_here if each.ending and each.ending.code is Reason.RACER_LEFT]
    waiting = {each.intent.behind for each in history.allocations if each.pending and each.trains}
    last = max((each.number for each in history.allocations if each.started), default=0)
    out |= {
        shape_of_job(shapes, each.intent)
        for each in left
        if each.number > last and each.intent.behind in waiting and not history.forgiven(each)
    }
    return {index: shape for index, shape in enumerate(shapes) if index not in out}


def only_queues(history: History, allocation: Allocation) -> bool:
    """Whether it is a requeued job of a dropped shape. That trains nothing, and is there to queue one of another."""
    if not (allocation.intent.held_over and races(history)):
        return False
    return shape_of_job(shapes_of(history), allocation.intent) in dropped_shapes(history)


def _others_running(history: History, allocation: Allocation) -> list[Allocation]:
    name = allocation.intent.name
    return [each for each in history.allocations if each.running and each.trains and each.intent.name != name]


def predecessor_of(history: History, allocation: Allocation) -> Allocation | None:
    """The running job that it was queued behind, if it was let start before that one's end."""
    ahead = (each for each in _others_running(history, allocation) if each.job_id in allocation.intent.behind)
    return next(ahead, None) if allocation.ahead_since is not None else None


def rival_of(history: History, allocation: Allocation) -> Allocation | None:
    """A running job that it must leave the chunk to. Of two that start together, the one queued first trains."""
    if not (races(history) or allocation.intent.in_place):
        return None
    rivals = (each for each in _others_running(history, allocation) if each.job_id not in allocation.intent.behind)
    return next((each for each in rivals if each.number < allocation.number), None)


def winner_over(history: History, waiting: Allocation) -> Allocation | None:
    """The job that has won the race in which this one still waits."""
    rivals = (each for each in _others_running(history, waiting) if each.job_id not in waiting.intent.behind)
    return next((each for each in rivals if not rival_of(history, each)), None) if races(history) else None


def goes_before(history: History, allocation: Allocation) -> Allocation | None:
    """While there is one, this job is not the arm's only one, and an scancel of it leaves the arm alone."""
    return rival_of(history, allocation) or predecessor_of(history, allocation)


def is_a_bystander(history: History, allocation: Allocation, jobs: Observation, me: str | None = None) -> bool:
    if allocation.ending:
        return allocation.stood_aside
    first = goes_before(history, allocation)
    return first is not None and (
        first.token == me or (first.token in jobs and jobs[first.token].phase is Phase.RUNNING)
    )
