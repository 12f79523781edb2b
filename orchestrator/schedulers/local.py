"""The local scheduler: jobs on this machine, which outlive the command that queued them."""

import math
import os
import shlex
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from orchestrator.model.fields import format_count
from orchestrator.model.observation import JobRef, JobStatus, Phase
from orchestrator.model.records import Outcome, Site, Submission
from orchestrator.model.resources import Resources
from orchestrator.schedulers.base import JobRequest, Placement, RefusedError, SchedulerError, clean_environment, exports
from orchestrator.schedulers.spool import COMPLETING, JOB_ID_VARIABLE, PENDING, RUNNING, LocalJob, Spool, this_machine

_PHASES = {PENDING: Phase.PENDING, RUNNING: Phase.RUNNING, COMPLETING: Phase.ENDING}
_CAUSES = {
    "TIMEOUT": Outcome.TIME_LIMIT,
    "CANCELLED": Outcome.CANCELLED,
    "PREEMPTED": Outcome.PREEMPTED,
    "NODE_FAIL": Outcome.NODE_FAILURE,
}


class LocalScheduler:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._spool = Spool(Path(site.spool))

    def within_reach(self) -> bool:
        return (self._site.host, self._site.uid) == (socket.gethostname(), os.getuid())

    def script(self, job: JobRequest) -> str:
        umask = [f"umask {job.environment.umask:04o}"] if job.environment else []
        return "\n".join(["#!/bin/bash", *umask, *exports(job.site.environment), f"exec {shlex.join(job.command)}", ""])

    def submit(self, job: JobRequest) -> Submission:
        resources = job.resources
        # A job sees only its own GPUs, so it cannot tell what the machine has.
        machine = None if JOB_ID_VARIABLE in os.environ else this_machine(self._site.local_cpus)
        limit = resources.time
        with self._queue():
            if machine:
                self._spool.set_machine(machine)
            queued = LocalJob(
                number=self._spool.next_number(),
                token=job.token,
                script=self.script(job),
                folder=str(job.folder),
                log=str(job.log),
                after=list(job.after),
                cpus=resources.nodes * resources.cpus_per_node,
                memory=resources.nodes * (resources.memory or 0),
                gpus=resources.nodes * resources.gpus,
                limit=math.ceil(limit / 60) * 60 if limit and math.isfinite(limit) else None,  # as in Slurm
                environment=clean_environment(job.site, job.environment),
            )
            self._spool.save(queued)
        return Submission(job_id=queued.id)

    def observe(self, jobs: Sequence[JobRef]) -> dict[str, JobStatus]:
        with self._queue():
            self._spool.dispatch()
            return {job.token: _status(job, self._find(job)) for job in jobs}

    def cancel(self, job: JobRef) -> None:
        with self._queue():
            found = self._find(job)
            if found and found.state == PENDING:
                self._spool.end(found, "CANCELLED")
            elif found and found.state == RUNNING and (runner := found.runner()):
                found.state, found.fate = COMPLETING, "CANCELLED"
                self._spool.save(found)
                with suppress(psutil.NoSuchProcess):
                    runner.terminate()

    def requeue(self, job_id: str) -> None:
        raise RefusedError("the local scheduler runs no job twice")

    def would_start_in(self, job: JobRequest) -> float | None:
        return None

    def put_behind(self, job: JobRef, after: Sequence[str]) -> None:
        raise RefusedError("the local scheduler starts jobs in the order of their submission")

    def is_quiet(self) -> bool:
        return False

    def kept_waiting_by_a_limit(self) -> set[str]:
        return set()

    def warnings(self, resources: Resources) -> list[str]:
        wanted = resources.nodes * resources.gpus
        if (present := len(this_machine(None).gpus)) and not wanted:
            return ["It asks for no GPU, so it will see none of this machine's. To use one, set resources.gpus."]
        if present < wanted:
            instead = f"with {present}" if present else "on the CPUs"
            asked = format_count(wanted, "GPU")
            return [f"It asks for {asked} and this machine has {present}, so it will run alone, {instead}."]
        return []

    def placement(self, resources: Resources) -> Placement:
        host = socket.gethostname()
        return Placement(os.environ[JOB_ID_VARIABLE], host, host, "127.0.0.1", "127.0.0.1", shield=False)

    def on_every_node(self, resources: Resources, command: Sequence[str]) -> list[list[str]]:
        """Several nodes are several processes here, each with its share of the GPUs."""
        devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        commands = []
        for node in range(resources.nodes):
            share = ",".join(devices[node * resources.gpus : (node + 1) * resources.gpus])
            gpus = [f"CUDA_VISIBLE_DEVICES={share}"] if resources.gpus else []
            commands.append(["env", f"TRAINONCE_NODE_RANK={node}", *gpus, *command])
        return commands

    def _find(self, job: JobRef) -> LocalJob | None:
        """A job's name ends in the token of its first allocation."""
        return self._spool.find(job.name.rpartition(".")[2])

    @contextmanager
    def _queue(self) -> Iterator[None]:
        try:
            with self._spool.locked():
                yield
                self._spool.dispatch()
        except OSError as error:
            raise SchedulerError(f"the local queue cannot be used: {error}") from None


def _status(ref: JobRef, job: LocalJob | None) -> JobStatus:
    if job is None:
        return JobStatus(Phase.ABSENT if ref.job_id else Phase.UNSEEN)
    return JobStatus(
        _PHASES.get(job.state, Phase.ENDED),
        job.id,
        state=job.state,
        reason=job.reason,
        cause=_CAUSES.get(job.fate or job.state),
        time_left=job.started + job.limit - time.time() if job.started and job.limit else None,
        time_limit=job.limit,
    )
