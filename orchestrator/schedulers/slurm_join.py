"""An allocation inside the user's own interactive job. It is a step with our name, and that job is never cancelled."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.errors import BadInputError, ConflictError
from orchestrator.model.observation import JobRef, JobStatus, Phase
from orchestrator.model.records import Joined, Outcome
from orchestrator.model.resources import Resources
from orchestrator.schedulers.base import SchedulerError

Run = Callable[..., str]
_GPUS = 'echo "gpus:${CUDA_VISIBLE_DEVICES:-$ROCR_VISIBLE_DEVICES}"'
# Slurm sets all three, and ROCm would apply them one after the other.
_CHOOSE = """
unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
if [ -e /dev/kfd ] && [ ! -e /dev/nvidiactl ]; then export ROCR_VISIBLE_DEVICES="$0"
else export CUDA_VISIBLE_DEVICES="$0"; fi
exec "$@"
"""


def step(joined: Joined, nodes: Sequence[str], *options: str) -> list[str]:
    """The srun that runs a command once on each of these nodes, beside the user's shell."""
    counts = (f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1", f"--nodelist={','.join(nodes)}")
    return ["srun", f"--jobid={joined.job_id}", *counts, "--overlap", "--whole", "--export=ALL", *options]


def on_every_node(joined: Joined, command: Sequence[str]) -> list[str]:
    chosen = ",".join(joined.gpus)
    wrapper = ["sh", "-c", _CHOOSE, chosen] if chosen else []
    return [*step(joined, joined.nodes, "--unbuffered", "--kill-on-bad-exit=1", "--wait=0"), *wrapper, *command]


def examine(run: Run, job_id: str, resources: Resources, gpus: str | None) -> Joined:
    """Raises unless the job can hold the arm."""
    lines = run(
        "squeue", "--noheader", "--all", f"--user={os.getuid()}", "--Format=JobID:|,State:|,NodeList:"
    ).splitlines()
    rows = {row[0]: row for row in ([field.strip() for field in line.split("|")] for line in lines) if len(row) == 3}
    if job_id not in rows or rows[job_id][1] != "RUNNING":
        raise BadInputError(
            f"Job {job_id} is not a running job of yours on the arm's cluster. Start one with `salloc`."
        )
    nodes = run("scontrol", "show", "hostnames", rows[job_id][2]).split()
    if len(nodes) < resources.nodes:
        raise ConflictError(
            f"The arm needs {resources.nodes} nodes, and job {job_id} has {len(nodes)}. "
            "Start a larger one with `salloc`."
        )
    joined = Joined(job_id=job_id, nodes=tuple(nodes[: resources.nodes]))
    try:
        said = run(*step(joined, joined.nodes, "--immediate=20"), "sh", "-c", _GPUS)
    except SchedulerError as error:
        raise ConflictError(f"No step can be started in job {job_id}: {error}") from None
    granted = [_listed(line.removeprefix("gpus:")) for line in said.splitlines() if line.startswith("gpus:")]
    return joined.model_copy(update={"gpus": _choose_gpus(job_id, granted, resources.gpus, gpus)})


def step_ids(run: Run) -> dict[str, str]:
    """Of the user's live steps, by name."""
    lines = run("squeue", "--noheader", "--all", "--steps", f"--user={os.getuid()}", "--format=%i|%j").splitlines()
    return {name.strip(): step_id.strip() for step_id, _, name in (line.partition("|") for line in lines)}


def status(ref: JobRef, job: JobStatus | None, has_step: bool) -> JobStatus:
    """The end of the user's job, even by scancel, is no reason to cancel the arm."""
    job = job or JobStatus(Phase.ENDED, ref.job_id)
    job = replace(job, cause=None if job.cause is Outcome.CANCELLED else job.cause)
    if job.phase is Phase.ENDING and job.cause is None:
        return replace(job, cause=Outcome.PREEMPTED)
    if job.phase is Phase.RUNNING and not has_step:
        return replace(job, phase=Phase.ENDED if ref.started else Phase.PENDING, state=None)
    return job


def _choose_gpus(job_id: str, granted: list[list[str]], needed: int, named: str | None) -> tuple[str, ...]:
    fewest = min(granted, key=len, default=[])
    if len(fewest) < needed:
        raise ConflictError(
            f"The arm needs {needed} GPUs on each node, and job {job_id} has {len(fewest)}. "
            "Start a larger one with `salloc`."
        )
    shells = _listed(os.environ.get("CUDA_VISIBLE_DEVICES", "")) if os.environ.get("SLURM_JOB_ID") == job_id else []
    if named is None and (not needed or all(len(each) == needed for each in granted)):
        return ()
    if named is None and len(shells) != needed:
        raise BadInputError(
            f"Job {job_id} has the GPUs {','.join(fewest)}, and the arm needs {needed}. Name them, "
            f"as in --gpus {','.join(fewest[:needed])}."
        )
    chosen = shells if named is None else _listed(named)
    if len(set(chosen)) != needed or len(chosen) != needed:
        raise ConflictError(
            f"--gpus names {len(set(chosen))}, and the arm trains on exactly {needed} GPUs of each node. "
            "Name that many."
        )
    if not all(set(chosen) <= set(each) for each in granted):
        raise BadInputError(
            f"--gpus {','.join(chosen)}: job {job_id} has the GPUs "
            f"{' and '.join(dict.fromkeys(map(','.join, granted)))}. "
            "Choose among those."
        )
    return tuple(chosen)


def _listed(gpus: str) -> list[str]:
    return gpus.replace(",", " ").split()
