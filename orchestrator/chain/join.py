"""`join`: an allocation that runs in the user's own interactive job.

Its supervisor is a step of that job, in a session of its own, so the terminal's signals reach only the command that
started it. That command passes a stop on by a file: srun would turn a signal into a kill.
"""

import os
import secrets
import subprocess
import threading
import time
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.advance import Chain, job_request
from orchestrator.clock import Clock
from orchestrator.errors import BadInputError, ConflictError
from orchestrator.model.history import Allocation, History
from orchestrator.model.records import Ending, Intent, Outcome, Start
from orchestrator.rules.chain import eviction
from orchestrator.schedulers import slurm_join
from orchestrator.schedulers.base import clean_environment
from orchestrator.schedulers.slurm import SlurmScheduler

# srun describes its one-node step in variables, which the supervisor's own srun would take for options.
_OUT_OF_THE_STEP = """
unset $(compgen -e | grep '^SLURM_' | grep -Ev '^SLURM_(JOB_ID|CONF|CONF_SERVER|JWT|CLUSTER_NAME)$')
export SLURM_JOB_NODELIST="$0"
exec "$@"
"""


class Join:
    def __init__(self, directory: ArmDirectory, job_id: str | None, gpus: str | None) -> None:
        """Raises unless the job can hold the arm. Changes nothing."""
        history = directory.history()
        _require_free(history)
        if history.spec.scheduler != "slurm":
            raise BadInputError(
                f"{history.spec.full_name} is on the local scheduler, whose jobs run on this machine anyway. "
                "Use `trainonce resume`."
            )
        job_id = job_id or os.environ.get("SLURM_JOB_ID")
        if not job_id:
            raise BadInputError("This shell is in no Slurm job. Start one with `salloc`, or name one with --job ID.")
        self._scheduler = SlurmScheduler(history.site)
        if not self._scheduler.within_reach() or os.environ.get("SLURM_CONF") not in (
            None,
            history.site.environment.get("SLURM_CONF", os.environ.get("SLURM_CONF")),
        ):
            raise ConflictError(
                f"{history.spec.full_name} was submitted by another user, or to another cluster. "
                "Join it as that user, there."
            )
        self._directory = directory
        self._joined = self._scheduler.examine_for_join(job_id, history.spec.resources, gpus)
        self._chain = Chain(directory, self._scheduler, Clock())
        self.number = 0

    @property
    def allocation(self) -> Allocation:
        return self._directory.history().allocations[self.number - 1]

    def start(self) -> subprocess.Popen[bytes]:
        """Take the place of any queued job, and start the supervisor."""
        directory, token = self._directory, secrets.token_hex(8)
        while True:
            history = directory.history()
            _require_free(history)
            self.number = len(history.allocations) + 1
            job = job_request(history.spec, history.site, history.attempt, self.number, token, ())
            intent = Intent(
                token=token,
                name=job.name,
                time=time.time(),
                resources=job.resources,
                requests=len(history.requests),
                joined=self._joined,
            )
            if directory.intend(self.number, intent):
                break
        history = self._chain.advance({})
        if history.running or not self.allocation.pending:
            self.close("Another job began to train first.")
            raise ConflictError(
                f"{history.spec.full_name} has just started in another job, or been stopped. See `trainonce show`."
            )
        srun = slurm_join.step(self._joined, self._joined.nodes[:1], f"--job-name={job.name}", "--unbuffered")
        with job.log.open("ab") as log:
            return subprocess.Popen(
                [*srun, "bash", "-c", _OUT_OF_THE_STEP, ",".join(self._joined.nodes), *job.command],
                cwd=job.folder,
                env=clean_environment(history.site),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ask_to_leave(self) -> None:
        self._directory.allocation(self.number).leave.touch()

    def leave_now(self) -> None:
        sealed = self._directory.sealed_by(self.number)
        self._directory.end(self.number, eviction("from the terminal", time.time(), sealed))

    def close(self, why: str) -> None:
        """For when the supervisor has gone, or will not come: batch jobs take over."""
        unused = Ending(outcome=Outcome.UNUSED, reason=why, time=time.time())
        self._directory.start(self.number, Start(time=unused.time, withdrawn=unused))
        self._chain.advance(self._chain.observe())


def listen_to_the_terminal(leave: Path, terminated: threading.Event) -> None:
    def listen() -> None:
        while not os.path.exists(leave):
            time.sleep(0.1)
        terminated.set()

    threading.Thread(target=listen, name="terminal", daemon=True).start()


def _require_free(history: History) -> None:
    name = history.spec.full_name
    if history.completion:
        raise ConflictError(f"{name} is complete. To train it further, amend `until`.")
    for each in history.allocations:
        if each.running or (each.pending and each.intent.joined):
            raise ConflictError(
                f"{name} is running in job {each.job_id}. To move it here, cancel it, "
                "wait until it has stopped, and join."
            )
