"""Queues ahead: lets the standby begin its wait for nodes before this job ends.

The running job does it, by taking the standby's dependency away. `after:JOB+MINUTES` would have to be fixed at the
start, before the pace, the time limit and the state of the queue are known, and `--begin` would outlast a crash.
"""

import math
from dataclasses import dataclass, replace

from orchestrator.chain.advance import job_request
from orchestrator.clock import Clock
from orchestrator.job.monitors.scheduler import PATROL_TTLS
from orchestrator.job.this_job import ThisJob
from orchestrator.model.fields import format_duration
from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import Phase, reference
from orchestrator.rules import waits
from orchestrator.schedulers.base import RefusedError
from trainonce.chunk.state import ChunkState, Outset
from trainonce.entries import Remark
from trainonce.errors import TrainonceError

_LOOKS = 20  # at the queue, while the standby is due to wait
_AT_ONCE, _FAR_TOO_SOON = 5.0, 0.25  # seconds, and a share of the time to the stop


@dataclass(frozen=True)
class ComingStop:
    """Of a chunk that trains, and will not reach the arm's end."""

    stops_in: float
    to_make_way: float  # the longest that it may take to come to a save, once it is asked


def coming_stop(state: ChunkState, outset: Outset, now: float) -> ComingStop | None:
    account, pacer = state.account, outset.pacer
    if state.killed or pacer.stop_cause or account.finished or account.update <= account.choice.update:
        return None
    stops_in = pacer.deadline - pacer.margin() - now
    if account.reports and pacer.last:
        (first, began), (last, ended) = account.reports[0], account.reports[-1]
        if last == first or (pacer.last - last) * (ended - began) / (last - first) < stops_in:
            return None
    on_request = state.attached or outset.manner.stop_by != "checkpoint" or state.observed.saves_on_request
    between_saves = state.watched.rhythm.between_saves if account.sealed else None
    return ComingStop(stops_in, 0.0 if on_request else between_saves or math.inf)


class StandbyMonitor:
    def __init__(self, job: ThisJob, clock: Clock) -> None:
        self.stop: ComingStop | None = None  # the chunk's loop keeps it up to date
        self._job = job
        self._clock = clock
        self._look_at = -math.inf
        self._said: set[str] = set()

    def look(self) -> None:
        job, stop, now = self._job, self.stop, self._clock.monotonic()
        if stop is None or now < self._look_at or not stop.stops_in <= waits.MOST_OF_A_JOB * job.monitor.limit:
            return
        history = job.directory.history()
        lead = waits.lead(history, job.monitor.limit, stop.to_make_way)
        if not lead or stop.stops_in > lead or not (standbys := waits.may_wait_ahead(history, job.number)):
            return
        self._look_at = now + max(1.0, min(lead / _LOOKS, PATROL_TTLS * history.site.lease_ttl))
        try:
            self._steer(history, standbys, stop)
        except TrainonceError as error:
            self._look_at = math.inf if isinstance(error, RefusedError) else self._look_at
            self._say(f"The standby could not be let wait for nodes ahead of time: {str(error).rstrip('.')}.")

    def _steer(self, history: History, standbys: list[Allocation], stop: ComingStop) -> None:
        tied = [each for each in standbys if each.ahead_since is None]
        if self._job.scheduler.kept_waiting_by_a_limit() - {each.intent.name for each in history.allocations}:
            self._say("The standby waits for this job's end, as a limit keeps other jobs of this user waiting.")
            self._move([each for each in standbys if each not in tied], ahead=False)
        elif tied and history.spec.resources.queue_ahead is None and self._there_is_room(history, tied, stop):
            self._say("The standby waits for this job's end, as there is room in the queue.")
        elif moved := self._move(tied, ahead=True):
            left = format_duration(max(0, round(stop.stops_in)))
            who = f"job {moved[0]} waits" if len(moved) == 1 else f"jobs {', '.join(moved)} wait"
            message = f"Queued ahead: {who} for nodes from now on, {left} before this one stops."
            self._job.journal.write(Remark(kind="queue", message=message))

    def _there_is_room(self, history: History, standbys: list[Allocation], stop: ComingStop) -> bool:
        """Slurm's estimate is too long on a quiet cluster: it counts jobs that wait for a dependency, ours too."""
        if self._job.scheduler.is_quiet():
            return True
        soon = max(_AT_ONCE, _FAR_TOO_SOON * stop.stops_in)
        job = job_request(history.spec, history.site, history.runtime, history.attempt, self._job.number, "trial")
        trials = (replace(job, resources=each.intent.resources, avoid=each.intent.avoid) for each in standbys)
        return any(wait is not None and wait < soon for wait in map(self._job.scheduler.would_start_in, trials))

    def _move(self, standbys: list[Allocation], *, ahead: bool) -> list[str]:
        """The record is there for as long as the job may start early. Return the ids of those that were moved."""
        directory, scheduler, moved = self._job.directory, self._job.scheduler, []
        jobs = scheduler.observe([*map(reference, standbys)]) if standbys else {}
        for each in standbys:
            # By the id that its name has just now: after a controller's crash the recorded one can be another job's.
            if (status := jobs[each.token]).phase is not Phase.PENDING:
                continue
            ref = replace(reference(each), job_id=status.job_id)
            if ahead:
                directory.note_ahead(each.number, self._clock.now())
            try:
                scheduler.put_behind(ref, () if ahead else (self._job.placement.job_id,))
            except TrainonceError:
                directory.note_ahead(each.number, each.ahead_since)  # so that the next look tries again
                raise
            if not ahead:
                directory.note_ahead(each.number, None)
            moved.append(str(status.job_id))
        return moved

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._job.journal.write(Remark(kind="queue", message=message))
