"""What the end of a command means. Exit status 0 alone is never completion."""

from dataclasses import dataclass

from orchestrator.rules.history import Outcome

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
    refusal: str | None = None  # a check said no
    cause: Outcome | None = None  # why a stop was wanted, by us or by the scheduler
    stopped: bool = False  # the ranks saved and were told to exit
    begun: bool = False  # the script reached run.updates()
    update: int = 0
    sealed: int | None = None
    last: int | None = None  # the update to finish at, where one is known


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
    if end.cause:
        where = f"at update {end.update}" if end.begun else "before any update"
        kept = "nothing is saved" if end.sealed is None else f"update {end.sealed} is saved"
        reason = f"Was stopped {where} {_STOPS[end.cause]}; {kept}."
        return Judgement(end.cause, reason, fatal=end.cause is Outcome.OUT_OF_MEMORY)
    return Judgement(Outcome.CRASHED, end.failure or "The command ended for no known reason.")


def _judge_clean_exit(end: Exit) -> Judgement:
    if end.last is None:
        return Judgement(
            Outcome.FINISHED, f"Finished at update {end.update}." if end.begun else "The command finished."
        )
    if end.sealed is not None and end.sealed >= end.last:
        return Judgement(Outcome.FINISHED, f"Finished at update {end.sealed}.")
    if not end.begun:
        why = f"without calling run.updates(), so nothing shows that update {end.last} was reached"
    elif end.update < end.last:
        why = f"after update {end.update}, short of update {end.last}"
    else:
        why = f"without saving its last update, {end.update}. Save whenever run.should_save() says so"
    # Running it again would most likely train the same updates to the same end.
    return Judgement(Outcome.CRASHED, f"The command exited with status 0 {why}.", fatal=True)
