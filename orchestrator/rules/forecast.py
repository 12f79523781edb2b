"""When an arm can be expected to start and to finish. Whatever has not been measured gives no figure."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import mean

from orchestrator.model.history import History
from orchestrator.model.observation import JobRef, Observation
from orchestrator.rules import waits
from trainonce.chunk.pacing import Cadence, Pacer, Timings


@dataclass(frozen=True)
class LastPace:
    """Of the job that trained last, in seconds."""

    pace: float  # for each update, with saves and evaluations
    startup: float
    save: float | None
    limit: float  # of a whole job of its shape


def scheduler_start(jobs: Observation, refs: Iterable[JobRef]) -> float | None:
    """The first job of a race to start is the one that trains."""
    statuses = (jobs.get(ref.token) for ref in refs if not ref.settled)
    return min((status.expected_start for status in statuses if status and status.expected_start), default=None)


def usual_start(history: History) -> float | None:
    """Of a waiting arm, if it waits as long as it lately has."""
    queued = (each for each in history.allocations_here if each.pending and each.trains and each.job_id)
    since = [time for each in queued if (time := waits.eligible_since(history, each)) is not None]
    recent = waits.recent_waits(history)
    return min(since) + mean(recent) if since and recent else None


def seconds_to_finish(history: History, updates: int, measured: LastPace, limit: float, used: float) -> float | None:
    """From when a job with that limit is ready to train, `used` seconds after its start."""
    work = updates * measured.pace
    beyond = work - max(0.0, limit - used - _margin(history, measured, limit))
    if beyond <= 0:
        return work
    of_a_job = measured.limit - measured.startup - _margin(history, measured, measured.limit)
    recent = waits.recent_waits(history)
    if not recent or of_a_job <= 0:
        return None
    lead = waits.lead(history, measured.limit) if history.spec.scheduler == "slurm" else 0.0
    in_the_open = mean(max(0.0, wait - lead) for wait in recent)
    return work + max(1, math.ceil(beyond / of_a_job)) * (in_the_open + measured.startup)


def _margin(history: History, measured: LastPace, limit: float) -> float:
    pacer = Pacer(Cadence(margin=history.spec.stop.margin), Timings(measured.pace, measured.save))
    pacer.limit = limit
    return pacer.margin()
