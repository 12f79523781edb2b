"""Why a job ended or an arm stands still: a code for programs, and its words for people."""

import re
from enum import StrEnum, auto


class Reason(StrEnum):
    """These are stored, so none is ever renamed."""

    OTHER = auto()  # the words are a script's or a check's own, and the outcome says all that a program can know
    FINISHED = auto()
    COMMAND_FINISHED = auto()
    SAVED_AND_STOPPED = auto()
    STOPPED_UNSAVED = auto()
    EVICTED = auto()
    EXITED_TOO_SOON = auto()
    UNSEEN_SAVES = auto()
    GPU_MEMORY = auto()
    HOST_MEMORY = auto()
    DISK_FULL = auto()
    MISMATCH = auto()  # a resume differs from what was saved; the check has the words
    KILLED_AT_LIMIT = auto()
    KILLED_BY_PREEMPTION = auto()
    KILLED_BY_SCANCEL = auto()
    LOST_A_NODE = auto()
    NO_WORD = auto()
    NO_SUPERVISOR = auto()
    VANISHED = auto()
    STANDBY_LEFT = auto()
    NOT_NEEDED = auto()
    REPLACED = auto()
    JOIN_CUT_SHORT = auto()
    SUBMISSION_CUT_SHORT = auto()
    JOB_REFUSED = auto()
    JOB_PUT_OFF = auto()
    JOB_UNCONFIRMED = auto()
    ENVIRONMENT_GONE = auto()
    CANCELLED_BY_ANOTHER = auto()
    NOT_LAUNCHED = auto()
    FORGOTTEN = auto()
    REQUEUED = auto()
    NO_CHECKPOINT = auto()
    DIRECTORY_GONE = auto()
    NO_ORIGIN = auto()
    NOTHING_TO_EVALUATE = auto()
    DIVERGED = auto()
    OTHER_RANKS = auto()
    RELIEVED = auto()
    LOST_THE_RACE = auto()
    RACER_LEFT = auto()
    STOOD_BY = auto()
    RENUMBERED = auto()

    def words(self, **facts: object) -> str:
        return _WORDS[self].format(**facts)

    @property
    def setting(self) -> str | None:
        """What `amend --set` should be given, if that is the way on."""
        return _SETTINGS.get(self)


_SETTINGS = {
    Reason.GPU_MEMORY: "resources.gpu_type=TYPE",
    Reason.HOST_MEMORY: "resources.memory=SIZE",
    Reason.DISK_FULL: "checkpoints.keep=1",
    Reason.MISMATCH: "policy.on_mismatch=warn",
}
_AMEND = {code: f"`amend --set {setting}`" for code, setting in _SETTINGS.items()}
_WORDS = {
    Reason.FINISHED: "Finished at update {update}.{remark}",
    Reason.COMMAND_FINISHED: "The command finished.",
    Reason.SAVED_AND_STOPPED: "Saved update {update} and stopped {why}.",
    Reason.EVICTED: "Was stopped {how}, without waiting for a save.",
    Reason.STOPPED_UNSAVED: "Was stopped {why}, {where}. {kept}",
    Reason.EXITED_TOO_SOON: "The command exited with status 0 {when}.",
    Reason.UNSEEN_SAVES: (
        "The script saved {files}, which checkpoints.path does not match, so another job would begin from zero and "
        "write over that. Have it put the update in the name, write that name under checkpoints.path, and submit again."
    ),
    Reason.GPU_MEMORY: (
        f"A GPU ran out of memory. {{kept}} Ask for a larger one with {_AMEND[Reason.GPU_MEMORY]} and resume, "
        "or restart with a smaller batch."
    ),
    Reason.HOST_MEMORY: (
        f"{{job}} ran out of memory.{{kept}} Ask for more with {_AMEND[Reason.HOST_MEMORY]}, then resume."
    ),
    Reason.DISK_FULL: (
        f"A disk or quota is full ({{said}}). {{kept}} Free some space, or keep less with {_AMEND[Reason.DISK_FULL]}, "
        "then resume."
    ),
    Reason.KILLED_AT_LIMIT: "Job {job} was killed at its time limit.",
    Reason.KILLED_BY_PREEMPTION: "Job {job} was preempted.",
    Reason.KILLED_BY_SCANCEL: "Job {job} was cancelled through the scheduler.",
    Reason.CANCELLED_BY_ANOTHER: "Job {job} was cancelled by {who}, through the scheduler.",
    Reason.NOT_LAUNCHED: "Slurm cancelled job {job}, which it could not launch on {nodes}, as when a prolog fails.",
    Reason.FORGOTTEN: "Slurm's controller lost job {job}. Nobody had cancelled it.",
    Reason.REQUEUED: "Job {job} was requeued before it had recorded its end.",
    Reason.LOST_A_NODE: "Job {job} lost a node.",
    Reason.NO_WORD: "Job {job} ended without a word{state}.",
    Reason.NO_SUPERVISOR: "Job {job} ended as {state} before its supervisor started.{said}",
    Reason.VANISHED: "Job {job} vanished from the queue without starting. It may have been cancelled.",
    Reason.STANDBY_LEFT: "Job {job}, the standby, left the queue.",
    Reason.NOT_NEEDED: "The arm did not need it.",
    Reason.REPLACED: "It was replaced{why}.",
    Reason.JOIN_CUT_SHORT: "The join was cut short before its supervisor started.",
    Reason.SUBMISSION_CUT_SHORT: "Its submission was cut short, and no job appeared.",
    Reason.JOB_REFUSED: "The scheduler refused the job: {said}.",
    Reason.JOB_PUT_OFF: "The scheduler would not take a job, and will be asked again: {said}.",
    Reason.JOB_UNCONFIRMED: "The scheduler has not confirmed the job yet{why}.",
    Reason.NO_CHECKPOINT: "{cause}, and the attempt will not start from zero. Restore one and resume, or restart.",
    Reason.NO_ORIGIN: "It branches from {origin}, {why}",
    Reason.NOTHING_TO_EVALUATE: "The checkpoint of update {update} was gone before it could be evaluated.",
    Reason.DIVERGED: "The loss at update {update} is {loss}. {kept}",
    Reason.OTHER_RANKS: "The number of ranks cannot change from {before} to {after}: {why}",
    Reason.RELIEVED: "Made way for its successor, which had started. {kept}",
    Reason.LOST_THE_RACE: "Job {job} started first.",
    Reason.RACER_LEFT: "Job {job} left the queue, where other shapes still wait.",
    Reason.STOOD_BY: "Started while job {job} trained, and left again: {why}",
    Reason.RENUMBERED: "Its job went on as a later allocation.",
    Reason.DIRECTORY_GONE: "Its directory is gone: {path} is missing.",
    Reason.ENVIRONMENT_GONE: (
        "The record of its environment is gone or damaged, at {paths}. Restore one, or record today's with "
        "`amend --environment`. Then resume."
    ),
}
# What a verdict puts before the words of the ending that it follows from.
_VERDICT = r"(\d+ allocations in a row saved nothing new\. The last: )?"


def code_of(words: str) -> Reason:
    """For words that came with no code: records of the first release, and what a rank or a check has said.

    This is the only place that reads our own words. Where a sentence above is reworded, its old form moves here.
    """
    if advised := next((code for code, advice in _AMEND.items() if advice in words), None):
        return advised
    for code, sentence in _WORDS.items():
        if re.match(_VERDICT + ".*".join(map(re.escape, re.split(r"\{\w+\}", sentence))), words, re.DOTALL):
            return code
    return Reason.OTHER
