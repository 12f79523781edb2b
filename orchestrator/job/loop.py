"""Runs a chunk's state machine in a job: starts the monitors, feeds it their events, and does what it says."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import assert_never

from orchestrator.armdir.lease import Lease
from orchestrator.checkpoints.shape import shape_of
from orchestrator.clock import Clock, awake
from orchestrator.job.monitors.copies import Copier, LogPosition
from orchestrator.job.monitors.requests import READ_EVERY, read_requests
from orchestrator.job.monitors.saves import SavesMonitor
from orchestrator.job.monitors.scheduler import PATROL_TTLS
from orchestrator.job.monitors.standby import StandbyMonitor, coming_stop
from orchestrator.job.start.crew import Crew
from orchestrator.job.start.overlap import will_attach
from orchestrator.job.start.verification import Verification
from orchestrator.job.this_job import ThisJob
from orchestrator.model.fields import format_duration
from orchestrator.model.history import History
from trainonce.chunk import events as ev
from trainonce.chunk.driver import Driver
from trainonce.chunk.pacing import Hang
from trainonce.chunk.state import ChunkState, Outset
from trainonce.entries import Remark, SavedEntry
from trainonce.saving.checkpoints import Checkpoints

_TICK = 0.1
_SYNC_EVERY = 5.0


class Senses:
    """Some facts must be fresh for every event: after a freeze, the first call must not find a stale lease."""

    def __init__(self, job: ThisJob, lease: Lease) -> None:
        self._job = job
        self._lease = lease
        self._known: tuple[object, ...] = (True, None, False, False, None, None)

    def changes(self) -> Iterator[ev.Event]:
        job, lease, monitor = self._job, self._lease, self._job.monitor
        valid, deadline, error = lease.valid_for() > 0, monitor.deadline, job.heartbeat.error
        facts = valid, deadline, monitor.terminated.is_set(), lease.superseded, job.journal.disk_full, error
        if facts == self._known:
            return
        events: tuple[ev.Event, ...] = (
            ev.LeaseChanged(valid),
            ev.DeadlineSet(deadline, deadline - monitor.born),
            ev.Terminated(),
            ev.LeaseTaken(),
            ev.DiskFull(),
            ev.MonitorDied("heartbeat", error or "", vital=True),
        )
        known, self._known = self._known, facts
        yield from (event for event, was, fact in zip(events, known, facts, strict=True) if was != fact)


class Loop:
    def __init__(
        self,
        job: ThisJob,
        history: History,
        lease: Lease,
        checkpoints: Checkpoints,
        outset: Outset,
        crew: Crew,
        verification: Verification,
    ) -> None:
        spec, inbox, launch = history.spec, crew.inbox, crew.launch
        self.state = ChunkState(outset, awake())
        self.ranks_dead = False
        self.nodes = crew.nodes
        log = LogPosition(outset.choice.update) if spec.watch.update else None
        if log:
            crew.overhear = log.note
        crew.work_under(lease, verification)
        settle = max(0.5, min(history.site.lease_ttl / 6, job.monitor.limit / 30))
        versions = job.directory.allocation(job.number).versions
        hear = self.nodes.hear_the_logs if spec.watch.fail or log else lambda: None
        copier = Copier(checkpoints, shape_of(spec), inbox, outset.choice.update, log, hear)
        self.saves = SavesMonitor(checkpoints, outset.choice, inbox, settle, versions, hook=spec.hook, copier=copier)
        if len(launch.nodes) > 1:
            self.saves.allow_for_other_nodes(history.site.visible_within, lambda: self.state.watched.owes_a_save)
        self._job = job
        self._history = history
        self._stop_file = launch.stop_file
        self._verification = verification
        self._inbox = inbox
        self._crew = crew
        self._outset = outset
        self._workers = crew.workers
        self._standby = StandbyMonitor(job, Clock())
        self._senses = Senses(job, lease)
        self._next_tick = 0.0
        hear_the_logs = self.nodes.hear_the_logs if spec.watch.fail else lambda: None
        self._driver = Driver(self.state, checkpoints, self._workers, awake, self._act, hear_the_logs)

    def run(self, commit: Callable[[], None], settle: Callable[[], bool] | None) -> None:
        """`commit` is called once every node has passed the gate, and all is verified.

        `settle` is for a command that the observer will hold, and says whether it would find its files as they must be.
        """
        state, nodes = self.state, self.nodes
        with closing(self._crew), closing(self.saves):
            try:
                self._start_monitors()
                if self._start(commit, settle):
                    while not state.killed:
                        self._turn()
            finally:
                by_itself = nodes.succeeded
                self.ranks_dead = self._crew.stop(check_gpus=bool(nodes.failure or state.hang) and not state.cause)
            self._inbox.post(ev.CommandGone(by_itself))
            while not state.done:
                self._turn()
            if state.account.doubt and (good := state.account.newest) and not good.path.exists():
                self._dispatch(ev.Vanished(good))
        self._clear_the_stop_file()

    def _start_monitors(self) -> None:
        job, workers = self._job, self._workers
        self._verification.start(lambda: self._inbox.post(ev.Tick()))
        self._crew.start()
        workers.once("deadline", job.monitor.ask)
        workers.every("scheduler", PATROL_TTLS * self._history.site.lease_ttl, job.monitor.patrol)
        workers.every("requests", READ_EVERY, self._read_requests)
        workers.every("dependents", READ_EVERY, job.dependents.look)
        workers.every("standby", READ_EVERY, self._standby.look)
        workers.every("journal", _SYNC_EVERY, job.journal.sync)
        with suppress(OSError):
            self._read_requests()

    def _read_requests(self) -> None:
        for event in read_requests(self._job.directory, self._job.number):
            self._inbox.post(event)

    def _start(self, commit: Callable[[], None], settle: Callable[[], bool] | None) -> bool:
        """Ranks that are known to wait for the verdict start at once. Any others start when all is verified."""
        nodes, verification, spec = self.nodes, self._verification, self._history.spec
        attaches, held = will_attach(self._history, hooked=self._job.directory.hooked()), False
        self._turn()
        while not (verification.passed and (nodes.ready or nodes.going)):
            # A script that has ended by itself may have met the very damage that the hashing is about to find.
            undecided = verification.passed is None and nodes.going and (nodes.failure or nodes.succeeded)
            if verification.passed is False or (self.state.killed and not undecided):
                return False
            # What a user's script makes of a changed input before it attaches, such as a cache, would outlive it.
            if attaches and nodes.ready and (verification.inputs_passed or spec.trainer):
                self._go()
            elif settle and nodes.ready and verification.inputs_passed:
                held, settle = settle(), None
                if held:
                    self._make_ready()
                    nodes.go()  # not yet `Launched`: while it is held, a stop need not wait for a save
            self._turn()
        if self.state.killed and not nodes.going:
            return False
        if spec.gate:
            message = f"The gate passed. `logs --gate --allocation {self._job.number}` has its report."
            self._job.journal.write(Remark(kind="gate", message=message))
        commit()
        self._driver.clear_leftovers()
        if not held:
            self._make_ready()
        self._workers.once("saves", partial(self.saves.run, nodes.heard_until), vital=True)
        self._dispatch(ev.Cleared())
        if not self.state.killed:  # by news that came during the commit
            self._go()
            self._crew.release()
        return True

    def _make_ready(self) -> None:
        self._clear_the_stop_file()
        self._job.directory.storage.patiently(self.saves.take_stock)

    def _go(self) -> None:
        self.nodes.go()
        self._dispatch(ev.Launched())

    def _turn(self) -> None:
        for event in self._inbox.take(_TICK):
            self._dispatch(event)
        if (now := awake()) >= self._next_tick:
            self._next_tick = now + _TICK / 2
            self.nodes.check()
            if frozen := self._job.monitor.thawed():
                self._workers.once("deadline", partial(self._job.monitor.follow_a_freeze, frozen))
            self._dispatch(ev.Tick())
            self._standby.stop = coming_stop(self.state, self._outset, now)

    def _dispatch(self, event: ev.Event) -> None:
        for change in self._senses.changes():
            self._driver.dispatch(change)
        self._driver.dispatch(event)

    def _act(self, instruction: ev.JobInstruction) -> None:
        job = self._job
        match instruction:
            case ev.WriteEntry():
                job.journal.write(instruction.entry)
                if isinstance(instruction.entry, SavedEntry):
                    job.dependents.stir()
            case ev.NoteTraining():
                if instruction.hooked:
                    self.saves.close()
                job.directory.note_training(instruction.terms, hooked=instruction.hooked)
            case ev.NoteObserved():
                self.saves.stand_down()
            case ev.NoteDoubt():
                job.directory.note_doubt(instruction.doubt)
            case ev.AskWhy():
                self._workers.once("scheduler", lambda: self._inbox.post(ev.StopWanted(job.monitor.why_terminated())))
            case ev.AskToStop():
                self._workers.guarded("stop", self._ask_to_stop, vital=True)()
            case ev.Kill():
                if instruction.hang:
                    message = f"{describe_hang(instruction.hang)} The Python stacks go to the logs."
                    job.journal.write(Remark(kind="hang", message=message))
                    self.nodes.dump_stacks()
            case ev.LookOnceMore():
                self.saves.sweep(by_itself=instruction.by_itself)
            case _:
                assert_never(instruction)

    def _ask_to_stop(self) -> None:
        signal = self._history.spec.stop.signal
        self.nodes.expect_exits(signal)
        if self._stop_file:
            self._stop_file.parent.mkdir(parents=True, exist_ok=True)
            self._stop_file.touch()
        how = f"by creating {self._stop_file}" if self._stop_file else f"with {signal}"
        self._job.journal.write(Remark(kind="asked", message=f"Asking the script to save and stop, {how}."))

    def _clear_the_stop_file(self) -> None:
        """One that is left behind would stop the next chunk at once."""
        if self._stop_file:
            self._job.directory.storage.patiently(partial(self._stop_file.unlink, missing_ok=True))


def describe_hang(hang: Hang) -> str:
    when = "at start-up" if hang.after is None else f"after update {hang.after}"
    key = "hang_after" if hang.training else "start_within"
    return f"Nothing moved for {format_duration(round(hang.seconds))} {when} (policy.{key})."
