"""submitit writes the job script and submits it. Its pickles, polling, signals and requeue are not used.

A job of the first release loads this module late, from whatever is installed by then. So what it imports, and the
arguments of its two functions, must be such as that release has.
"""

import json
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError

from orchestrator.model.fields import format_memory
from orchestrator.model.records import Submission
from orchestrator.model.resources import for_one_task, gres
from orchestrator.schedulers import slurm_replies
from orchestrator.schedulers.base import JobRequest, RefusedError, SchedulerError, exports

SBATCH_TIMEOUT = 45
_TIMED_OUT, _NOT_FOUND = 124, 127
# submitit passes on this process's environment and umask, and changing those would not be safe among threads.
# The variables come in a file, since any user can read a command line.
_IN_ITS_SURROUNDINGS = """
import json, os, sys
variables, umask = json.load(open(sys.argv[1]))
os.dup2(os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT, 0o600), 2)  # submitit would print it, with no arm's name
if umask is not None:
    os.umask(umask)
os.execve(sys.argv[3], sys.argv[3:], variables)
"""
# Slurm would end a job whose log it cannot open, and with it the chain. So the script opens it, when storage lets it.
# A job that has waited in vain before gives its nodes back sooner.
_AWAIT_STORAGE = """\
again=${{SLURM_RESTART_COUNT:-0}}
until trouble=$({{ LC_ALL=C; cd {folder} && true >>{log}; }} 2>&1); do
    if [[ $trouble == *"No such file"* || $trouble == *"Permission denied"* ]]; then
        ((SECONDS < {visible})) || exit 1
    elif ((SECONDS >= (again ? {brief} : {patience}))); then
        unset SLURM_JWT
        ((again < {most})) && scontrol update job="$SLURM_JOB_ID" requeue=1 && scontrol requeue "$SLURM_JOB_ID"
        exit 1
    fi
    sleep 1
done
cd {folder} && exec >>{log} 2>&1
((again)) && env -u SLURM_JWT scontrol update job="$SLURM_JOB_ID" requeue=0
"""
_MOST_REQUEUES = 200
_USUAL_TTL = 60.0
# Slurm refuses each of ours beside these, or adds them up.
_RIVALS = {
    "--cpus-per-task": {"--cpus-per-gpu"},
    "--mem": {"--mem-per-cpu", "--mem-per-gpu"},
    "--gres": {"--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"},
}


class _Executor(SlurmExecutor):
    """Runs a plain command, with a time-out on sbatch and without the directives that would do harm."""

    # USR2 kills torchrun and loader workers, and a site that enforces wckeys does not know submitit's.
    unwanted: tuple[str, ...] = ("#SBATCH --signal=", "#SBATCH --wckey=submitit")
    omitted: Collection[str] = ()
    submission: Submission | None = None

    @property
    def stderr(self) -> Path:
        return Path(self.folder, "stderr")

    @property
    def surroundings(self) -> Path:
        return Path(self.folder, "surroundings.json")

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no Slurm

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        lines = super()._make_submission_file_text(command, uid).split("\n")
        return "\n".join(line for line in lines if not line.startswith(self.unwanted) and not self._omits(line))

    def _omits(self, line: str) -> bool:
        directive = re.match(r"#SBATCH (--[a-z-]+)", line)
        return directive is not None and directive[1] in self.omitted

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        python = [sys.executable, "-ISc", _IN_ITS_SURROUNDINGS, str(self.surroundings), str(self.stderr)]
        limit = ["/usr/bin/env", "timeout", "--kill-after=5", str(SBATCH_TIMEOUT)]
        return [*python, *limit, "sbatch", str(submission_file_path)]

    def _get_job_id_from_submission_command(self, string: bytes | str) -> str:  # type: ignore[override]
        self.submission = slurm_replies.parse_submission(os.fsdecode(string))
        if self.submission is None:
            raise SchedulerError(f"sbatch named no job in its reply: {string!r}")
        return self.submission.job_id


def write_script(job: JobRequest, variables: Mapping[str, str], ttl: float = _USUAL_TTL) -> str:
    with _executor(job, variables) as executor:
        return executor._make_submission_file_text(_command(job, ttl), job.token)


def submit(
    job: JobRequest,
    variables: Mapping[str, str],
    environment: Mapping[str, str],
    umask: int | None = None,
    ttl: float = _USUAL_TTL,
) -> Submission:
    with _executor(job, variables) as executor:
        try:
            executor.surroundings.write_text(json.dumps([environment, umask]))  # its folder is private
            executor._submit_command(_command(job, ttl))
        except FailedJobError as error:
            raise _explain(error, executor.stderr) from None
        except OSError as error:
            raise SchedulerError(str(error)) from None
        assert executor.submission is not None
        return executor.submission


