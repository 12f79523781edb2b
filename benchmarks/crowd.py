"""A private Slurm with priority by age and backfill, which other users' sleeping jobs keep full."""

import math
import os
import random
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

from support.sandbox import Sandbox

# Slurm's own delays are made for jobs of hours, so each is as short as it can be.
_SETTINGS = (
    "PriorityType=priority/multifactor",
    "PriorityWeightAge=100000",
    "PriorityMaxAge=60",
    "PriorityCalcPeriod=1",
    "SchedulerType=sched/backfill",
    "SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,"
    "bf_interval=2,bf_resolution=5,bf_window=30",
)
_USERS = ("daemon", "bin", "sys", "nobody")
_CPUS, _SECONDS = (1, 2, 2, 4, 4, 8), (20, 160)
_CPUS_OF_A_NODE = 16
_BACKLOG = 0.49  # the CPUs that wait, for each that there is
_SWING, _SPELL = 0.4, 30.0  # the backlog is drawn anew after so many seconds, with this deviation of its logarithm
_TURN = 2.0


class Job(NamedTuple):
    """As Slurm's accounts have it. A requeued job is one for each of its starts."""

    folder: str
    cpus: int
    eligible: int
    start: int
    end: int
    backfilled: bool


def accounts(slurm: Sandbox) -> list[Job]:
    """The jobs that have run and ended."""
    fields = "--format=WorkDir,AllocCPUS,Eligible,Start,End,Flags"
    lines = slurm.run("env", "SLURM_TIME_FORMAT=%s", "sacct", "-anPXD", "--starttime=now-1days", fields).splitlines()
    return [
        Job(folder, *map(int, numbers), "SchedBackfill" in flags)
        for folder, *numbers, flags in (line.split("|") for line in lines)
        if all(map(str.isdigit, numbers)) and int(numbers[0])
    ]


def _submit(slurm: Sandbox, draw: random.Random, *, under_way: bool = False) -> int:
    """Returns its CPUs. Its owner asks for more time than it takes."""
    cpus, seconds, user = draw.choice(_CPUS), draw.uniform(*_SECONDS), draw.choice(_USERS)
    seconds *= draw.random() if under_way else 1
    options = ["-plow", f"-c{cpus}", f"-t{math.ceil(1.25 * seconds / 60)}", "-D/", "-o/dev/null"]
    slurm.run("sbatch", *options, *[f"--uid={user}"] * (os.getuid() == 0), "--wrap", f"exec sleep {seconds:.1f}")
    return cpus


def _renew_ages(slurm: Sandbox, jobs: list[str]) -> None:
    """Slurm does so once a minute at most, and meanwhile the job that was submitted first wins a tie. So one that had
    just become eligible would pass all that came in that minute. Any update makes Slurm work out a priority anew."""
    update = ["scontrol", "update", f"JobId={','.join(jobs)}", "AdminComment=aged"]
    subprocess.run(update, env=slurm.variables, capture_output=True)  # it fails for a job that has ended meanwhile


def _keep_full(slurm: Sandbox, cpus: int, over: threading.Event) -> None:
    draw, began = random.Random(0), time.monotonic()
    while not over.is_set():
        spell = random.Random(int((time.monotonic() - began) / _SPELL))
        queue = [line.split(maxsplit=2) for line in slurm.run("squeue", "-hatPD", "-o%i %C %r").splitlines()]
        waiting = {job: int(size) for job, size, why in queue if why not in ("Dependency", "BeginTime")}
        if waiting:
            _renew_ages(slurm, list(waiting))
        lacking = cpus * _BACKLOG * spell.lognormvariate(0, _SWING) - sum(waiting.values())
        while lacking > 0:
            lacking -= _submit(slurm, draw)
        over.wait(_TURN)


@contextmanager
def crowded(nodes: int) -> Iterator[Sandbox]:
    settings = (word for each in _SETTINGS for word in ("--set", each))
    with closing(Sandbox("--nodes", str(nodes), "--accounting", "--requeue-delay", "5", *settings)) as slurm:
        draw, free, over = random.Random(1), nodes * _CPUS_OF_A_NODE, threading.Event()
        while free > 0:
            free -= _submit(slurm, draw, under_way=True)
        with ThreadPoolExecutor(1) as pool:
            crowd = pool.submit(_keep_full, slurm, nodes * _CPUS_OF_A_NODE, over)
            try:
                yield slurm
            finally:
                over.set()
                crowd.result()
