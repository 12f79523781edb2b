"""An allocation's life, from its first act to its last. What it does under the lease is the `Work`."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import EvaluationDirectory
from orchestrator.armdir.lease import Lease
from orchestrator.chain.advance import Chain
from orchestrator.chain.dependents import Dependents
from orchestrator.chain.takeover import Takeover, take_lease
from orchestrator.clock import Clock
from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import Holder, Observation, Phase, jobs_of_interest, reference
from orchestrator.model.reasons import Reason
from orchestrator.model.records import Ending, Evaluated, Outcome, Start
from orchestrator.rules import in_place, race
from orchestrator.rules.evaluations import may_run, result_may_be_unseen
from orchestrator.rules.slots import next_purpose
from orchestrator.schedulers.base import Placement, Scheduler, Schedulers
from trainonce.entries import Entry, Remark
from trainonce.errors import DamagedRecordError, SupersededError, TrainonceError
from trainonce.protocol import Metrics

log = logging.getLogger(__name__)
_VISIBLE_WITHIN = 120.0
_CATCH_UP_TTLS = 5
_HAND_OVER_TTLS = 60  # while the controller is down nobody else can have these nodes either


@dataclass(frozen=True)
class Result:
    ending: Ending
    ranks_dead: bool = True
    checkpoint: str | None = None  # the newest one, relative to the arm directory
    unfit: str | None = "the fault was not the command's"  # why the command cannot be started again on these nodes


class Work(Protocol):
    def write(self, entry: Entry) -> None: ...

    def interruption(self) -> Ending | None:
        """How to end, if the scheduler has asked this job to."""

    def time_left(self) -> float: ...

    def prepare(self, wanted: Callable[[], bool]) -> str | None:
        """Do all that needs no lease, for as long as it is `wanted`. Return what went wrong."""

    def hold(self, lease: Lease) -> None:
        """Keep confirming the lease, from now until the process ends."""

    def train(self, lease: Lease) -> Result: ...


def await_intent(directory: ArmDirectory, number: int, clock: Clock, restore: Callable[[], object]) -> History:
    """A job can start before its node sees the records that were written for it, or the spares of purged ones."""
    began, said = clock.monotonic(), False
    while True:
        waited = clock.monotonic() - began
        try:
            restore()
            whole = True
        except OSError:  # a purge need not leave a gap, so the spares are worth a wait
            whole = False
        history = directory.history() if directory.exists() else None
        mine = history.allocations[number - 1 : number] if history else ()
        gap = directory.gap() if history else directory.paths.record
        late = waited > (history.site.visible_within if history else _VISIBLE_WITHIN)
        if history and mine and not gap and len(history.requests) >= mine[0].intent.requests and (whole or late):
            return history
        if late:
            lacking = directory.paths.request(len(history.requests) + 1) if history and mine else None
            raise DamagedRecordError(
                f"{gap or lacking or directory.allocation(number).intent} is gone, or cannot be seen from this node. "
                "`trainonce tick` restores what the database has, and `trainonce doctor --probe` checks the nodes."
            )
        if not said:
            log.info("Waiting for the arm's records to show on this node.")
        said = True
        clock.sleep(1.0)


class Life:
    def __init__(
        self, directory: ArmDirectory, scheduler: Scheduler, clock: Clock, number: int, schedulers: Schedulers
    ) -> None:
        self._directory = directory
        self._scheduler = scheduler
        self._clock = clock
        self._number = number
        mine = directory.history().allocations[number - 1]
        self._token, self._job_id = mine.token, mine.job_id
        self.goes_on_as: int | None = None  # the allocation that this job has begun next
        self.chain = Chain(directory, scheduler, clock, me=self._token)
        self.dependents = Dependents(directory.whole, schedulers, clock, me=self._token)

    def begin(self, placement: Placement) -> bool:
        """False if this allocation was withdrawn, if another copy of the job has begun it, or if it is another job's.

        That is so when a purge has taken this job's records, and its number was given out again.
        """
        if self._job_id not in (None, placement.job_id):
            return False
        ahead = self._directory.ahead_since(self._number)
        start = Start(time=self._clock.now(), job_id=placement.job_id, nodes=placement.nodes, ahead_since=ahead)
        return self._directory.start(self._number, start)

    def make_way(self, work: Work) -> None:
        """For a job that was requeued after it had begun its allocation, and may have left no successor."""
        reason, now = Reason.REQUEUED.words(job=self._job_id), self._clock.now()
        sealed = self._directory.sealed_by(self._number)
        self._directory.end(
            self._number, Ending(outcome=Outcome.LOST, code=Reason.REQUEUED, reason=reason, time=now, sealed=sealed)
        )
        self._hand_over(work)

    def live(self, placement: Placement, work: Work) -> Ending:
        lease, result = None, None
        try:
            if aside := self._await_its_turn(work):
                result = Result(aside)
            elif (takeover := self._take(placement, work)) and self._outwait(takeover, work):
                lease, result = takeover.lease, self._train(takeover, work)
        except SupersededError as error:
            result = self._cut_short(Outcome.SUPERSEDED, str(error))
        except Exception as error:
            log.exception("The supervisor failed.")
            result = self._cut_short(Outcome.CRASHED, f"The supervisor failed: {error}")
        result = result or Result(work.interruption() or self._unused())
        ending, renumbered = result.ending, result.ending.code is Reason.RENUMBERED
        stays = renumbered or self._starts_again(result, work)
        stays &= self._directory.end(self._number, ending)
        if lease and result.ranks_dead:
            lease.release({"outcome": ending.outcome.value, "checkpoint": result.checkpoint})
        log.info("%s: %s", ending.outcome, ending.reason)
        if stays:
            mine = self._directory.history().allocations[self._number - 1]
            self.goes_on_as = self.chain.go_on_in_place(mine, behind=mine.intent.behind if renumbered else ())
        if self.goes_on_as is None:
            self._hand_over(work)
        return ending

    def run_errand(self, errand: Callable[[], Ending], work: Work) -> Ending:
        """For a job that trains nothing, and so needs no lease."""
        try:
            ending = errand()
        except Exception as error:
            log.exception("The supervisor failed.")
            ending = self._ending(Outcome.CRASHED, f"The supervisor failed: {error}")
        self._directory.end(self._number, ending)
        log.info("%s: %s", ending.outcome, ending.reason)
        self._hand_over(work)
        return ending

    def evaluate(self, directory: EvaluationDirectory, run: Callable[[], Ending | Metrics]) -> Ending:
        """The errand of an evaluation's job. It runs only if every job before it is known to have ended in vain."""
        ttl = directory.history().site.lease_ttl
        patience = self._clock.monotonic() + _CATCH_UP_TTLS * ttl
        while min(self.chain.advance(self.chain.observe()).open_numbers, default=math.inf) < self._number:
            if self._clock.monotonic() > patience:
                break
            self._clock.sleep(min(ttl / 10, 2.0))
        patience = self._clock.monotonic() + directory.history().site.visible_within
        while result_may_be_unseen(evaluation := directory.history(), self._clock.now()):
            if self._clock.monotonic() > patience:
                break
            self._clock.sleep(min(ttl / 10, 2.0))
        if not (may_run(evaluation, self._number) and self._number in evaluation.open_numbers[:1]):
            return self._ending(Outcome.UNUSED, "The evaluation did not need it.")
        if isinstance(metrics := run(), Ending):
            return metrics
        now = self._clock.now()
        used, job = directory.history().gpu_seconds(now), evaluation.allocations[self._number - 1].job_id
        directory.conclude(Evaluated(metrics=metrics, time=now, job_id=job or "", gpu_seconds=used))
        return self._ending(Outcome.FINISHED, f"Evaluated update {evaluation.update}.")

    def _await_its_turn(self, work: Work) -> Ending | None:
        """How this allocation ends, if it is not the one to train next."""
        history = self._directory.history()
        if race.only_queues(history, history.allocations[self._number - 1]):
            return self._unused_for(Reason.REPLACED, why=" by one with other resources")
        # Before it queues a standby, which would else have the lower number in its turn.
        if self._is_overtaken(history) and self._wanted(work):
            return self._unused_for(Reason.RENUMBERED)
        history, jobs = self._catch_up(work)
        mine = history.allocations[self._number - 1]
        if (rival := race.rival_of(history, mine)) and race.is_a_bystander(history, mine, jobs):
            return self._unused_for(Reason.LOST_THE_RACE, job=rival.job_id)
        if ahead := race.predecessor_of(history, mine):
            problem = self._relieve(ahead, work)
            history = self._directory.history()
            if race.predecessor_of(history, mine) and (problem or work.interruption()):
                return self._unused_for(Reason.STOOD_BY, job=ahead.job_id, why=problem or "the scheduler ended it.")
            self._catch_up(work)
        return None

    def _relieve(self, ahead: Allocation, work: Work) -> str | None:
        """Get ready, ask the job that trains to save and leave, and wait until it has. Return what went wrong."""
        message = f"Started while job {ahead.job_id} trains, which is asked to save once this one is ready."
        work.write(Remark(kind="queue", message=message))
        ttl = self._directory.history().site.lease_ttl
        ask_at = self._clock.monotonic() + ttl / 2

        def waits() -> bool:
            nonlocal ask_at
            if (now := self._clock.monotonic()) >= ask_at:  # that job may die without a word
                ask_at = now + ttl / 2
                self.chain.advance(self.chain.observe())
            history = self._directory.history()
            return self._wanted(work) and bool(race.predecessor_of(history, history.allocations[self._number - 1]))

        if problem := work.prepare(waits):
            return problem
        began = self._clock.monotonic()
        if waits():
            self._directory.note_ready(self._number)
        while waits():
            self._clock.sleep(min(0.1 + (self._clock.monotonic() - began) / 50, 1.0))
        return None

    def _is_overtaken(self, history: History) -> bool:
        """Allocations train in the order of their numbers, and one that began in place has passed those that wait."""
        mine, *later = history.allocations[self._number - 1 :]
        passed = any(each.started and each.intent.in_place and not each.stood_aside for each in later)
        return passed and not race.rival_of(history, mine)

    def _catch_up(self, work: Work) -> tuple[History, Observation]:
        """Close the last allocation and queue a standby. If the last job was cancelled, this is where it shows."""
        ttl = self._directory.history().site.lease_ttl
        patience = self._clock.monotonic() + _CATCH_UP_TTLS * ttl
        while True:
            jobs = self.chain.observe()
            history = self.chain.advance(jobs)
            mine = history.allocations[self._number - 1]
            before = (a for a in history.allocations_here if a.number < mine.number or a.job_id in mine.intent.behind)
            last = [a for a in before if a.started and not a.stood_aside and a.intent.name != mine.intent.name][-1:]
            # One that has made way is still being cleaned up, and that is no sign of a cancel.
            unclear = [a.token for a in last if not (a.ending and mine.ahead_since and reference(a).settled)]
            earlier = [jobs.get(job.token) for job in jobs_of_interest(history) if job.token in unclear]
            known = all(job is not None and (job.phase is not Phase.ENDING or job.cause) for job in earlier)
            restarted = mine.intent.in_place and not mine.intent.behind  # its job has been through this
            if known or restarted or not self._wanted(work) or self._clock.monotonic() > patience:
                return history, jobs
            self._clock.sleep(min(ttl / 10, 2.0))

    def _take(self, placement: Placement, work: Work) -> Takeover | None:
        history = self._directory.history(allocations=False)
        me = Holder(history.attempt, self._number, self._token, placement.job_id, history.site.lease_ttl)
        takeover = take_lease(self._directory, self._scheduler, self._clock, me, lambda: not self._wanted(work))
        if takeover:
            work.hold(takeover.lease)
        return takeover

    def _train(self, takeover: Takeover, work: Work) -> Result | None:
        last = takeover.previous
        if not self._wanted(work):
            return None
        # The lease tells of a later allocation even if its records have yet to show.
        passed = last and last.attempt == self._directory.attempt and last.allocation > self._number
        if passed or (last and not last.allocation and self._is_overtaken(self._directory.history())):
            return Result(self._unused_for(Reason.RENUMBERED), checkpoint=takeover.checkpoint)
        return work.train(takeover.lease)

    def _starts_again(self, result: Result, work: Work) -> bool:
        history, ending = self._directory.history(), result.ending
        if not in_place.would_start_again(history, self._number, ending) or work.interruption():
            return False
        why = result.unfit or in_place.obstacle(history, self._number, ending, work.time_left())
        said = f"Leaving it to the next job, since {why}." if why else "Starting again on the same nodes."
        work.write(Remark(kind="queue", message=said))
        return why is None

    def _outwait(self, takeover: Takeover, work: Work) -> bool:
        """A lease given up during this wait is not released, so the next holder waits in its turn."""
        if takeover.wait and takeover.previous:
            who = f"Job {takeover.previous.job_id}" if takeover.previous.allocation else "A command"
            message = f"{who} did not release the lease. Waiting {takeover.wait:g} s for any ranks."
            work.write(Remark(kind="takeover", message=message))
        end = self._clock.monotonic() + takeover.wait
        while (left := end - self._clock.monotonic()) > 0:
            if not self._wanted(work):
                return False
            self._clock.sleep(min(left, takeover.wait / 10, 1.0) + 0.001)
        return True

    def _wanted(self, work: Work) -> bool:
        return work.interruption() is None and next_purpose(self._directory.history()) == "train"

    def _hand_over(self, work: Work) -> None:
        """Leave a live successor if the arm goes on, and no job if it does not."""
        ttl = self._directory.history().site.lease_ttl
        began = self._clock.monotonic()
        # A scheduler that has never answered is not down, but out of this node's reach.
        while self._clock.monotonic() - began < ttl * (_HAND_OVER_TTLS if self.chain.ever_answered else _CATCH_UP_TTLS):
            try:
                self._directory.restore(self._directory.records)  # a purge may have taken some since the job began
                work.interruption()  # a late scancel ends the arm too
                self._see_to_dependents()  # first, while a standby would still do it if this job died
                history = self.chain.advance(self.chain.observe())
                known = self.chain.answered and history.all_confirmed and (history.goes_on or self._see_to_dependents())
                if known and (not next_purpose(history) or history.open_numbers or self._stand_in(history, work)):
                    return
            except OSError as error:
                log.warning("The next job could not be seen to: %s", error)
            self._clock.sleep(ttl / 4)

    def _see_to_dependents(self) -> bool:
        try:
            return self.dependents.see_to()
        except TrainonceError as error:  # the arm's own chain does not depend on them
            log.warning("The arm's evaluations and branches could not be seen to: %s", error)
            return True

    def _stand_in(self, history: History, work: Work) -> bool:
        """False if it is worth another try. A job that the scheduler is ending has no say in what becomes of it."""
        if work.interruption() is None and self.chain.hold_over(history):
            log.info("The scheduler takes no new job, so this one is requeued.")
            return True
        if self.chain.answered:
            log.warning("No job follows this one. `trainonce tick` or `trainonce serve` will queue it.")
        return self.chain.answered

    def _cut_short(self, outcome: Outcome, reason: str) -> Result:
        sealed = self._directory.sealed_by(self._number)
        return Result(Ending(outcome=outcome, reason=reason, time=self._clock.now(), sealed=sealed), ranks_dead=False)

    def _unused(self) -> Ending:
        goes_on = self._directory.history().goes_on
        return self._ending(Outcome.UNUSED, "Another job holds the lease." if goes_on else "The arm did not need it.")

    def _unused_for(self, code: Reason, **facts: object) -> Ending:
        return Ending(outcome=Outcome.UNUSED, code=code, reason=code.words(**facts), time=self._clock.now())

    def _ending(self, outcome: Outcome, reason: str) -> Ending:
        return Ending(outcome=outcome, reason=reason, time=self._clock.now())
