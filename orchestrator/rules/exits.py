"""What the end of a command means. Exit status 0 alone is never completion."""

from dataclasses import dataclass

from orchestrator.model.records import Outcome
from orchestrator.rules import diagnosis

MORE_MEMORY = "Ask for more with `amend --set resources.memory=SIZE`, then resume."
LARGER_GPU = (
    "Ask for a larger one with `amend --set resources.gpu_type=TYPE` and resume, or restart with a smaller batch."
)
MORE_SPACE = "Free some space, or keep less with `amend --set checkpoints.keep=1`, then resume."
_WAIT_FOR_THE_SAVE = "Make the script wait for its saves, then `amend --accept REASON` and resume"
_UNSEEN = (
    "The script saved {}, which checkpoints.path does not match, so another job would begin from zero and write over "
    "that. Have it put the update in the name, write that name under checkpoints.path, and submit again."
)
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


def judge(end: Exit) -> Judgement:
    if end.refusal:
        return Judgement(Outcome.REFUSED, end.refusal, fatal=True)
    if end.stopped and end.cause:
        return Judgement(end.cause, f"Saved update {end.sealed} and stopped {_STOPS[end.cause]}.")
    if end.clean:
        return _judge_clean_exit(end)
    kept = _kept(end)
    if end.unseen:
        return Judgement(end.cause or Outcome.CRASHED, _UNSEEN.format(", ".join(end.unseen)), fatal=True)
    if end.hang:
        return Judgement(Outcome.HANG, f"{end.hang} {kept}")
    if end.cause and end.cause is not Outcome.OUT_OF_MEMORY:
        where = f"at update {end.update}" if end.begun else "before any update"
        return Judgement(end.cause, f"Was stopped {_STOPS[end.cause]}, {where}. {kept}")
    # Another try would meet the same wall, so these stop the arm at once.
    if diagnosis.out_of_gpu_memory(end.lines):
        return Judgement(Outcome.OUT_OF_MEMORY, f"A GPU ran out of memory. {kept} {LARGER_GPU}", fatal=True)
    if end.cause or diagnosis.out_of_host_memory(end.lines):
        return Judgement(Outcome.OUT_OF_MEMORY, f"The job ran out of memory. {kept} {MORE_MEMORY}", fatal=True)
    if end.disk_full or diagnosis.disk_is_full(end.lines):
        said = (end.disk_full or end.lines[-1]).rstrip(".")
        return Judgement(Outcome.CRASHED, f"A disk or quota is full ({said}). {kept} {MORE_SPACE}", fatal=True)
    return Judgement(Outcome.CRASHED, with_cause(end.failure or "The command ended for no known reason.", end.lines))


def with_cause(failure: str, lines: tuple[str, ...]) -> str:
    return f"{failure} Its log says: {lines[-1].strip()}" if lines else failure


def _kept(end: Exit) -> str:
    return "Nothing is saved." if end.sealed is None else f"Update {end.sealed} is saved."


def _judge_clean_exit(end: Exit) -> Judgement:
    if end.last is not None and end.sealed is not None and end.sealed >= end.last:
        early = f" The script stopped itself, short of its {end.planned} updates." if end.planned else ""
        return Judgement(Outcome.FINISHED, f"Finished at update {end.sealed}.{early}")
    if end.torn:
        why = f"before its last save was whole ({end.torn}). {_kept(end)} {_WAIT_FOR_THE_SAVE}"
    elif end.awaited and end.sealed is None:
        why = f"and no checkpoint has appeared at {end.awaited}"
    elif end.watched and not end.begun and end.sealed is None:
        why = "with no checkpoint and no line that matched watch.update, so nothing shows that it trained"
    elif end.last is None:
        reason = f"Finished at update {end.update}." if end.update or end.begun else "The command finished."
        behind = end.sealed is not None and end.sealed < end.update
        return Judgement(
            Outcome.FINISHED, f"{reason} Its newest checkpoint is update {end.sealed}." if behind else reason
        )
    elif not end.begun:
        why = f"without a new checkpoint or a report, so nothing shows that update {end.last} was reached"
    elif end.update >= end.last:
        why = f"without saving its last update, {end.update}. {_kept(end).rstrip('.')}"
    else:
        why = f"after update {end.update}, short of update {end.last}"
        if end.advanced:  # some scripts keep a time limit of their own
            return Judgement(Outcome.CRASHED, f"The command exited with status 0 {why}.")
    # Running it again would most likely train the same updates to the same end.
    return Judgement(Outcome.CRASHED, f"The command exited with status 0 {why}.", fatal=True)
