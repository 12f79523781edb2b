"""Whether a job whose command has crashed or hung starts it again on the nodes that it holds."""

import math
from dataclasses import replace

from orchestrator.model.fields import format_duration
from orchestrator.model.history import History
from orchestrator.model.reasons import Reason
from orchestrator.model.records import FIRST_LEVEL, Ending, Outcome
from orchestrator.rules import diagnosis
from orchestrator.rules.failures import crashed_alike, verdict
from orchestrator.rules.race import shape_of_job, shapes_of

_WORTH_A_START = 2  # times what it takes to get something saved
_LEAST_OF_A_JOB = 0.05


def would_start_again(history: History, number: int, ending: Ending) -> bool:
    """Whether the arm goes on after this ending, and it is of a kind that another start may cure."""
    mine = history.allocations[number - 1]
    # A script that keeps a time limit of its own would meet it again at once.
    if ending.outcome not in (Outcome.CRASHED, Outcome.HANG) or ending.code is Reason.EXITED_TOO_SOON:
        return False
    if mine.ending or mine.intent.joined or history.level == FIRST_LEVEL or not history.goes_on:
        return False
    ended = tuple(replace(each, ending=ending) if each is mine else each for each in history.allocations)
    return verdict(replace(history, allocations=ended), {}, ending.time) is None


def obstacle(history: History, number: int, ending: Ending, time_left: float) -> str | None:
    """Why another job should go on instead."""
    mine = history.allocations[number - 1]
    intent = mine.intent
    if other := next((each for each in history.allocations if each.running and each is not mine), None):
        return f"job {other.job_id} has started already"
    as_queued = (intent.runtime, intent.environment) == (history.runtime, history.site.recorded)
    if not as_queued or shape_of_job(shapes_of(history), intent) is None:
        return "the arm's resources, environment or release have changed since this job was queued"
    if diagnosis.blames_the_node(ending.log):
        return "the log blames the node"
    before = history.allocations[: number - 1]
    earlier = [each for each in before if each.started and each.ending and each.ending.outcome is not Outcome.UNUSED]
    saved = [each.ending.sealed or 0 for each in earlier if each.ending]
    last = earlier[-1] if earlier else None
    same_node = last and last.ending and ending.failed_node and last.ending.failed_node == ending.failed_node
    if last and (last.intent.name == intent.name or same_node) and (ending.sealed or 0) <= max(saved):
        if saved[-1] <= max(saved[:-1], default=0):
            return "two starts in a row have saved nothing new on these nodes"
        if crashed_alike(history, last, replace(mine, ending=ending)):
            return "it has failed twice in the same way on these nodes"
    if time_left < (needed := _needed(history, ending)):
        return f"a start needs about {format_duration(math.ceil(needed))}, and it has less time left"
    return None


def _needed(history: History, ending: Ending) -> float:
    """To get something saved. What this start has not measured, an earlier one may have."""
    endings = [ending, *(each.ending for each in reversed(history.allocations_here) if each.ending)]
    steps = ("startup_seconds", "update_seconds", "save_seconds", "between_saves")
    work = sum(next((seconds for each in endings if (seconds := getattr(each, step))), 0.0) for step in steps)
    return max(_WORTH_A_START * work, _LEAST_OF_A_JOB * (ending.limit or 0.0)) + (history.spec.stop.margin or 0.0)
