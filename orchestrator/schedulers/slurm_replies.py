"""Reading what sbatch, squeue and sacct print."""

import re
from collections.abc import Iterator

from orchestrator.model.fields import parse_slurm_time
from orchestrator.model.observation import JobStatus, Phase
from orchestrator.model.records import Outcome, Submission

# The name comes last, since it may hold the separator. A size of nothing turns off padding and cutting.
SQUEUE_FORMAT = "JobID:|,State:|,PreemptTime:|,TimeLeft:|,TimeLimit:|,Reason:|,Name:"
SACCT_FORMAT = "JobID,State,JobName"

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
        if len(fields) < 7 or not fields[0].isdigit():
            continue  # a banner, a cluster's heading, or a task of someone's array
        job_id, state, preempt_time, left, limit, reason = fields[:6]
        phase = {"PENDING": Phase.PENDING, "COMPLETING": Phase.ENDING, "STAGE_OUT": Phase.ENDING}.get(
            state, Phase.ENDED if state in _ENDED else Phase.RUNNING
        )
        cause = _ENDED.get(state) or (_REASONS.get(reason) if phase is Phase.ENDING else None)
        # A preempted job that saves in its grace time ends as COMPLETED, and some versions say CANCELLED.
        if preempt_time[:1].isdigit():
            cause = Outcome.PREEMPTED
        # An overrun is printed as INVALID, but so is any time beyond a year, and then the limit is too.
        overrun = left == "INVALID" and limit != "INVALID"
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
            ),
        )


def parse_sacct(text: str, cluster: str | None) -> dict[str, JobStatus]:
    """Ended jobs, by name. sacct lags, so its word that a job lives counts for nothing against squeue."""
    jobs = {}
    for line in text.splitlines():
        fields = line.split("|", 2)
        if len(fields) == 3 and (state := fields[1].partition(" ")[0]) in _ENDED:  # "CANCELLED by 1000"
            jobs[fields[2].strip()] = JobStatus(Phase.ENDED, fields[0], cluster, state, cause=_ENDED[state])
    return jobs
