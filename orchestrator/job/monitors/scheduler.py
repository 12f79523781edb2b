"""The supervisor's eye on the scheduler: its own deadline, the meaning of a SIGTERM, and the standby."""

import logging
import math
import threading
import time

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import Journal
from orchestrator.chain.advance import Chain
from orchestrator.clock import awake
from orchestrator.model.history import History
from orchestrator.model.observation import JobStatus, Phase, reference
from orchestrator.model.records import Outcome, Request
from orchestrator.rules.failures import cancelled_through_scheduler
from orchestrator.rules.race import goes_before
from orchestrator.schedulers.base import Scheduler, SchedulerError
from trainonce.entries import Remark
from trainonce.errors import TrainonceError

log = logging.getLogger(__name__)
PATROL_TTLS = 5


class SchedulerMonitor:
    def __init__(
        self,
        directory: ArmDirectory,
        scheduler: Scheduler,
        chain: Chain,
        number: int,
        born: float,
        terminated: threading.Event,
        journal: Journal,
    ) -> None:
        self.terminated = terminated
        self._directory = directory
        self._scheduler = scheduler
        self._chain = chain
        self._allocation = directory.history().allocations[number - 1]
        self.born = born
        self._journal = journal
        intent = self._allocation.intent
        self._asked = math.inf if intent.joined else intent.resources.time or math.inf
        self._cause: Outcome | None = None
        self._lock = threading.Lock()
        self.deadline = born + self._asked  # in time awake: Slurm does not count a suspension either
        self._frozen = awake.frozen if intent.in_place else 0.0
        self.began = awake() if intent.in_place else born  # this allocation, where `born` is of its job
        self.leads = False  # it has taken the lease

    @property
    def limit(self) -> float:
        return self.deadline - self.born

    def patrol(self) -> None:
        """Follow a changed time limit, and replace a standby that has gone."""
        try:
            jobs = self._chain.observe()
            self._learn(jobs.get(self._allocation.token))
            self._chain.advance(jobs)
        except TrainonceError as error:
            log.warning("The standby could not be checked: %s", error)

    def thawed(self) -> float:
        """For how long this process has been frozen since the last call."""
        frozen, self._frozen = awake.frozen - self._frozen, awake.frozen
        return frozen

    def follow_a_freeze(self, frozen: float) -> None:
        """Only the scheduler knows whether it suspended the job, or whether the limit ran on meanwhile."""
        if self.ask() is None:
            self.deadline -= frozen

    def ask(self) -> JobStatus | None:
        try:
            status = self._scheduler.observe([reference(self._allocation)])[self._allocation.token]
        except (SchedulerError, OSError) as error:
            log.warning("The scheduler gave no answer: %s", error)
            return None
        self._learn(status)
        return status

    def interruption(self) -> Outcome | None:
        return self.why_terminated() if self.terminated.is_set() else None

    def why_terminated(self) -> Outcome:
        """The signal itself does not tell."""
        with self._lock:
            left = self._directory.allocation(self._allocation.number).leave
            if self._cause is None and self._allocation.intent.joined and left.exists():
                self._cause = Outcome.CANCELLED  # of this allocation alone
            if self._cause is None:
                self._journal.write(Remark(kind="signal", message="Got SIGTERM."))
                # With no answer, save and go on: the next job asks again what became of this one.
                self._cause = self._cause_of_ending() or Outcome.PREEMPTED
            return self._cause

    def cause_of_failure(self) -> Outcome | None:
        """The command can die of the scheduler's signal a moment before ours arrives."""
        return self.interruption() or self._cause_of_ending()

    def _cause_of_ending(self) -> Outcome | None:
        status = self.ask()
        if status is None:
            return None
        cause = status.cause or (Outcome.CANCELLED if status.phase is Phase.ENDING else None)
        if cause is Outcome.CANCELLED and self._allocation.trains:
            self._directory.request(self._cancel_the_arm)  # now, since SIGKILL may come before any outcome
        return cause

    def _cancel_the_arm(self, history: History) -> Request | None:
        if history.attempt != self._directory.attempt or not history.goes_on:
            return None
        me = history.allocations[self._allocation.number - 1]
        spare = me.stood_aside or (not self.leads and me.running and goes_before(history, me))
        return None if spare or history.accounts_for(me) else cancelled_through_scheduler(me, time.time())

    def _learn(self, status: JobStatus | None) -> None:
        if status is None or status.phase is not Phase.RUNNING or status.time_left is None:
            return
        granted = awake() + status.time_left - 1  # it is given in whole seconds
        as_asked = math.isfinite(self._asked) and status.time_limit == math.ceil(self._asked / 60) * 60
        self.deadline = min(granted, self.born + self._asked) if as_asked else granted
