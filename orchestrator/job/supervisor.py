"""The supervisor: the one process that leads an allocation. It holds the lease and writes the journal."""

import logging
import os
import threading
import time
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import Diary, is_full
from orchestrator.armdir.lease import Lease
from orchestrator.armdir.runtime import own_copy
from orchestrator.clock import Clock, awake
from orchestrator.job.chunk import Chunk
from orchestrator.job.command import Context
from orchestrator.job.errands import run_after
from orchestrator.job.lifecycle import Life, Result, await_intent
from orchestrator.job.monitors.scheduler import Sentry
from orchestrator.model.records import Ending, Outcome
from orchestrator.rules.exits import Exit, judge
from orchestrator.schedulers.choose import scheduler_for
from trainonce.errors import SupersededError

log = logging.getLogger(__name__)
_FAILURES = (Outcome.CRASHED, Outcome.REFUSED, Outcome.HANG, Outcome.OUT_OF_MEMORY)


def supervise(folder: Path, attempt: int, number: int, born: float, terminated: threading.Event) -> int:
    awake.watch()
    directory = ArmDirectory(folder, attempt=attempt, in_a_job=True)
    history = await_intent(directory, number, Clock())
    directory.tighten()
    directory.passes_over_new_keys = True
    scheduler = scheduler_for(history.spec.scheduler, history.site)
    placement = scheduler.placement(history.allocations[number - 1].intent.resources)
    life = Life(directory, scheduler, Clock(), number)
    if not life.begin(placement):
        log.info("Allocation %d was withdrawn, or has run before. Leaving.", number)
        return 0
    log.info("Allocation %d of %s is job %s on %s.", number, history.spec.full_name, placement.job_id, placement.nodes)
    if history.allocations[number - 1].intent.joined:
        _listen_to_the_terminal(directory.allocation(number).leave, terminated)
    diary = Diary(directory.allocation(number))
    if history.allocations[number - 1].intent.runtime and not own_copy():
        diary.record("warning", "The arm's copy of trainonce is gone or damaged, so this job runs the installed code.")
    sentry = Sentry(directory, scheduler, life.chain, number, born, terminated, diary.record)
    context = Context(directory, scheduler, placement, number, sentry, diary)
    work = _Training(context, history.site.lease_ttl)
    if history.allocations[number - 1].trains:
        ending = life.live(placement, work)
    else:
        ending = life.run_errand(lambda: run_after(context), work)
    return 1 if ending.outcome in _FAILURES else 0


class _Training:
    def __init__(self, context: Context, ttl: float) -> None:
        self._context = context
        self._ttl = ttl

    def record(self, kind: str, message: str) -> None:
        self._context.diary.record(kind, message)

    def interruption(self) -> Ending | None:
        cause = self._context.sentry.interruption()
        if cause is None:
            return None
        judgement = judge(Exit(clean=False, cause=cause))
        return Ending(outcome=judgement.outcome, reason=judgement.reason, code=judgement.code, time=time.time())

    def hold(self, lease: Lease) -> None:
        lease.confirm()
        threading.Thread(target=self._beat, args=(lease,), name="heartbeat", daemon=True).start()

    def train(self, lease: Lease) -> Result:
        return Chunk(self._context, lease).run()

    def _beat(self, lease: Lease) -> None:
        while True:
            time.sleep(self._ttl / 8)
            try:
                lease.confirm()
            except SupersededError:
                return
            except OSError as error:  # the ranks are suspended if this goes on for half a TTL
                log.warning("The lease could not be confirmed: %s", error)
                if is_full(error) and not lease.valid_for():
                    self._context.diary.note(error)


def _listen_to_the_terminal(leave: Path, terminated: threading.Event) -> None:
    """`join` passes a stop on by a file: srun would turn a signal into a kill."""

    def listen() -> None:
        while not os.path.exists(leave):
            time.sleep(0.1)
        terminated.set()

    threading.Thread(target=listen, name="terminal", daemon=True).start()
