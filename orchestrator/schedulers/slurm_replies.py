"""Reading what sbatch, squeue and sacct print."""

import pwd
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from orchestrator.model.fields import parse_slurm_time
from orchestrator.model.observation import JobRef, JobStatus, Phase
from orchestrator.model.records import Outcome, Submission

# The name comes last, since it may hold the separator. A size of nothing turns off padding and cutting.
SQUEUE_FORMAT = "JobID:|,State:|,PreemptTime:|,TimeLeft:|,TimeLimit:|,Reason:|,NodeList:|,StartTime:|,Name:"
SACCT_FORMAT = "JobID,State,NodeList,JobName"

# Every other word, known or not, may be alive.
_ENDED = {
    "COMPLETED": None,
    "FAILED": None,
    "DEADLINE": None,
    "CANCELLED": Outcome.CANCELLED,
    "TIMEOUT": Outcome.TIME_LIMIT,
    "PREEMPTED": Outcome.PREEMPTED,
    "NODE_FAIL": Outcome.NODE_FAILURE,
    "BOOT_FAIL": Outcome.NODE_FAILURE,
    "OUT_OF_MEMORY": Outcome.OUT_OF_MEMORY,
}
# While a job is COMPLETING, that flag hides its state and only the reason tells.
_REASONS = {"TimeLimit": Outcome.TIME_LIMIT, "NodeDown": Outcome.NODE_FAILURE, "OutOfMemory": Outcome.OUT_OF_MEMORY}
_NUMBER = re.compile("[0-9]{1,20}")
_EPOCH = re.compile("[0-9]{9,11}")
_SENTENCE = re.compile(r"Submitted batch job (\d+)(?: on cluster (\S+))?")
_PARSABLE = re.compile(r"^\s*(\d+)(?:;(\S+))?\s*$", re.MULTILINE)
_NO_ANSWER = re.compile(
    r"timed out|Zero Bytes|Unexpected (missing )?(socket|message)|(send|receive|shutdown) failure|Connection reset"
    r"|Unable to contact|connection failure|(zero|insane) (length )?message|message length <|entire message"
    r"|Header lengths|Unable to process (incoming|outgoing)",
    re.IGNORECASE,
)
_TEMPORARY = re.compile(
    r"Submit(Job)?s?(Per\w+)?Limit|MaxSubmit|GrpSubmit|temporarily|try again|maintenance"
    r"|not available \(inactive or drain\)|standby mode|rate limit|submissions disabled|nodes are busy"
    r"|ports are in use|error writing script|down, drained or reserved|in DOWN state|not usable now"
    r"|authentication error",
    re.IGNORECASE,
)


def parse_submission(stdout: str) -> Submission | None:
    """Sites print banners around the id, and some wrap sbatch so that it is always `--parsable`."""
    found = _SENTENCE.findall(stdout) or _PARSABLE.findall(stdout)
    return Submission(job_id=found[0][0], cluster=found[0][1] or None) if len(found) == 1 else None


def parse_trial(stderr: str) -> int | None:
    """The start that `sbatch --test-only` expects, where it prints times as seconds since the epoch."""
    found = re.search(r"\bto start at ([0-9]{9,11})\b", stderr)
    return int(found[1]) if found else None


def is_refusal(stderr: str) -> bool:
    """Whether sbatch got an answer. Without one, the job may be created when the controller wakes."""
    return bool(stderr) and not _NO_ANSWER.search(stderr)


def is_temporary(stderr: str) -> bool:
    return bool(_TEMPORARY.search(stderr))


def parse_squeue(text: str, cluster: str | None) -> dict[str, JobStatus]:
    """By job name."""
    return dict(read_squeue(text, cluster))


def read_squeue(text: str, cluster: str | None) -> Iterator[tuple[str, JobStatus]]:
    for line in text.splitlines():
        fields = [field.strip() for field in line.split("|")]
        if len(fields) < 8 or not fields[0].isdigit():
            continue  # a banner, a cluster's heading, or a task of someone's array
        job_id, state, preempt_time, left, limit, reason, nodes = fields[:7]
        phase = {"PENDING": Phase.PENDING, "COMPLETING": Phase.ENDING, "STAGE_OUT": Phase.ENDING}.get(
            state, Phase.ENDED if state in _ENDED else Phase.RUNNING
        )
        cause = _ENDED.get(state) or (_REASONS.get(reason) if phase is Phase.ENDING else None)
        # A preempted job that saves in its grace time ends as COMPLETED, and some versions say CANCELLED.
        if preempt_time[:1].isdigit():
            cause = Outcome.PREEMPTED
        # An overrun is printed as INVALID, but so is any time beyond a year, and then the limit is too.
        overrun = left == "INVALID" and limit != "INVALID"
        # A date would be in some time zone, so only seconds since the epoch are believed.
        start = float(fields[7]) if phase is Phase.PENDING and _EPOCH.fullmatch(fields[7]) else None
        yield (
            fields[-1],
            JobStatus(
                phase,
                job_id,
                cluster,
                state,
                reason=None if reason == "None" else reason,
                cause=cause,
                time_left=0.0 if overrun else parse_slurm_time(left),
                time_limit=parse_slurm_time(limit),
                nodes=nodes or None,
                expected_start=start,
            ),
        )


class Accounted(NamedTuple):
    status: JobStatus  # RUNNING for any that has not ended
    uid: int | None = None  # of whoever cancelled it


def parse_sacct(text: str, cluster: str | None) -> dict[str, Accounted]:
    """By job name. Of a job that was requeued, its last run counts."""
    jobs = {}
    for line in text.splitlines():
        if len(fields := line.split("|", 3)) == 4 and _NUMBER.fullmatch(fields[0]):
            (state, _, uid), nodes = fields[1].partition(" by "), None if " " in fields[2] else fields[2] or None
            phase = Phase.ENDED if state in _ENDED else Phase.RUNNING
            status = JobStatus(phase, fields[0], cluster, state, cause=_ENDED.get(state), nodes=nodes)
            jobs[fields[3].strip()] = Accounted(status, int(uid) if _NUMBER.fullmatch(uid) else None)
    return jobs


def fate(job: JobRef, queued: JobStatus | None, accounts: Mapping[str, Accounted] | None, me: int) -> JobStatus | None:
    """Of a job that squeue calls cancelled, or does not know. `accounts` is None where sacct gives no answer.

    Slurm also cancels by itself: as root, a job that it cannot launch; and with no name, those that it has lost.
    """
    accounted, uid = (accounts or {}).get(job.name, (None, None))
    if accounted and accounted.state == "REQUEUED":  # they never hear of a cancel while a requeue is cleaned up
        return JobStatus(Phase.ENDED, job.job_id, job.cluster, "CANCELLED", cause=Outcome.CANCELLED)
    if queued and accounts is not None and not (accounted and accounted.over):
        return replace(queued, phase=Phase.ENDING)  # sacct lags by some seconds
    status = queued or accounted
    earlier = (each.status.job_id for each in (accounts or {}).values())
    if status is None and any(int(each or 0) < int(job.job_id or 0) for each in earlier):
        return JobStatus(Phase.ENDED, job.job_id, job.cluster, cause=Outcome.LOST)  # before it had told the accounts
    if status is None or (status.over and status.state != "CANCELLED"):
        return status
    if not job.started and status.over and status.nodes and uid in (None, 0):
        return replace(status, cause=Outcome.NODE_FAILURE)
    if accounted and uid is None:
        return replace(status, phase=Phase.ENDED, cause=Outcome.LOST)
    return status if uid is None or uid == me else replace(status, who=_user(uid))


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
