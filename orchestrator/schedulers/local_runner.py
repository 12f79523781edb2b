"""Runs one local job as Slurm would: SIGTERM at the limit or on cancel, then SIGKILL for all that is left."""

import math
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from orchestrator import processes
from orchestrator.schedulers.spool import COMPLETING, JOB_ID_VARIABLE, LocalJob, Spool

KILL_WAIT = 30.0
_LOOK_EVERY = 0.5


def run(spool: Spool, token: str) -> None:
    wake_on = {signal.SIGTERM, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, wake_on)
    _start_what_gets_queued(spool)
    processes.adopt_orphans()
    with spool.locked():
        job = spool.find(token)
    if job is None or job.pid != os.getpid():
        return
    status = None
    try:
        child = _start(job)
        end = time.monotonic() + (job.limit or math.inf)
        killing = False
        while (status := child.poll()) is None and not (killing and time.monotonic() >= end):
            caught = signal.sigtimedwait(wake_on, max(0.0, min(end - time.monotonic(), 3600.0)))
            terminated = caught is not None and caught.si_signo == signal.SIGTERM
            if not killing and (terminated or time.monotonic() >= end):
                with spool.locked():
                    job = spool.find(token) or job
                    # A SIGTERM that no cancel announced is the machine shutting down.
                    job.state, job.fate = COMPLETING, job.fate or ("PREEMPTED" if terminated else "TIMEOUT")
                    spool.save(job)
                child.terminate()
                killing, end = True, time.monotonic() + KILL_WAIT
    finally:
        _finish(spool, job, status)


def _start_what_gets_queued(spool: Spool) -> None:
    """For as long as this runner lives, in a process that is not below it: all that is, dies with the job."""
    gone, alive = os.pipe()
    if parent := os.fork():
        os.close(gone)
        os.waitpid(parent, 0)
        return
    try:
        if not os.fork():
            os.close(alive)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            known = 0
            while not select.select([gone], [], [], _LOOK_EVERY)[0]:
                with suppress(OSError):
                    if (queued := spool.last_number()) != known:
                        with spool.locked():
                            spool.dispatch()
                        known = queued
    finally:
        os._exit(0)


def _start(job: LocalJob) -> subprocess.Popen[bytes]:
    environment = {**job.environment, JOB_ID_VARIABLE: job.id, "CUDA_VISIBLE_DEVICES": ",".join(job.devices)}
    with open(job.log, "ab") as log:
        return subprocess.Popen(
            ["bash", "-c", job.script],
            cwd=job.folder,
            env=environment,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
        )


def _finish(spool: Spool, job: LocalJob, status: int | None) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the next runner inherits this
    signal.signal(signal.SIGTERM, lambda *_: None)
    processes.kill_descendants()
    with spool.locked():
        job = spool.find(job.token) or job
        spool.end(job, job.fate or ("COMPLETED" if status == 0 else "FAILED"))
        spool.dispatch()


if __name__ == "__main__":
    run(Spool(Path(sys.argv[1])), sys.argv[2])
