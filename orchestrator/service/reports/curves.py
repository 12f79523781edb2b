"""An arm's updates, in pages or downsampled.

Each stretch of updates gives its lowest and its highest, so no spike is lost at any zoom.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from orchestrator.model.records import State
from orchestrator.schemas.filters import CurveQuery, UpdateQuery, Window
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.views import Curve, Page, Series, UpdateView
from orchestrator.service.context import Context
from orchestrator.service.reconciler import refresh
from orchestrator.store.buckets import WIDTHS, Stats
from orchestrator.store.queries import attempt_of, get_arm, parse_cursor
from orchestrator.store.series import Inheritance, Segment, inheritance, nearest, segments_of, stretches_of
from orchestrator.store.tables import ArmRow, AttemptRow, UpdateRow

_AT_ONCE = 5000


@dataclass(frozen=True)
class _Sampled(Segment):
    stride: int
    stretches: dict[int, Stats]
    rows: dict[int, tuple[float, dict[str, Any]]] = field(default_factory=dict)

    def picks(self, metric: str) -> Iterator[tuple[int, float | None]]:
        """Its updates that are shown, each with the mean of its stretch."""
        means: dict[int, float | None] = {}
        edges = ((self.first, self.first // self.stride), (self.last, self.last // self.stride))
        for number, stats in sorted(self.stretches.items()):
            if stat := stats.get(metric):
                ends = [edge for edge, place in edges if place == number]
                mean = stat.total / stat.size if stat.size else None
                means.update(dict.fromkeys(filter(None, (stat.low_at, stat.high_at, stat.bad_at, *ends)), mean))
        return iter(sorted(means.items()))


def updates(
    context: Context, campaign: str, arm: str, which: UpdateQuery, cursor: str | None = None, limit: int = PAGE
) -> Page[UpdateView]:
    if not cursor:
        refresh(context, campaign, arm)
    with context.database.read() as session:
        return _page(session, get_arm(session, campaign, arm), which, cursor, limit)


def curves(context: Context, campaign: str, arm: str, query: CurveQuery) -> list[Curve]:
    with context.database.read() as session:
        attempt = attempt_of(get_arm(session, campaign, arm), query.attempt)
        found = _curves(session, attempt, query)
        inherited = inheritance(session, attempt)
        before = {each.metric: each.counted for each in _of_the_parent(session, inherited, query)} if inherited else {}
        evaluated = sorted(e.of_update for e in attempt.evaluations if e.counts and e.state == State.COMPLETED)
        for curve in found:
            curve.inherited, curve.evaluated = before.get(curve.metric, curve.inherited), evaluated
            curve.origin = inherited.origin if inherited else None
        return found


def _of_the_parent(session: Session, inherited: Inheritance, query: CurveQuery) -> list[Curve]:
    parent, origin, until = inherited
    window = {"first": min(query.first, origin), "last": min(query.last or origin, origin), "margins": True}
    found = _curves(session, parent, query.model_copy(update=window))
    for series in (each.counted for each in found):
        kept = sum(update <= origin and time < until for update, time in zip(series.updates, series.times, strict=True))
        for _, column in series:
            del column[kept:]
    return found


def metric_names(context: Context, campaign: str, arm: str, which: UpdateQuery) -> list[str]:
    refresh(context, campaign, arm)
    with context.database.read() as session:
        return _names_in(attempt_of(get_arm(session, campaign, arm), which.attempt), which)


def _page(session: Session, arm: ArmRow, which: UpdateQuery, cursor: str | None, limit: int) -> Page[UpdateView]:
    attempt = attempt_of(arm, which.attempt)
    if which.points:
        return Page(items=_sampled_updates(session, attempt, which, which.points, redone=which.redone))
    after, rows = tuple(parse_cursor(cursor, 2)), list[tuple[Any, ...]]()
    # One allocation at a time, along its index: a page of a long run must not sort all of it.
    for row in sorted(attempt.allocations, key=lambda row: row.first_update or 0):
        kept = row.last_update if row.counts_until is None else row.counts_until
        first = max(which.first, after[0] + ((after[0], row.number) <= after))
        last = min(n for n in (row.last_update or 0, which.last, None if which.redone else kept) if n is not None)
        last = min(last, rows[limit][0]) if rows[limit:] else last
        if max(first, row.first_update or 0) <= last:
            query = select(UpdateRow.number, UpdateRow.time, UpdateRow.metrics).where(UpdateRow.allocation_id == row.id)
            found = session.execute(
                query.where(UpdateRow.number.between(first, last)).order_by(UpdateRow.number).limit(limit + 1)
            )
            rows += [(n, row.number, time, _only(which, metrics), n <= (kept or 0)) for n, time, metrics in found]
            rows.sort(key=lambda each: each[:2])
    items = [*map(_as_view, rows[:limit])]
    return Page(items=items, cursor=f"{items[-1].update}:{items[-1].allocation}" if rows[limit:] else None)


def _curves(session: Session, attempt: AttemptRow, query: CurveQuery) -> list[Curve]:
    metrics = _names_in(attempt, query)
    segments, stride = _sample(session, attempt, query, metrics, query.points)
    before, after = _margins(session, attempt, query, metrics) if query.margins else ({}, {})
    found = []
    for metric in metrics:
        curve = Curve(metric=metric, counted=Series(), redone=[], stride=stride)
        for segment in (*before.get(metric, ()), *segments, *after.get(metric, ())):
            series = curve.counted if segment.counts else Series()
            for update, mean in segment.picks(metric):
                time, values = segment.rows.get(update, (0.0, {}))
                if (value := values.get(metric)) is not None:
                    series.updates.append(update)
                    series.times.append(time)
                    series.values.append(None if isinstance(value, str) or abs(value) > 1e300 else float(value))
                    series.means.append(mean)
            if not segment.counts and series.updates:
                curve.redone.append(series)
        found.append(curve)
    return found


def _margins(
    session: Session, attempt: AttemptRow, window: Window, metrics: list[str]
) -> list[dict[str, list[_Sampled]]]:
    """The nearest point before and after the window, of each metric that has none on that edge."""
    before = nearest(session, attempt, metrics, 1, window.first, backwards=True)
    after = nearest(session, attempt, metrics, window.last, None, backwards=False) if window.last else {}
    return [
        {
            name: [each for each in _sample(session, attempt, Window(first=n, last=n), [name], 2)[0] if each.counts]
            for name, (n, _) in side.items()
            if n not in (window.first, window.last)
        }
        for side in (before, after)
    ]


def _sampled_updates(
    session: Session, attempt: AttemptRow, window: Window, points: int, *, redone: bool
) -> list[UpdateView]:
    segments, _ = _sample(session, attempt, window, _names_in(attempt, window), points)
    rows = [
        (update, segment.allocation.number, time, _only(window, values), segment.counts)
        for segment in segments
        for update, (time, values) in segment.rows.items()
        if redone or segment.counts
    ]
    return [_as_view(row) for row in sorted(rows, key=lambda row: row[:2])]


def _as_view(row: Sequence[Any]) -> UpdateView:
    return UpdateView.model_validate(dict(zip(("update", "allocation", "time", "metrics", "counts"), row, strict=True)))


def _only(window: Window, metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: metrics[name] for name in window.metric if name in metrics} if window.metric else metrics


def _names_in(attempt: AttemptRow, window: Window) -> list[str]:
    return [name for name in dict.fromkeys(window.metric or attempt.metric_names) if name in attempt.metric_names]


def _sample(
    session: Session, attempt: AttemptRow, window: Window, metrics: list[str], points: int
) -> tuple[list[_Sampled], int]:
    found = [*segments_of(attempt, window.first, window.last)]
    length = max((each.last for each in found), default=0) - min((each.first for each in found), default=0) + 1
    stride = 1 if length <= points else math.ceil(2 * length / points)
    widths = [width for width in WIDTHS if width <= stride]
    stride = round(stride / widths[-1]) * widths[-1] if widths else stride
    segments = [
        _Sampled(**vars(each), stride=stride, stretches=stretches_of(session, each, metrics, stride)) for each in found
    ]
    for segment in segments:
        wanted = sorted({update for metric in metrics for update, _ in segment.picks(metric)})
        for start in range(0, len(wanted), _AT_ONCE):
            chosen = UpdateRow.number.in_(wanted[start : start + _AT_ONCE])
            query = select(UpdateRow.number, UpdateRow.time, UpdateRow.metrics).where(
                UpdateRow.allocation_id == segment.allocation.id, chosen
            )
            segment.rows.update((number, (time, values)) for number, time, values in session.execute(query))
    return segments, stride
