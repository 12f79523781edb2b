"""Which jobs an arm wants in the queue: for what, in which shapes, and away from which nodes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.model.arm import ArmSpec
from orchestrator.model.evaluation import Evaluation
from orchestrator.model.history import Allocation, History
from orchestrator.model.records import Ending, Outcome, Purpose, State
from orchestrator.model.resources import Resources
from orchestrator.rules.evaluations import wants_a_job
from orchestrator.rules.race import in_the_race
from orchestrator.rules.state import after_status

AVOID_FOR = 6 * 3600.0
SLOWER = 1.5  # than the job before, as on a busier file system
ENDING = 600.0  # for what nobody has measured: the script's last evaluation and export
WORTH_IT = 0.8  # of the full time


@dataclass(frozen=True)
class Slot:
    """One piece of work that waits for a job. A job is queued for each candidate, and any of them may do it."""

    purpose: Purpose
    candidates: Mapping[int, Resources]  # by their place among the arm's shapes
    after: tuple[str, ...] = ()  # the ids of the jobs that must have ended first
    avoid: tuple[str, ...] = ()  # nodes


def wanted_slots(history: History, now: float) -> list[Slot]:
    purpose = next_purpose(history)
    if purpose is None:
        return []
    # Behind every running job: Slurm releases a job at once when the one job it waits for is cancelled.
    after = tuple(each.job_id for each in history.allocations if each.running and each.job_id)
    return [Slot(purpose, candidates_for(history, purpose), after, nodes_to_avoid(history, now))]


def next_purpose(history: History) -> Purpose | None:
    """What a job that waits in the queue would be wanted for."""
    if isinstance(history, Evaluation):
        return "evaluate" if wants_a_job(history) else None
    if history.goes_on:
        return None if history.awaits_origin else "train"
    status = after_status(history)
    return "after" if status and status.state is State.QUEUED else None


def candidates_for(history: History, purpose: Purpose) -> dict[int, Resources]:
    spec = history.spec
    if purpose != "train":
        return {0: spec.resources_of(spec.after if purpose == "after" else spec.evaluate)}
    return {index: shortened(spec, shape, _endings_of(history, shape)) for index, shape in in_the_race(history).items()}


def _endings_of(history: History, shape: Resources) -> list[Ending]:
    """What was measured in the user's own job, or with other resources, says little about the next one."""
    ran = (each for each in history.allocations_here if each.started and each.trains and not each.intent.joined)
    alike = (each.ending for each in ran if each.intent.resources.same_but_for_time(shape))
    return [ending for ending in alike if ending and ending.outcome is not Outcome.UNUSED]


def shortened(spec: ArmSpec, resources: Resources, endings: Sequence[Ending]) -> Resources:
    """`endings` are of the jobs that ran on this cluster. One that saved nothing new has measured no pace."""
    last = endings[-1] if endings else None
    if not (resources.shorten and resources.time and last and last.pace and last.sealed):
        return resources
    end = min((update for update in (spec.target, last.total) if update), default=0)
    if end <= last.sealed:
        return resources
    work = (last.startup_seconds or 0.0) + (end - last.sealed) * last.pace
    margin = spec.stop.margin or 2 * ((last.update_seconds or 0.0) + (last.save_seconds or 0.0))
    needed = math.ceil((SLOWER * work + margin + ENDING) / 60) * 60.0
    if needed > WORTH_IT * resources.time:
        return resources
    return resources.model_copy(
        update={"time": needed, "time_min": resources.time_min and min(resources.time_min, needed)}
    )


def nodes_to_avoid(history: History, now: float) -> tuple[str, ...]:
    """Those that failed twice, for a while after the last time."""
    failures = defaultdict(list)
    for allocation in history.allocations:
        ending = allocation.ending
        if ending and ending.failed_node and not history.forgiven(allocation) and not _got_over(history, allocation):
            failures[ending.failed_node].append(ending.time)
    nodes = tuple(sorted(node for node, times in failures.items() if len(times) > 1 and now - times[-1] < AVOID_FOR))
    # If the scheduler would not have a job without them, a doubtful node is better than none.
    refused = any(a.intent.avoid == nodes and a.ending and a.ending.back_off for a in history.allocations)
    return () if refused else nodes


def _got_over(history: History, failed: Allocation) -> bool:
    """Whether its job has trained on with the same nodes, or is trying to."""
    saved = (failed.ending and failed.ending.sealed) or 0
    later = (each for each in history.allocations[failed.number :] if each.intent.name == failed.intent.name)
    return any(each.intent.in_place and (not each.ending or (each.ending.sealed or 0) > saved) for each in later)
