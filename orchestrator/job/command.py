"""The user's command while it runs: its nodes, whoever follows its progress, and the facts of how it ended."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import Diary
from orchestrator.armdir.lease import Lease
from orchestrator.job.autopsy import Findings, examine_failure, examine_hang
from orchestrator.job.monitors.logs import Observer
from orchestrator.job.monitors.nodes import AGENT, Nodes
from orchestrator.job.monitors.scheduler import Sentry
from orchestrator.job.start.launch import Launch
from orchestrator.job.start.verification import Verification
from orchestrator.job.stopper import Stopper
from orchestrator.job.watch import Watch
from orchestrator.model.history import History
from orchestrator.model.records import Outcome, spec_in
from orchestrator.rules.exits import Exit, with_cause
from orchestrator.schedulers import slurm_join
from orchestrator.schedulers.base import Placement, Scheduler
from trainonce.chunk.ledger import Ledger
from trainonce.chunk.ranks import Coordinator
from trainonce.protocol import Hub
from trainonce.saving.pattern import Found


@dataclass(frozen=True)
class Context:
    directory: ArmDirectory
    scheduler: Scheduler
    placement: Placement
    number: int
    sentry: Sentry
    diary: Diary


class RunningCommand:
    """Ranks that attach talk to the coordinator. Until one does, the observer and the stopper stand in."""

    def __init__(
        self,
        context: Context,
        history: History,
        lease: Lease,
        ledger: Ledger,
        launch: Launch,
        verification: Verification,
        between_saves: float | None,
    ) -> None:
        self.ranks_dead = False
        self._context = context
        self._history = history
        self._ledger = ledger
        self._first_gone: int | None = None
        spec, sentry = history.spec, context.sentry
        self._verification = verification
        self._committed, self._decided = False, threading.Event()
        self._coordinator = Coordinator(ledger, lambda: self._decided.wait() and self._committed)
        settle = max(0.5, min(history.site.lease_ttl / 6, sentry.limit / 30))
        self._observer = observer = Observer(
            spec,
            ledger,
            settle,
            between_saves,
            lambda: self._attached,
            context.directory.allocation(context.number).versions,
        )
        self._nodes = nodes = Nodes(
            launch.nodes,
            lease,
            sentry.terminated,
            observer.hear,
            per_rank=spec.per_rank,
            shield=context.placement.shield,
        )
        ledger.wait_for_logs = observer.catch_up
        self._stopper = Stopper(spec, ledger, observer, nodes, launch.stop_file)
        self._watch = Watch(
            context.directory,
            context.number,
            sentry,
            context.diary,
            lease,
            ledger,
            self._coordinator,
            observer,
            self._stopper,
            nodes,
        )

    @property
    def there_before(self) -> set[Found]:
        return self._observer.sealer.there_before

    @property
    def between_saves(self) -> float | None:
        return self._observer.rhythm.between_saves

    @property
    def peak_memory(self) -> int:
        return self._nodes.peak_memory

    @property
    def overran(self) -> bool:
        return not self._attached and self._observer.overran

    @property
    def _attached(self) -> bool:
        return self._coordinator.roster.size > 0

    def run(self, commit: Callable[[], None]) -> None:
        """`commit` is called once every node has passed the gate, and all is verified."""
        context, ledger, nodes = self._context, self._ledger, self._nodes
        roles = {"rank": self._coordinator.serve, "node": nodes.serve, "hasher": self._verification.serve}
        hub, over = Hub(context.placement.bind, context.placement.address, roles), threading.Event()
        try:
            self._verification.start(nodes.wake)
            intent = self._history.allocations[context.number - 1].intent
            if intent.joined:
                nodes.launch([slurm_join.on_every_node(intent.joined, AGENT)], hub.address)
            else:
                nodes.launch(context.scheduler.on_every_node(intent.resources, AGENT), hub.address)
            threading.Thread(target=context.sentry.patrol, args=(over,), name="patrol", daemon=True).start()
            if self._start(commit):
                while self._watch.goes_on():
                    nodes.wait(0.1)
        finally:
            over.set()
            self._verification.stop()
            self._decided.set()
            hub.close()
            # Before the kill, which makes every rank leave. At the end they all leave, and that blames none.
            self._first_gone = None if ledger.finished or ledger.stopped else self._coordinator.roster.first_gone
            by_itself = nodes.succeeded
            self.ranks_dead = nodes.stop()
        self._observer.stop(by_itself=by_itself)
        if by_itself and not self._attached:
            self._stopper.note_the_answer()
        self._stopper.clear()
        if self._observer.error:
            raise self._observer.error

    def _start(self, commit: Callable[[], None]) -> bool:
        """Ranks that are known to attach start at once, and wait there. Any others wait until all is verified."""
        nodes, verification, early = self._nodes, self._verification, self._will_attach()
        while not (verification.passed and (nodes.ready or nodes.going)):
            # A script that has ended by itself may have met the very damage that the hashing is about to find.
            undecided = verification.passed is None and nodes.going and (nodes.failure or nodes.succeeded)
            if verification.passed is False or not (undecided or self._watch.goes_on()):
                return False
            # What a user's script makes of a changed input before it attaches, such as a cache, would outlive it.
            if early and nodes.ready and (verification.inputs_passed or self._history.spec.trainer):
                nodes.go()
            nodes.wait(0.1)
        if self._history.spec.gate:
            self._ledger.record(
                "gate", f"The gate passed. `logs --gate --allocation {self._context.number}` has its report."
            )
        commit()
        self._ledger.clear_leftovers()
        self._stopper.clear()
        self._observer.start(nodes.heard_until)
        self._committed = True
        self._decided.set()
        nodes.go()
        return True

    def _will_attach(self) -> bool:
        """They did in the last job that trained, and nothing has been amended since that was queued."""
        history = self._history
        last = next(
            (each for each in reversed(history.allocations_here) if each.ending and each.ending.startup_seconds), None
        )
        unchanged = last is not None and not any(map(spec_in, history.requests[last.intent.requests :]))
        return history.spec.trainer is not None or (unchanged and self._context.directory.hooked())

    def examine(self) -> tuple[Exit, Findings]:
        paths, roster = self._context.directory.allocation(self._context.number), self._coordinator.roster
        if self._watch.hang:
            findings = examine_hang(paths, self._nodes, roster)
        else:
            findings = examine_failure(paths, self._nodes, roster, self._first_gone)
        end = self._exit(findings)
        return end if self._attached else self._seen_from_outside(end), findings

    def _exit(self, findings: Findings) -> Exit:
        ledger, nodes, watch, diary = self._ledger, self._nodes, self._watch, self._context.diary
        cause, refusal = watch.cause, ledger.refusal
        if nodes.failure:
            diary.probe()
            cause = cause or self._context.sentry.cause_of_failure()
            if nodes.failure.gate and cause is None:
                refusal = with_cause(nodes.failure.text, findings.lines)
        if cause is None and (ledger.stopped or self._stopper.asked):
            cause = Outcome(ledger.pacer.stop_cause or Outcome.TIME_LIMIT)
        return Exit(
            clean=nodes.succeeded,
            failure=findings.failure,
            lines=findings.lines,
            refusal=refusal,
            hang=watch.hang and watch.hang + ("" if findings.rank is None else f" Rank {findings.rank} is behind."),
            disk_full=diary.disk_full,
            cause=cause,
            stopped=ledger.stopped,
            begun=ledger.begun,
            update=ledger.update,
            sealed=ledger.sealed,
            last=ledger.update if ledger.finished else ledger.pacer.last,
            planned=ledger.pacer.last if ledger.update < (ledger.pacer.last or 0) else None,
        )

    def _seen_from_outside(self, end: Exit) -> Exit:
        ledger, sealer, stopper = self._ledger, self._observer.sealer, self._stopper
        described, last = self._history.spec.checkpoints.path, ledger.pacer.last
        pattern = ledger.checkpoints.shape.pattern.text
        reached = last is not None and (ledger.sealed or 0) >= last
        ran_its_course = end.clean or end.cause is Outcome.TIME_LIMIT
        if ran_its_course and not (ledger.sealed or ledger.begun or sealer.torn or self._history.spec.trainer):
            ledger.warn(
                f"The script never attached, and nothing has appeared at {pattern} in its output folder, so a job "
                "that is cut short loses all its work. "
                "Use the HF Trainer or trainonce.attach(), or set checkpoints.path."
            )
        if stopper.unheard:
            ledger.warn(
                f"No process had a handler for the signal of `stop.by: {self._history.spec.stop.by}`, so none was sent."
            )
        # An exit that we asked for does not show that training is over.
        clean = (reached and self._observer.overran) or (end.clean and (reached or not stopper.asked))
        if clean and not sealer.torn and not end.refusal and (reached or last is None):
            ledger.finish()
        return replace(
            end,
            clean=clean,
            stopped=(end.stopped or stopper.answered) and not (clean and reached),
            last=last,
            advanced=sealer.count > 0,
            torn=sealer.torn,
            unseen=self._unrecognised(end),
            awaited=described and pattern,
            watched=self._history.spec.watch.update is not None,
        )

    def _unrecognised(self, end: Exit) -> tuple[str, ...]:
        """Of a script that relies on us to resume it. Its first real checkpoint may just not have been due yet."""
        ledger, spec = self._ledger, self._history.spec
        cut = end.cause is Outcome.TIME_LIMIT or (end.cause is Outcome.PREEMPTED and not spec.checkpoints.path)
        if not cut or ledger.checkpoints.find() or not (spec.resume_args or spec.watch.update):
            return ()
        output = ledger.checkpoints.output
        saves = (path for path in output.rglob("*") if path.suffix in (".pt", ".pth", ".ckpt", ".safetensors"))
        return tuple(path.relative_to(output).as_posix() for path in itertools.islice(saves, 3))