def _explain(error: FailedJobError, stderr: Path) -> Exception:
    said = " ".join((stderr.read_text(errors="replace") if stderr.exists() else str(error)).split())
    status = error.__cause__.returncode if isinstance(error.__cause__, subprocess.CalledProcessError) else -1
    if status == _NOT_FOUND:
        return RefusedError("sbatch is not on the PATH. Submit from a login node, or use `cluster: local`")
    if 0 < status < _TIMED_OUT and slurm_replies.is_refusal(said):
        return RefusedError(said, temporary=slurm_replies.is_temporary(said))
    return SchedulerError(said or f"sbatch gave no reply within {SBATCH_TIMEOUT} s")


def _command(job: JobRequest, ttl: float) -> str:
    limit = job.resources.time_min or job.resources.time or math.inf
    waits = {"brief": ttl, "visible": 2 * ttl, "patience": 10 * ttl}
    seconds = {name: math.ceil(min(wait, max(limit, 60) / 2)) for name, wait in waits.items()}
    places = {"folder": shlex.quote(str(job.folder)), "log": shlex.quote(str(job.log))}
    wait = _AWAIT_STORAGE.format(**places, **seconds, most=_MOST_REQUEUES)
    return f"{wait}exec {shlex.join(job.command)}"  # exec: a batch shell would die of SIGTERM and end the job


@contextmanager
def _executor(job: JobRequest, variables: Mapping[str, str]) -> Iterator[_Executor]:
    resources = job.resources
    directives: dict[str, Any] = {
        "no-requeue": True,  # a requeued copy can run beside the first one
        "export": "ALL",
        "chdir": job.folder,
        "output": "/dev/null",
    }
    if resources.time_min:
        directives["time-min"] = math.ceil(resources.time_min / 60)
    if resources.gpus:
        directives["gres"] = gres(resources)
    # With no count of CPUs, a task for each rank gets the site's default, and at least a CPU each.
    counted = resources.cpus or _flags(resources.sbatch) & {"--cpus-per-task", "-c", "--cpus-per-gpu"}
    with tempfile.TemporaryDirectory(prefix="trainonce-") as scratch:
        executor = _Executor(scratch)
        executor.omitted = {*resources.omit, *_displaced_by(resources.sbatch)}
        if resources.time is None:
            executor.unwanted += ("#SBATCH --time=5",)  # submitit's default, in place of the partition's
        else:
            directives["time"] = "UNLIMITED" if math.isinf(resources.time) else math.ceil(resources.time / 60)
        executor.update_parameters(
            job_name=job.name,
            nodes=resources.nodes,
            ntasks_per_node=1 if counted else resources.ranks_per_node,
            cpus_per_task=resources.cpus,
            mem=None if resources.memory is None else format_memory(resources.memory),
            partition=resources.partition,
            account=resources.account,
            qos=resources.qos,
            dependency=":".join(("afterany", *job.after)) if job.after else None,
            stderr_to_stdout=True,
            use_srun=False,  # the supervisor runs srun itself, once it holds the lease
            additional_parameters=directives,
            # The user's options come after ours, and so override them.
            setup=[*(f"#SBATCH {option}" for option in _options(job)), *exports(variables)],
        )
        yield executor


def _options(job: JobRequest) -> list[str]:
    """The user's own, then the nodes to avoid. Slurm heeds only the last --exclude, so ours repeats theirs."""
    options = for_one_task(job.resources.sbatch, job.resources, of_the_job=True)
    words = " ".join(word for option in options for word in shlex.split(option))
    if not job.avoid or re.search(r"(^| )(--nodelist|-w)", words):
        return options
    excluded = re.findall(r"(?:^| )(?:--exclude[= ]|-x ?)(\S+)", words)[-1:]
    return [*options, f"--exclude={shlex.quote(','.join([*excluded, *job.avoid]))}"]


def _flags(options: list[str]) -> set[str]:
    return {
        word.partition("=")[0] if word[1:2] == "-" else word[:2] for option in options for word in shlex.split(option)
    }


def _displaced_by(options: list[str]) -> set[str]:
    flags = _flags(options)
    gres = any(option.startswith("--gres") for option in options)  # the user's own, perhaps for a local disk
    return {ours for ours, rivals in _RIVALS.items() if flags & rivals and not (ours == "--gres" and gres)}
