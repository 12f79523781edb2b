"""While a command runs: turns signals, requests and silence into a stop with a save, or into a kill."""

import logging
import math

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import Diary
from orchestrator.armdir.lease import Lease
from orchestrator.clock import awake
from orchestrator.job.monitors.logs import Observer
from orchestrator.job.monitors.nodes import Nodes
from orchestrator.job.monitors.scheduler import Sentry
from orchestrator.job.stopper import Stopper
from orchestrator.model.fields import format_duration
from orchestrator.model.history import History
from orchestrator.model.records import Outcome
from orchestrator.rules import timing
from orchestrator.rules.timing import between_failures
from trainonce.chunk.ledger import Ledger
from trainonce.chunk.pacing import Cadence
from trainonce.chunk.ranks import Coordinator

log = logging.getLogger(__name__)
CONTROL_INTERVAL = 0.5
SYNC_INTERVAL = 5.0
EXIT_WITHIN = 60.0  # after the save that ends a chunk


class Watch:
    def __init__(
        self,
        directory: ArmDirectory,
        number: int,
        sentry: Sentry,
        diary: Diary,
        lease: Lease,
        ledger: Ledger,
        coordinator: Coordinator,
        observer: Observer,
        stopper: Stopper,
        nodes: Nodes,
    ) -> None:
        self.cause: Outcome | None = None  # why a stop is wanted
        self.hang: str | None = None
        self._directory = directory
        self._number = number
        self._sentry = sentry
        self._diary = diary
        self._lease = lease
        self._ledger = ledger
        self._coordinator = coordinator
        self._observer = observer
        self._stopper = stopper
        self._nodes = nodes
        self._history = directory.history()
        self._hooked_before = bool(self._history.spec.trainer) or directory.hooked()
        self._stopwatch = timing.Stopwatch(awake())
        self._next_control = self._next_sync = 0.0
        self._kill_at = math.inf

    def goes_on(self) -> bool:
        """Call it often. False means that whatever still runs must be killed now."""
        ledger, nodes, now = self._ledger, self._nodes, awake()
        nodes.check()
        if nodes.succeeded or nodes.failure or ledger.refusal or self._observer.error:
            return False
        if self._lease.superseded or self._diary.disk_full:
            return False
        self._sentry.follow_a_freeze()
        if not self._lease.valid_for():
            ledger.pacer.held_up()
        ledger.pacer.deadline, ledger.pacer.limit = self._sentry.deadline, self._sentry.limit
        if self._sentry.terminated.is_set():
            self._coordinator.request_stop(Outcome.PREEMPTED)  # at once: asking why can take a while
            self._want_stop(self._sentry.interruption())
        if now >= self._next_control:
            self._next_control = now + CONTROL_INTERVAL
            self._read_control()
        if now >= self._next_sync:
            self._next_sync = now + SYNC_INTERVAL
            self._diary.sync()
        if ledger.stopped:
            self._kill_at = min(self._kill_at, now + EXIT_WITHIN)
        return not (now >= self._kill_at or self._stops_here() or self._has_hung(now))

    def _stops_here(self) -> bool:
        wanted = self.cause is not None
        if self._coordinator.roster.size or (self._hooked_before and not self._ledger.begun):
            return wanted and self._coordinator.close_if_not_begun()
        return self._stopper.must_kill(
            wanted=wanted, urgent=self._sentry.terminated.is_set() or self.cause is Outcome.NODE_FAILURE
        )

    def _read_control(self) -> None:
        try:
            self._history = history = self._directory.history()
        except OSError as error:
            log.warning("The requests could not be read: %s", error)
            return
        written_off = history.allocations[self._number - 1].ending  # as on a node that Slurm believes lost
        if history.halt or written_off:
            cancelled = history.halt or (written_off and written_off.outcome is Outcome.CANCELLED)
            self._want_stop(Outcome.CANCELLED if cancelled else Outcome.NODE_FAILURE)
        if history.stops_at_once or (written_off and written_off.evicted):
            self._kill_at = 0.0
        self._ledger.pacer.cadence = cadence_of(history)

    def _want_stop(self, cause: Outcome | None) -> None:
        if self.cause is None and cause is not None:
            self.cause = cause
            self._coordinator.request_stop(cause)
            self._diary.record("stopping", f"Stopping: {cause.replace('_', ' ')}.", cause=cause)

    def _has_hung(self, now: float) -> bool:
        ledger, spec = self._ledger, self._history.spec
        idle = self._stopwatch.read(
            (ledger.update, ledger.sealed, ledger.later_updates), now, suspended=not self._lease.valid_for()
        )
        starting = ledger.update == ledger.choice.update
        training = not starting and not (ledger.finished and ledger.sealed == ledger.update)
        hooked = bool(self._hooked_before or self._coordinator.roster.size or spec.watch.update)
        silence = self._observer.rhythm.longest_silence
        limit = timing.allowance(spec.policy, ledger.pacer.timings, training=training, hooked=hooked, silence=silence)
        if idle <= limit or ledger.stopped:
            return False
        when = "at start-up" if starting else f"after update {ledger.update}"
        key = "hang_after" if training else "start_within"
        self.hang = f"Nothing moved for {format_duration(round(limit))} {when} (policy.{key})."
        self._diary.record("hang", f"{self.hang} The Python stacks go to the logs.")
        self._nodes.dump_stacks()
        return True


def cadence_of(history: History) -> Cadence:
    spec, policy = history.spec, history.spec.checkpoints
    every, failures = (None, between_failures(history)) if policy.every == "auto" else (policy.every, None)
    return Cadence(every, policy.first, policy.keep, tuple(policy.pin), spec.target, spec.stop.margin, failures)
