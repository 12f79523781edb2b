"""One chunk of training, under the lease: check, launch, watch, stop, and say how it ended."""

import threading
import time
from dataclasses import dataclass, replace

from orchestrator.job.autopsy import Findings, examine_failure, examine_hang
from orchestrator.job.diary import Diary
from orchestrator.job.directory import ArmDirectory
from orchestrator.job.launch import plan_nodes
from orchestrator.job.life import Result
from orchestrator.job.nodes import AGENT, Nodes
from orchestrator.job.preflight import Preflight
from orchestrator.job.sentry import Sentry
from orchestrator.job.watch import Watch, cadence_of
from orchestrator.rules.exits import Exit, judge, with_cause
from orchestrator.rules.history import Ending, History, Outcome
from orchestrator.schedulers.base import Placement, Scheduler
from trainonce.channel import Hub
from trainonce.checkpoints import Checkpoints, Choice
from trainonce.coordinator import Coordinator
from trainonce.errors import ContractError, NewerFormatError, SupersededError
from trainonce.lease import Lease
from trainonce.pacing import Pacer, Timings

_BLAMES_A_NODE = (Outcome.CRASHED, Outcome.HANG, Outcome.NODE_FAILURE)


@dataclass(frozen=True)
class Context:
    directory: ArmDirectory
    scheduler: Scheduler
    placement: Placement
    number: int
    sentry: Sentry
    diary: Diary


class Chunk:
    def __init__(self, context: Context, lease: Lease) -> None:
        self._context = context
        self._lease = lease
        self._history = context.directory.history()
        self._attempt = context.directory.paths.attempt(self._history.attempt)
        self._checkpoints = Checkpoints(self._attempt.output, self._attempt.staging, self._attempt.quarantine, lease)
        self._pacer = Pacer(cadence_of(self._history.spec), _earlier_timings(self._history))
        self._preflight = Preflight(context.directory, self._history, self._checkpoints, self._record)

    def run(self) -> Result:
        context = self._context
        context.diary.reserve_room()
        try:
            choice, contract = self._preflight.check()
            plans = plan_nodes(self._history, context.number, choice.folder, context.placement.address)
        except (ContractError, NewerFormatError) as error:
            return self._result(Exit(clean=False, refusal=str(error)), Findings())
        except OSError as error:  # perhaps only this node lacks a mount, and no checkpoint is to blame
            context.diary.probe()
            end = Exit(clean=False, failure=f"The job could not start: {error}.", disk_full=context.diary.disk_full)
            return self._result(end, Findings(node=context.placement.host))
        coordinator = Coordinator(self._checkpoints, choice, contract, self._pacer, self._record, self._wait_for_lease)
        per_rank, shield = self._history.spec.per_rank, context.placement.shield
        nodes = Nodes(plans, self._lease, context.sentry.terminated, per_rank=per_rank, shield=shield)
        watch = Watch(context.directory, context.number, context.sentry, context.diary, self._lease, coordinator, nodes)
        try:
            self._supervise(watch, choice, coordinator, nodes)
        finally:
            # Before the kill, which makes every rank leave. At the end they all leave, and that blames none.
            first_gone = None if coordinator.finished or coordinator.stopped else coordinator.roster.first_gone
            ranks_dead = nodes.stop()
            coordinator.close()
        self._raise_if_superseded()
        paths = context.directory.allocation(context.number)
        if watch.hang:
            findings = examine_hang(paths, nodes, coordinator.roster)
        else:
            findings = examine_failure(paths, nodes, coordinator.roster, first_gone)
        return replace(self._result(self._exit(watch, coordinator, nodes, findings), findings), ranks_dead=ranks_dead)

    def _supervise(self, watch: Watch, choice: Choice, coordinator: Coordinator, nodes: Nodes) -> None:
        context = self._context
        hub = Hub(context.placement.bind, context.placement.address, {"rank": coordinator.serve, "node": nodes.serve})
        over = threading.Event()
        try:
            resources = self._history.allocations[context.number - 1].intent.resources
            nodes.launch(context.scheduler.on_every_node(resources, AGENT), hub.address)
            threading.Thread(target=context.sentry.patrol, args=(over,), name="patrol", daemon=True).start()
            while watch.goes_on():
                if nodes.ready:
                    self._preflight.commit(choice)
                    coordinator.clear_leftovers()
                    nodes.go()
                nodes.wait(0.1)
        finally:
            over.set()
            hub.close()

    def _exit(self, watch: Watch, coordinator: Coordinator, nodes: Nodes, findings: Findings) -> Exit:
        cause, refusal, diary = watch.cause, coordinator.refusal, self._context.diary
        if nodes.failure:
            diary.probe()
            cause = cause or self._context.sentry.cause_of_failure()
            if nodes.failure.gate and cause is None:
                refusal = with_cause(nodes.failure.text, findings.lines)
        if cause is None and coordinator.stopped:
            cause = Outcome(self._pacer.stop_cause or Outcome.TIME_LIMIT)
        return Exit(
            clean=nodes.succeeded,
            failure=findings.failure,
            lines=findings.lines,
            refusal=refusal,
            hang=watch.hang and watch.hang + ("" if findings.rank is None else f" Rank {findings.rank} is behind."),
            disk_full=diary.disk_full,
            cause=cause,
            stopped=coordinator.stopped,
            begun=coordinator.begun,
            update=coordinator.update,
            sealed=coordinator.sealed,
            last=coordinator.update if coordinator.finished else self._pacer.last,
        )

    def _result(self, end: Exit, findings: Findings) -> Result:
        self._context.diary.release_room()
        self._checkpoints.discard_staging()
        self._context.diary.sync()
        judgement = judge(end)
        went_wrong = judgement.fatal or judgement.outcome in _BLAMES_A_NODE
        ending = Ending(
            outcome=judgement.outcome,
            reason=judgement.reason,
            fatal=judgement.fatal,
            time=time.time(),
            sealed=end.sealed,
            until=self._history.spec.target,
            update_seconds=self._pacer.timings.update,
            save_seconds=self._pacer.timings.save,
            failed_rank=findings.rank if went_wrong else None,
            failed_node=findings.node if went_wrong and not judgement.fatal else None,
            log=findings.lines if went_wrong else (),
        )
        if end.sealed is None:
            return Result(ending)
        newest = self._checkpoints.path(end.sealed).relative_to(self._context.directory.paths.folder)
        return Result(ending, checkpoint=newest.as_posix())

    def _record(self, kind: str, message: str | None = None, **fields: object) -> None:
        self._context.diary.record(kind, message, **fields)
        if kind == "training":
            self._context.directory.storage.replace(self._attempt.contract, {"terms": fields["contract"]})

    def _wait_for_lease(self) -> None:
        while not self._lease.valid_for():
            self._raise_if_superseded()
            time.sleep(0.05)

    def _raise_if_superseded(self) -> None:
        if self._lease.superseded:
            self._context.diary.release_room()
            raise SupersededError("Another allocation has taken over the lease.")


def _earlier_timings(history: History) -> Timings:
    endings = [allocation.ending for allocation in reversed(history.allocations) if allocation.ending]
    return Timings(
        update=next((ending.update_seconds for ending in endings if ending.update_seconds), None),
        save=next((ending.save_seconds for ending in endings if ending.save_seconds), None),
    )
