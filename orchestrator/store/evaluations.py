"""Brings the rows of an attempt's evaluations up to date, and puts their metrics on its curve."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from orchestrator.model.evaluation import Evaluation, those_that_count
from orchestrator.model.records import State
from orchestrator.model.secrets import Masker
from orchestrator.rules.evaluations import status_of
from orchestrator.store.buckets import add_to_buckets
from orchestrator.store.series import segments_of
from orchestrator.store.tables import AllocationRow, AttemptRow, EvaluationRow, EventRow, UpdateRow

_SHOWN = 5  # metrics in an event


def index_evaluations(
    session: Session, attempt: AttemptRow, evaluations: Sequence[Evaluation], mask: Masker, now: float
) -> list[EventRow]:
    counted, events = {each.number for each in those_that_count(evaluations)}, []
    for each in evaluations:
        if each.number > len(attempt.evaluations):
            attempt.evaluations.append(EvaluationRow(number=each.number, state="", reason="", metrics={}))
        row, status = attempt.evaluations[each.number - 1], status_of(each)
        if row.state != status.state and not status.state.moving:
            events.append(_event(each, status.state, status.reason, now))
        ran = [job.job_id for job in each.allocations if job.job_id and (job.started or job.pending)]
        row.job_id = (
            each.result.job_id if each.result else ran[0] if status.state.moving and ran else next(reversed(ran), None)
        )
        row.of_update, row.state, row.reason = each.update, status.state.value, mask(status.reason)
        row.metrics, row.counts = each.result.metrics if each.result else {}, each.number in counted
        if row.metrics and row.counts:
            _merge(session, attempt, row)
    return events


def counting_row(attempt: AttemptRow, update: int) -> AllocationRow | None:
    """The allocation in which that update counts."""
    rows = [each.allocation for each in segments_of(attempt, update, update) if each.counts]
    return rows[-1] if rows else None


def _merge(session: Session, attempt: AttemptRow, evaluation: EvaluationRow) -> None:
    attempt.metric_names = sorted({*attempt.metric_names, *evaluation.metrics})
    row, update = counting_row(attempt, evaluation.of_update), evaluation.of_update
    if row is None or row.id == evaluation.merged_into:
        return
    if stored := session.get(UpdateRow, (row.id, update)):
        stored.metrics = {**stored.metrics, **evaluation.metrics}
    else:  # the script's log has left that update out
        time = next((ended for saved, ended, _ in row.saves if saved == update), row.last_update_at)
        session.add(UpdateRow(allocation_id=row.id, number=update, time=time, metrics=evaluation.metrics))
    add_to_buckets(session, row.id, {update: evaluation.metrics})
    evaluation.merged_into = row.id


def _event(evaluation: Evaluation, state: State, reason: str, now: float) -> EventRow:
    message, result = f"The evaluation of update {evaluation.update} is {state}. {reason}", evaluation.result
    if result:
        figures = [
            f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in result.metrics.items()
        ]
        more = ", ..." * (len(figures) > _SHOWN)
        message = f"Evaluated update {evaluation.update}{': ' * bool(figures)}{', '.join(figures[:_SHOWN])}{more}."
    time, alert = result.time if result else now, "failed" if state is State.FAILED else None
    return EventRow(time=time, kind="evaluation", message=message, attempt=evaluation.attempt, alert=alert)
