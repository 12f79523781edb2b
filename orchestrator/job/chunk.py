"""One chunk of training, under the lease: check, launch, watch, stop, and say how it ended."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.job import preflight
from orchestrator.job.directory import ArmDirectory
from orchestrator.job.launch import plan_nodes
from orchestrator.job.life import Result
from orchestrator.job.logs import decisive_line
from orchestrator.job.nodes import AGENT, Nodes
from orchestrator.job.sentry import Sentry
from orchestrator.rules.exits import Exit, judge
from orchestrator.rules.history import Ending, History, Outcome
from orchestrator.schedulers.base import Placement, Scheduler
from orchestrator.spec.models import ArmSpec
from trainonce.channel import Hub
from trainonce.checkpoints import Checkpoints, Choice
from trainonce.contract import SCIENCE, Contract
from trainonce.coordinator import Coordinator, Recorder
from trainonce.errors import ContractError, NewerFormatError, SupersededError
from trainonce.lease import Lease
from trainonce.pacing import Cadence, Pacer, Timings

log = logging.getLogger(__name__)
CONTROL_INTERVAL = 0.5
SYNC_INTERVAL = 5.0
EXIT_WITHIN = 60.0  # after the save that ends a chunk


@dataclass(frozen=True)
class Context:
    directory: ArmDirectory
    scheduler: Scheduler
    placement: Placement
    number: int
    sentry: Sentry
    record: Recorder
    sync_journal: Callable[[], None]


class Chunk:
    def __init__(self, context: Context, lease: Lease) -> None:
        self._context = context
        self._lease = lease
        self._history = context.directory.history()
        self._attempt = context.directory.paths.attempt(self._history.attempt)
        self._checkpoints = Checkpoints(self._attempt.output, self._attempt.staging, self._attempt.quarantine, lease)
        self._pacer = Pacer(_cadence(self._history.spec), _earlier_timings(self._history))
        self._cause: Outcome | None = None
        self._kill_now = False

    def run(self) -> Result:
        try:
            choice, contract = self._check()
        except (ContractError, NewerFormatError) as error:
            return self._result(Exit(clean=False, refusal=str(error)))
        except OSError as error:  # perhaps only this node lacks a mount, and no checkpoint is to blame
            return self._result(Exit(clean=False, failure=f"{error.filename} cannot be read: {error.strerror}."))
        context = self._context
        coordinator = Coordinator(self._checkpoints, choice, contract, self._pacer, self._record, self._wait_for_lease)
        plans = plan_nodes(self._history, context.number, choice.folder, context.placement.address)
        nodes = Nodes(plans, self._lease, context.sentry.terminated, shield=context.placement.shield)
        hub = Hub(context.placement.bind, context.placement.address, {"rank": coordinator.serve, "node": nodes.serve})
        over = threading.Event()
        try:
            resources = self._history.allocations[context.number - 1].intent.resources
            nodes.launch(context.scheduler.on_every_node(resources, AGENT), hub.address)
            context.sentry.ask()
            threading.Thread(target=context.sentry.patrol, args=(over,), name="patrol", daemon=True).start()
            self._watch(choice, coordinator, nodes)
        finally:
            over.set()
            ranks_dead = nodes.stop()
            hub.close()
            coordinator.close()
            context.sync_journal()
        self._raise_if_superseded()
        return replace(self._result(self._exit(coordinator, nodes)), ranks_dead=ranks_dead)

    def _check(self) -> tuple[Choice, Contract]:
        spec, directory = self._history.spec, self._context.directory
        warn = self._warn if spec.policy.on_mismatch == "warn" else None
        for change in preflight.check_inputs(spec):
            if warn is None:
                raise ContractError(f"{change} Put it back, then resume.")
            warn(change)
        directory.storage.make_folder(self._attempt.output)
        choice = self._checkpoints.choose()
        if choice.seal is None:
            for update, problems in choice.rejected.items():
                self._reject(update, problems, None)
            unrecorded = (directory.sealed_by(a.number) for a in self._history.allocations if a.running)
            preflight.refuse_to_start_over(choice, self._history.sealed or next(filter(None, unrecorded), None))
        contract = Contract(choice.seal.contract if choice.seal else {}, warn)
        contract.declare({SCIENCE: spec.digest})
        return choice, contract

    def _watch(self, choice: Choice, coordinator: Coordinator, nodes: Nodes) -> None:
        sentry = self._context.sentry
        next_control = next_sync = 0.0
        leave_by = float("inf")
        while not (nodes.succeeded or nodes.failure or coordinator.refusal or self._lease.superseded):
            now = time.monotonic()
            self._pacer.deadline, self._pacer.limit = sentry.deadline, sentry.limit
            if sentry.terminated.is_set():
                coordinator.request_stop(Outcome.PREEMPTED)  # at once: asking why can take a while
                self._want_stop(coordinator, sentry.interruption())
            if now >= next_control:
                next_control = now + CONTROL_INTERVAL
                self._read_control(coordinator)
            if coordinator.stopped:
                leave_by = min(leave_by, now + EXIT_WITHIN)
            if self._kill_now or now > leave_by or (self._cause and coordinator.close_if_not_begun()):
                return
            if nodes.ready:
                self._begin(choice, coordinator)
                nodes.go()
            if now >= next_sync:
                next_sync = now + SYNC_INTERVAL
                self._context.sync_journal()
            nodes.check()
            nodes.changed.wait(0.1)
            nodes.changed.clear()

    def _begin(self, choice: Choice, coordinator: Coordinator) -> None:
        """Only now that every node has passed the gate is anything moved."""
        for update, problems in choice.rejected.items():
            self._reject(update, problems, self._checkpoints.quarantine(update))
        coordinator.clear_leftovers()
        if choice.seal is None:
            self._record("fresh", "Starting from update 1.")
            return
        newest = max([*choice.rejected, self._last_sealed()])
        if newest > choice.update:
            message = f"Fell back to checkpoint-{choice.update}. Updates up to {newest} will be trained again."
            self._record("fell_back", message, update=choice.update)
        message = f"Resuming from checkpoint-{choice.update}."
        self._record("resumed", message, update=choice.update, path=str(choice.folder), size=choice.seal.size)

    def _reject(self, update: int, problems: list[str], moved_to: Path | None) -> None:
        was = self._checkpoints.path(update)
        message = f"{was.name} is invalid: {'; '.join(problems)}." + (
            " It was moved to quarantine." if moved_to else ""
        )
        self._record("rejected", message, update=update, was=str(was), path=str(moved_to or was), problems=problems)

    def _last_sealed(self) -> int:
        endings = (allocation.ending for allocation in reversed(self._history.allocations))
        return next((ending.sealed for ending in endings if ending and ending.sealed), 0)

    def _read_control(self, coordinator: Coordinator) -> None:
        try:
            history = self._context.directory.history()
        except OSError as error:
            log.warning("The requests could not be read: %s", error)
            return
        if history.halt:
            self._want_stop(coordinator, Outcome.CANCELLED)
            self._kill_now = history.halt.now
        self._pacer.cadence = _cadence(history.spec)

    def _want_stop(self, coordinator: Coordinator, cause: Outcome | None) -> None:
        if self._cause is None and cause is not None:
            self._cause = cause
            coordinator.request_stop(cause)
            self._record("stopping", f"Stopping: {cause.replace('_', ' ')}.", cause=cause)

    def _exit(self, coordinator: Coordinator, nodes: Nodes) -> Exit:
        failure, refusal = nodes.failure, coordinator.refusal
        if failure and nodes.failed_process is not None:
            failure += decisive_line(self._context.directory.allocation(self._context.number).log(nodes.failed_process))
        cause = self._cause
        if cause is None and not nodes.succeeded:
            cause = self._context.sentry.cause_of_failure()
        if cause is None and coordinator.stopped:
            cause = Outcome(self._pacer.stop_cause or Outcome.TIME_LIMIT)
        return Exit(
            clean=nodes.succeeded,
            failure=failure,
            refusal=failure if nodes.gate_failed and cause is None else refusal,
            cause=cause,
            stopped=coordinator.stopped,
            begun=coordinator.begun,
            update=coordinator.update,
            sealed=coordinator.sealed,
            last=coordinator.update if coordinator.finished else self._pacer.last,
        )

    def _result(self, end: Exit) -> Result:
        judgement = judge(end)
        ending = Ending(
            outcome=judgement.outcome,
            reason=judgement.reason,
            fatal=judgement.fatal,
            time=time.time(),
            sealed=end.sealed,
            until=self._history.spec.target,
            update_seconds=self._pacer.timings.update,
            save_seconds=self._pacer.timings.save,
        )
        if end.sealed is None:
            return Result(ending)
        newest = self._checkpoints.path(end.sealed).relative_to(self._context.directory.paths.folder)
        return Result(ending, checkpoint=newest.as_posix())

    def _record(self, kind: str, message: str | None = None, **fields: object) -> None:
        self._context.record(kind, message, **fields)
        if kind == "training":
            self._context.directory.storage.replace(self._attempt.contract, {"terms": fields["contract"]})

    def _warn(self, message: str) -> None:
        self._record("warning", message)

    def _wait_for_lease(self) -> None:
        while not self._lease.valid_for():
            self._raise_if_superseded()
            time.sleep(0.05)

    def _raise_if_superseded(self) -> None:
        if self._lease.superseded:
            raise SupersededError("Another allocation has taken over the lease.")


def _cadence(spec: ArmSpec) -> Cadence:
    policy = spec.checkpoints
    keep = None if policy.keep == "all" else policy.keep
    return Cadence(policy.every, policy.first, keep, tuple(policy.pin), spec.target, spec.stop.margin)


def _earlier_timings(history: History) -> Timings:
    endings = [allocation.ending for allocation in reversed(history.allocations) if allocation.ending]
    return Timings(
        update=next((ending.update_seconds for ending in endings if ending.update_seconds), None),
        save=next((ending.save_seconds for ending in endings if ending.save_seconds), None),
    )
