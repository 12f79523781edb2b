"""Which checkpoints are to be evaluated, how far each evaluation is, and which checkpoint is the best."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.model.evaluation import Evaluation, those_that_count
from orchestrator.model.history import History
from orchestrator.model.reasons import Reason
from orchestrator.model.records import Outcome, Saved, State
from orchestrator.model.script import Best
from orchestrator.rules.failures import MIN_PREEMPTIONS

_NOT_ITS_FAULT = (Outcome.PREEMPTED, Outcome.NODE_FAILURE, Outcome.LOST)
_TRIES_AT_A_CHECKPOINT = 3  # that jobs do not find, though others see it


@dataclass(frozen=True)
class ErrandStatus:
    state: State
    reason: str


def due(history: History, saved: Sequence[Saved], evaluations: Sequence[Evaluation]) -> list[Saved]:
    """Those with no evaluation yet, oldest first. The first one after a multiple stands in for one that is missing."""
    evaluate, origin = history.spec.evaluate, history.branched_at or 0
    if evaluate is None:
        return []
    known = {each.due.checkpoint for each in those_that_count(evaluations) if not each.lost_its_checkpoint}
    lost = [each.due.checkpoint for each in evaluations if each.lost_its_checkpoint]
    every, last = evaluate.every or math.inf, history.completion and history.completion.sealed
    evaluated = {each.update for each in known}
    covered, found = {update // every for update in (origin, *evaluated)}, []
    for each in sorted(saved, key=lambda each: each.update):
        wanted = each.update in (last, *evaluated) or each.update % every == 0 or each.update // every not in covered
        if wanted and each.update > origin and each not in known and lost.count(each) < _TRIES_AT_A_CHECKPOINT:
            found.append(each)
            covered.add(each.update // every)
    return found


def status_of(evaluation: Evaluation, but_for: int = 0) -> ErrandStatus:
    """`but_for` is an allocation that asks whether it is needed."""
    others = [each for each in evaluation.allocations if each.number != but_for]
    if evaluation.result:
        return ErrandStatus(State.COMPLETED, f"By job {evaluation.result.job_id}.")
    if running := next((each for each in others if each.running), None):
        return ErrandStatus(State.RUNNING, f"In job {running.job_id}.")
    if evaluation.lost_its_checkpoint:
        return ErrandStatus(State.CANCELLED, Reason.NOTHING_TO_EVALUATE.words(update=evaluation.update))
    if why := evaluation.called_off:
        return ErrandStatus(State.CANCELLED, why)
    endings = [each.ending for each in others if each.ending and not evaluation.forgiven(each)]
    failures = [ending for ending in endings if ending.outcome is not Outcome.UNUSED]
    limit, preempted = evaluation.spec.policy.max_failures, sum(each.outcome is Outcome.PREEMPTED for each in failures)
    too_many = len(failures) - preempted >= limit or preempted >= max(limit, MIN_PREEMPTIONS)
    if failures and (too_many or failures[-1].fatal or failures[-1].outcome not in _NOT_ITS_FAULT):
        last = failures[-1]
        return ErrandStatus(State.CANCELLED if last.outcome is Outcome.CANCELLED else State.FAILED, last.reason)
    if evaluation.halt:
        return ErrandStatus(State.HELD, evaluation.halt.reason)
    if waiting := next((each for each in others if each.pending and each.job_id), None):
        return ErrandStatus(State.QUEUED, f"Job {waiting.job_id} is waiting.")
    refused = endings and endings[-1].back_off and endings[-1].reason
    return ErrandStatus(State.QUEUED, refused or "It waits for its turn.")


def wants_a_job(evaluation: Evaluation) -> bool:
    """One that runs has a standby, for when its node is lost and nobody is there to notice."""
    return status_of(evaluation).state.moving and not (evaluation.halt or evaluation.called_off)


def is_unsettled(evaluation: Evaluation) -> bool:
    return bool(evaluation.open_numbers) or wants_a_job(evaluation)


def may_run(evaluation: Evaluation, number: int) -> bool:
    return status_of(evaluation, but_for=number).state is State.QUEUED


def must_stop(evaluation: Evaluation, number: int) -> bool:
    """Also a job that another has written off, as its successor does not wait for it."""
    return bool(evaluation.called_off or evaluation.allocations[number - 1].ending)


def result_may_be_unseen(evaluation: Evaluation, now: float) -> bool:
    """A job may have written it just before its end, and another node is slow to show that."""
    without_one = (Outcome.UNUSED, Outcome.CRASHED, Outcome.REFUSED)
    ended = (each.ending for each in evaluation.allocations if each.ending and each.ending.outcome not in without_one)
    return evaluation.result is None and any(now - each.time < evaluation.site.visible_within for each in ended)


def best_of(best: Best, values: Mapping[int, object]) -> int | None:
    """The update. Of equals the first is best, as the others have been trained for longer in vain."""
    sign = 1 if best.mode == "min" else -1
    ranked = [(sign * value, update) for update, value in values.items() if isinstance(value, int | float)]
    return min(ranked)[1] if ranked else None
