"""What the end of a command means. Exit status 0 alone is never completion."""

from dataclasses import dataclass

from orchestrator.model.reasons import Reason, code_of
from orchestrator.model.records import Outcome
from orchestrator.rules import diagnosis

_WAIT_FOR_THE_SAVE = "Make the script wait for its saves, then `amend --accept REASON` and resume"
_STOPS = {
    Outcome.TIME_LIMIT: "for the time limit",
    Outcome.PREEMPTED: "for a preemption",
    Outcome.CANCELLED: "on request",
    Outcome.NODE_FAILURE: "because a node failed",
    Outcome.OUT_OF_MEMORY: "because the job ran out of memory",
}


@dataclass(frozen=True)
class Exit:
    clean: bool  # every process exited with 0, by itself
    failure: str | None = None  # the first thing that went wrong
    lines: tuple[str, ...] = ()  # of the log that tells more; the cause comes last
    refusal: str | None = None  # a check said no
    hang: str | None = None
    disk_full: str | None = None  # what our own writes to the arm directory were told
    cause: Outcome | None = None  # why a stop was wanted, by us or by the scheduler
    stopped: bool = False  # the ranks saved and were told to exit
    relieved: bool = False  # the stop was for a successor that had started early
    begun: bool = False  # the script reached its training loop
    update: int = 0
    sealed: int | None = None
    last: int | None = None  # the update to finish at, where one is known
    planned: int | None = None  # the update that it would have finished at, had it not stopped early
    # Of a script with no hook:
    advanced: bool = False  # it saved a new checkpoint
    torn: str | None = None  # what is wrong with a checkpoint newer than the sealed one
    awaited: str | None = None  # where its checkpoints were said to appear
    unseen: tuple[str, ...] = ()  # files that look like checkpoints, which the next job would not resume from
    watched: bool = False  # its log was said to show its updates


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    reason: str
    fatal: bool = False
    code: Reason = Reason.OTHER


def judge(end: Exit) -> Judgement:
    if end.refusal:
        return Judgement(Outcome.REFUSED, end.refusal, fatal=True, code=code_of(end.refusal))
    if end.relieved and end.cause is Outcome.TIME_LIMIT and (end.stopped or not (end.begun or end.clean or end.hang)):
        return _judged(end.cause, Reason.RELIEVED, kept=_kept(end))
    if end.stopped and end.cause:
        return _judged(end.cause, Reason.SAVED_AND_STOPPED, update=end.sealed, why=_STOPS[end.cause])
    if end.clean:
        return _judge_clean_exit(end)
    kept = _kept(end)
    if end.unseen:
        return _judged(end.cause or Outcome.CRASHED, Reason.UNSEEN_SAVES, fatal=True, files=", ".join(end.unseen))
    if end.hang:
        return Judgement(Outcome.HANG, f"{end.hang} {kept}")
    if end.cause and end.cause is not Outcome.OUT_OF_MEMORY:
        where = f"at update {end.update}" if end.begun else "before any update"
        return _judged(end.cause, Reason.STOPPED_UNSAVED, why=_STOPS[end.cause], where=where, kept=kept)
    # Another try would meet the same wall, so these stop the arm at once.
    if diagnosis.out_of_gpu_memory(end.lines):
        return _judged(Outcome.OUT_OF_MEMORY, Reason.GPU_MEMORY, fatal=True, kept=kept)
    if end.cause or diagnosis.out_of_host_memory(end.lines):
        return _judged(Outcome.OUT_OF_MEMORY, Reason.HOST_MEMORY, fatal=True, job="The job", kept=f" {kept}")
    if end.disk_full or diagnosis.disk_is_full(end.lines):
        said = (end.disk_full or end.lines[-1]).rstrip(".")
        return _judged(Outcome.CRASHED, Reason.DISK_FULL, fatal=True, said=said, kept=kept)
    said = with_cause(end.failure or "The command ended for no known reason.", end.lines)
    return Judgement(Outcome.CRASHED, said, code=code_of(said))


def _judged(outcome: Outcome, code: Reason, *, fatal: bool = False, **facts: object) -> Judgement:
    return Judgement(outcome, code.words(**facts), fatal, code)


def with_cause(failure: str, lines: tuple[str, ...]) -> str:
    return f"{failure} Its log says: {lines[-1].strip()}" if lines else failure


def _kept(end: Exit) -> str:
    return "Nothing is saved." if end.sealed is None else f"Update {end.sealed} is saved."


def _judge_clean_exit(end: Exit) -> Judgement:
    if end.last is not None and end.sealed is not None and end.sealed >= end.last:
        early = f" The script stopped itself, short of its {end.planned} updates." if end.planned else ""
        return _judged(Outcome.FINISHED, Reason.FINISHED, update=end.sealed, remark=early)
    if end.torn:
        why = f"before its last save was whole ({end.torn}). {_kept(end)} {_WAIT_FOR_THE_SAVE}"
    elif end.awaited and end.sealed is None:
        why = f"and no checkpoint has appeared at {end.awaited}"
    elif end.watched and not end.begun and end.sealed is None:
        why = "with no checkpoint and no line that matched watch.update, so nothing shows that it trained"
    elif end.last is None and not (end.update or end.begun):
        return _judged(Outcome.FINISHED, Reason.COMMAND_FINISHED)
    elif end.last is None:
        behind = end.sealed is not None and end.sealed < end.update
        remark = f" Its newest checkpoint is update {end.sealed}." if behind else ""
        return _judged(Outcome.FINISHED, Reason.FINISHED, update=end.update, remark=remark)
    elif not end.begun:
        why = f"without a new checkpoint or a report, so nothing shows that update {end.last} was reached"
    elif end.update >= end.last:
        why = f"without saving its last update, {end.update}. {_kept(end).rstrip('.')}"
    else:
        why = f"after update {end.update}, short of update {end.last}"
        if end.advanced:  # some scripts keep a time limit of their own
            return _judged(Outcome.CRASHED, Reason.EXITED_TOO_SOON, when=why)
    # Running it again would most likely train the same updates to the same end.
    return _judged(Outcome.CRASHED, Reason.EXITED_TOO_SOON, fatal=True, when=why)
