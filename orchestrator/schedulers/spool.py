"""The local scheduler's queue: a folder of job files, with no daemon.

Every command that looks at the queue, and the runner of every job that ends, starts what now fits.
Only one host uses a spool, so `flock` is safe here.
"""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from trainonce.storage import Storage

PENDING, RUNNING, COMPLETING = "PENDING", "RUNNING", "COMPLETING"
JOB_ID_VARIABLE = "TRAINONCE_LOCAL_JOB_ID"


@dataclass
class Machine:
    cpus: int
    memory: int  # megabytes
    gpus: list[str]


@dataclass
class LocalJob:
    number: int
    token: str
    script: str
    folder: str
    log: str
    after: list[str]
    cpus: int
    memory: int
    gpus: int
    limit: float | None
    environment: dict[str, str]
    state: str = PENDING
    reason: str | None = None
    fate: str | None = None  # the state that it is being killed into
    devices: list[str] = field(default_factory=list)
    pid: int | None = None
    born: float | None = None  # tells its runner from a later process with the same pid
    started: float | None = None

    @property
    def id(self) -> str:
        return f"local-{self.number}"

    def runner(self) -> psutil.Process | None:
        try:
            process = psutil.Process(self.pid or -1)
            return process if _birth(process) == self.born and process.status() != psutil.STATUS_ZOMBIE else None
        except (psutil.NoSuchProcess, ValueError):
            return None


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._storage = Storage()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds environments
        for name in ("live", "ended"):
            (self.folder / name).mkdir(exist_ok=True)
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def last_number(self) -> int:
        return int((self._storage.read(self.folder / "counter") or {"last": 0})["last"])

    def next_number(self) -> int:
        number = self.last_number() + 1
        self._storage.replace(self.folder / "counter", {"last": number})
        return number

    def set_machine(self, machine: Machine) -> None:
        self._storage.replace(self.folder / "machine", asdict(machine))

    def find(self, token: str) -> LocalJob | None:
        record = self._storage.read(self.folder / "ended" / token) or self._storage.read(self.folder / "live" / token)
        return LocalJob(**record) if record else None

    def save(self, job: LocalJob) -> None:
        self._storage.replace(self.folder / "live" / job.token, asdict(job))

    def end(self, job: LocalJob, state: str) -> None:
        job.state, job.environment, job.reason = state, {}, None
        self.save(job)
        self._storage.move(self.folder / "live" / job.token, self.folder / "ended" / job.token)

    def dispatch(self) -> None:
        """Start jobs in the order of their numbers, for as long as the next one that is free to start fits.

        Evaluations come after all others, so that they take only what the training leaves.
        """
        jobs = self._live_jobs()
        if not jobs or JOB_ID_VARIABLE in os.environ:  # what a job starts would be killed with it
            return
        machine = Machine(**(self._storage.read(self.folder / "machine") or {}))
        live = {job.id for job in jobs}
        running = [job for job in jobs if job.state != PENDING]
        full = False
        for job in jobs:
            if job.state != PENDING:
                continue
            free = [gpu for gpu in machine.gpus if all(gpu not in other.devices for other in running)]
            fits = (
                job.cpus + sum(other.cpus for other in running) <= machine.cpus
                and job.memory + sum(other.memory for other in running) <= machine.memory
                and job.gpus <= len(free)
            )
            if live.intersection(job.after):
                self._keep_waiting(job, "Dependency")
            elif full or (running and not fits):  # one that is larger than the machine runs alone
                full = True
                self._keep_waiting(job, "Resources")
            else:
                self._start(job, free[: job.gpus])
                running.append(job)

    def _live_jobs(self) -> list[LocalJob]:
        jobs = []
        for job in filter(None, map(self.find, self._storage.names(self.folder / "live"))):
            if job.state == PENDING or job.runner():
                jobs.append(job)
            else:  # its runner was killed, or the machine restarted
                self.end(job, job.fate or "NODE_FAIL")
        return sorted(jobs, key=lambda job: (Path(job.folder).match("evaluations/*/*"), job.number))

    def _keep_waiting(self, job: LocalJob, reason: str) -> None:
        if job.reason != reason:
            job.reason = reason
            self.save(job)

    def _start(self, job: LocalJob, devices: list[str]) -> None:
        # The runner's first act is to take the lock, so it sees what is saved here or, if we die, nothing.
        runner = [sys.executable, "-P", "-m", "orchestrator.schedulers.local_runner", str(self.folder), job.token]
        detached = subprocess.run(
            ["sh", "-c", '"$@" </dev/null >>runner.log 2>&1 & echo $!', "sh", *runner],
            cwd=self.folder,
            env=job.environment,
            stdout=subprocess.PIPE,
            start_new_session=True,
            check=True,
        )
        job.state, job.reason, job.devices, job.started = RUNNING, None, devices, time.time()
        job.pid = int(detached.stdout)
        job.born = _birth(psutil.Process(job.pid)) if psutil.pid_exists(job.pid) else None
        self.save(job)


def this_machine(cpus: int | None) -> Machine:
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return Machine(cpus or usable, psutil.virtual_memory().total >> 20, _gpus())


def _birth(process: psutil.Process) -> float:
    # Since the boot, because the absolute time moves when the clock is set.
    return round(process.create_time() - psutil.boot_time(), 1)


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [device for device in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if device not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
