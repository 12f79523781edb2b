"""The supervisor: the one process that leads an allocation. It holds the lease and writes the journal."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from orchestrator.armdir import spare_records
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import EvaluationDirectory
from orchestrator.armdir.journal import Journal
from orchestrator.armdir.lease import Lease
from orchestrator.armdir.runtime import copy_of, installed_runtime, own_copy, store_runtime
from orchestrator.chain.pruning import prune
from orchestrator.clock import Clock, awake
from orchestrator.job.chunk import Chunk
from orchestrator.job.errands import run_after, run_evaluation
from orchestrator.job.lifecycle import Life, Result, await_intent
from orchestrator.job.monitors.dependents import DependentsMonitor
from orchestrator.job.monitors.heartbeat import Heartbeat
from orchestrator.job.monitors.scheduler import SchedulerMonitor
from orchestrator.job.start.crew import HeadStart
from orchestrator.job.this_job import ThisJob
from orchestrator.model.history import History
from orchestrator.model.paths import AllocationPaths
from orchestrator.model.records import Ending, Outcome, Runtime
from orchestrator.rules.exits import Exit, judge
from orchestrator.schedulers.base import Placement, Scheduler
from orchestrator.schedulers.choose import scheduler_for
from trainonce.entries import Entry, Remark
from trainonce.errors import TrainonceError
from trainonce.storage import FULL, PASSING, PATIENCE, Storage

log = logging.getLogger(__name__)
_FAILURES = (Outcome.CRASHED, Outcome.REFUSED, Outcome.HANG, Outcome.OUT_OF_MEMORY)


def supervise(
    folder: Path,
    attempt: int,
    number: int,
    spare: Path | None,
    born: float,
    terminated: threading.Event,
    evaluation: int = 0,
) -> int:
    awake.watch()
    os.environ.pop("SLURM_JWT", None)  # Slurm would prefer it to the node's own means, also once it has expired
    storage = Storage(PATIENCE)
    storage.waits_for = PASSING | FULL  # until the chunk, which can say that the disk is full
    directory = ArmDirectory(folder, storage, attempt, in_a_job=True)
    directory = EvaluationDirectory(directory, evaluation) if evaluation else directory
    restored: list[str] = []
    history = await_intent(
        directory, number, Clock(), lambda: restored.extend(spare_records.restore(directory, spare) if spare else ())
    )
    mine = history.served_by_the_job_of(number)
    if mine.number != number:
        storage.patiently(partial(_move_to, directory.allocation(mine.number)))
    limit = mine.intent.resources.time_min or mine.intent.resources.time or math.inf
    storage.patience = min(history.site.patience, max(limit, 60.0) / 2)
    scheduler = scheduler_for(history.spec.scheduler, history.site)
    placement = scheduler.placement(mine.intent.resources)
    try:
        return _lead(directory, history, mine.number, scheduler, placement, born, terminated, restored)
    except OSError as error:
        log.warning("The arm's storage fails: %s", error)
        if not (mine.intent.joined or terminated.is_set() or directory.knows_a_job_after(mine.number)):
            scheduler.requeue(placement.job_id)  # it needs no storage, and the next run sees to a successor
        return 1


def _move_to(paths: AllocationPaths) -> None:
    os.chdir(paths.folder)
    with paths.supervisor_log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _lead(
    directory: ArmDirectory,
    history: History,
    number: int,
    scheduler: Scheduler,
    placement: Placement,
    born: float,
    terminated: threading.Event,
    restored: list[str],
) -> int:
    storage = directory.storage
    storage.patiently(directory.tighten)
    directory.passes_over_new_keys = directory.whole.passes_over_new_keys = True
    life = Life(directory, scheduler, Clock(), number, scheduler_for)
    begun = life.begin(placement)
    if not begun and not ((start := history.allocations[number - 1].start) and start.job_id == placement.job_id):
        log.info("Allocation %d was withdrawn, or is another job's. Leaving.", number)
        return 0
    log.info("Allocation %d of %s is job %s on %s.", number, history.spec.full_name, placement.job_id, placement.nodes)
    if history.allocations[number - 1].intent.joined:
        _listen_to_the_terminal(directory.allocation(number).leave, terminated)
    journal = storage.patiently(lambda: Journal(directory.allocation(number).journal, storage.patience))
    if restored:
        journal.write(Remark(kind="warning", message=spare_records.describe_restored(restored)))
    if (pinned := history.allocations[number - 1].intent.runtime) and not own_copy():
        _do_without(pinned, Path(history.spec.root), journal)
    job = _equip(directory, number, scheduler, placement, journal, life, born, terminated)
    work = _Training(job)
    if not begun:
        log.info("The allocation has run before, and this job was requeued.")
        life.make_way(work)
        return 0
    if history.allocations[number - 1].trains:
        ending = _train(job, life)
    elif isinstance(directory, EvaluationDirectory):
        ending = life.run_errand(partial(life.evaluate, directory, partial(run_evaluation, job, directory)), work)
    else:
        ending = life.run_errand(lambda: run_after(job), work)
    if history.spec.evaluate and ending.outcome is Outcome.FINISHED:
        _free_what_was_evaluated(directory.whole, scheduler)
    if unknown := directory.history().not_understood:
        log.warning("The arm has a request of the kind %r, which only a later release knows.", unknown.kind)
    return 1 if ending.outcome in _FAILURES else 0


def _train(job: ThisJob, life: Life) -> Ending:
    """Each start of the command is an allocation. Return how the last one ended."""
    directory, storage = job.directory, job.directory.storage
    while True:
        with closing(_Training(job)) as work:
            ending = life.live(job.placement, work)
        if (number := life.goes_on_as) is None:
            return ending
        log.info("This job goes on as allocation %d.", number)
        paths, before = directory.allocation(number), job.monitor
        storage.patiently(partial(_move_to, paths))
        log.info("Allocation %d is job %s, on the nodes that it holds.", number, job.placement.job_id)
        life = Life(directory, job.scheduler, Clock(), number, scheduler_for)
        journal = storage.patiently(partial(Journal, paths.journal, storage.patience))
        job = _equip(directory, number, job.scheduler, job.placement, journal, life, before.born, before.terminated)
        job.monitor.deadline = before.deadline


def _equip(
    directory: ArmDirectory,
    number: int,
    scheduler: Scheduler,
    placement: Placement,
    journal: Journal,
    life: Life,
    born: float,
    terminated: threading.Event,
) -> ThisJob:
    monitor = SchedulerMonitor(directory, scheduler, life.chain, number, born, terminated, journal)
    heartbeat = Heartbeat(journal, Clock(), directory.history().site.lease_ttl / 8)
    dependents = DependentsMonitor(directory, life.dependents, Clock(), number)
    return ThisJob(directory, number, scheduler, placement, journal, monitor, heartbeat, dependents)


def _free_what_was_evaluated(directory: ArmDirectory, scheduler: Scheduler) -> None:
    """Once the arm has ended, no job is left that would."""
    try:
        if not directory.history().replaced_by:
            prune(directory, scheduler, Clock(), "trainonce")
    except (TrainonceError, OSError) as error:
        log.warning("Checkpoints that were evaluated could not be deleted: %s", error)


class _Training:
    def __init__(self, job: ThisJob) -> None:
        self._job = job
        self._head_start = HeadStart(job)

    def close(self) -> None:
        self._head_start.give_up()

    def write(self, entry: Entry) -> None:
        self._job.journal.write(entry)

    def interruption(self) -> Ending | None:
        cause = self._job.monitor.interruption()
        if cause is None:
            return None
        judgement = judge(Exit(clean=False, cause=cause))
        return Ending(outcome=judgement.outcome, reason=judgement.reason, code=judgement.code, time=time.time())

    def time_left(self) -> float:
        return self._job.monitor.deadline - awake()

    def prepare(self, wanted: Callable[[], bool]) -> str | None:
        try:
            problem = self._head_start.make(wanted)
        except (OSError, TrainonceError) as error:
            problem = f"{str(error).rstrip('.')}."
        if problem:
            self._head_start.give_up()
        return problem

    def hold(self, lease: Lease) -> None:
        self._job.monitor.leads = True
        lease.confirm()
        threading.Thread(target=self._job.heartbeat.run, args=(lease,), name="heartbeat", daemon=True).start()

    def train(self, lease: Lease) -> Result:
        storage = self._job.directory.storage
        storage.waits_for = PASSING
        try:
            return Chunk(self._job, lease, self._head_start).run()
        finally:
            storage.waits_for = PASSING | FULL


def _do_without(pinned: Runtime, root: Path, journal: Journal) -> None:
    """Python has passed over the arm's copy of our code, and found the installed one."""
    if pinned == installed_runtime() and not copy_of(pinned, root).exists():
        with suppress(OSError):  # the next job will try again
            store_runtime(root)
    else:
        message = "The arm's copy of trainonce is gone or damaged, so this job runs the installed code."
        journal.write(Remark(kind="warning", message=message))


def _listen_to_the_terminal(leave: Path, terminated: threading.Event) -> None:
    """`join` passes a stop on by a file: srun would turn a signal into a kill."""

    def listen() -> None:
        while not os.path.exists(leave):
            time.sleep(0.1)
        terminated.set()

    threading.Thread(target=listen, name="terminal", daemon=True).start()
