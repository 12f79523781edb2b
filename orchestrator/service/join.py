"""Training an arm inside an interactive job that the user holds."""

import os
import secrets
import subprocess

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.environment import recorded_environment
from orchestrator.chain.advance import Chain, job_request
from orchestrator.clock import Clock
from orchestrator.errors import BadInputError, ConflictError
from orchestrator.model.history import Allocation, History
from orchestrator.model.records import Ending, Intent, Joined, Outcome, Start
from orchestrator.model.resources import Resources
from orchestrator.rules.chain import eviction
from orchestrator.schedulers import slurm_join
from orchestrator.schedulers.base import Schedulers, clean_environment
from orchestrator.schedulers.slurm import SlurmScheduler

# srun describes its one-node step in variables, which the supervisor's own srun would take for options.
_OUT_OF_THE_STEP = """
unset $(compgen -e | grep '^SLURM_' | grep -Ev '^SLURM_(JOB_ID|CONF|CONF_SERVER|JWT|CLUSTER_NAME)$')
export SLURM_JOB_NODELIST="$0"
exec "$@"
"""


class Join:
    """An allocation that runs in the user's own interactive job. It needs no database, as that may be on another host.

    Its supervisor is a step of that job, in a session of its own, so the terminal's signals reach only the command
    that started it. That command passes a stop on by a file: srun would turn a signal into a kill.
    """

    def __init__(
        self, directory: ArmDirectory, schedulers: Schedulers, clock: Clock, job_id: str | None, gpus: str | None
    ) -> None:
        """Raises unless the job can hold the arm. Changes nothing."""
        history = directory.history()
        _require_free(history)
        scheduler = schedulers(history.spec.scheduler, history.site)
        if not isinstance(scheduler, SlurmScheduler):
            raise BadInputError(
                f"{history.spec.full_name} is on the local scheduler, whose jobs run on this machine anyway. "
                "Use `trainonce resume`."
            )
        job_id = job_id or os.environ.get("SLURM_JOB_ID")
        if not job_id:
            raise BadInputError("This shell is in no Slurm job. Start one with `salloc`, or name one with --job ID.")
        if not scheduler.within_reach() or os.environ.get("SLURM_CONF") not in (
            None,
            history.site.environment.get("SLURM_CONF", os.environ.get("SLURM_CONF")),
        ):
            raise ConflictError(
                f"{history.spec.full_name} was submitted by another user, or to another cluster. "
                "Join it as that user, there."
            )
        self._directory, self._clock = directory, clock
        self._environment = recorded_environment(history)
        self._shape, self._resources, self._joined = _first_to_fit(scheduler, job_id, history.spec.resources, gpus)
        self._chain = Chain(directory, scheduler, clock)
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
            job = job_request(history.spec, history.site, history.runtime, history.attempt, self.number, token)
            intent = Intent(
                token=token,
                name=job.name,
                time=self._clock.now(),
                resources=self._resources,
                shape=self._shape,
                requests=len(history.requests),
                joined=self._joined,
                runtime=history.runtime,
                environment=history.site.recorded,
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
                env=clean_environment(history.site, self._environment),
                umask=self._environment.umask if self._environment else -1,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ask_to_leave(self) -> None:
        self._directory.allocation(self.number).leave.touch()

    def leave_now(self) -> None:
        sealed = self._directory.sealed_by(self.number)
        self._directory.end(self.number, eviction("from the terminal", self._clock.now(), sealed))

    def close(self, why: str) -> None:
        """For when the supervisor has gone, or will not come: batch jobs take over."""
        unused = Ending(outcome=Outcome.UNUSED, reason=why, time=self._clock.now())
        self._directory.start(self.number, Start(time=unused.time, withdrawn=unused))
        self._chain.advance(self._chain.observe())


def _first_to_fit(
    scheduler: SlurmScheduler, job_id: str, resources: Resources, gpus: str | None
) -> tuple[int, Resources, Joined]:
    """If no shape does, the error is that of the arm's own."""
    refusals: dict[tuple[int, int], ConflictError] = {}
    for place, shape in enumerate(resources.shapes):
        try:
            if (shape.nodes, shape.gpus) not in refusals:
                return place, shape, scheduler.examine_for_join(job_id, shape, gpus)
        except ConflictError as error:
            refusals[shape.nodes, shape.gpus] = error
    raise next(iter(refusals.values()))


def _require_free(history: History) -> None:
    name = history.spec.full_name
    if history.spec.branch and history.awaits_origin:
        raise ConflictError(f"{name} is waiting for {history.spec.branch.origin}. Join it once that is saved.")
    if history.completion:
        raise ConflictError(f"{name} is complete. To train it further, amend `until`.")
    for each in history.allocations:
        if each.running or (each.pending and each.intent.joined):
            raise ConflictError(
                f"{name} is running in job {each.job_id}. To move it here, cancel it, "
                "wait until it has stopped, and join."
            )
