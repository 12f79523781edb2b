"""An arm's metric in brief: its last, lowest and highest value, and a coarse curve.

A campaign's page compares thousands of these. They are stored when an arm stops, and made on demand while it moves.
"""

import math
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from orchestrator.schemas.sketches import ArmVersion, Figures, Outline
from orchestrator.store.buckets import Stat, Stats, merge, stats_of
from orchestrator.store.queries import among
from orchestrator.store.results import last_values
from orchestrator.store.series import inheritance, nearest, segments_of, stretches_of
from orchestrator.store.tables import ArmRow, AttemptRow, SketchRow

POINTS = 128  # at most
_REMEMBERED = 20_000
_RENEW_FOR, _LAGS_AT_MOST = 0.2, 60.0  # seconds


class Sketch(NamedTuple):
    figures: Figures
    outline: Outline


def sketch(
    session: Session,
    attempt: AttemptRow,
    metrics: Collection[str],
    first: int = 1,
    last: int | None = None,
    lasts: Mapping[str, Any] | None = None,
) -> dict[str, Sketch]:
    """Of the updates that count, in that range."""
    # As far as the next point on either side, so that a line crosses the range.
    before = nearest(session, attempt, metrics, 1, first, backwards=True) if first > 1 else {}
    after = nearest(session, attempt, metrics, last, None, backwards=False) if last else {}
    first = min((update for update, _ in before.values()), default=first)
    last = max((update for update, _ in after.values()), default=last)
    counted = [each for each in segments_of(attempt, first, last) if each.counts]
    first, last = min((each.first for each in counted), default=1), max((each.last for each in counted), default=1)
    stride = 2 ** max(0, math.ceil(math.log2((last - first + 1) / POINTS)))
    stretches: dict[int, Stats] = defaultdict(dict)
    for each in counted:
        for number, stats in stretches_of(session, each, metrics, stride).items():
            merge(stretches[number], stats)
    whole: Stats = {}
    for stats in (
        *stretches.values(),
        *(stats_of([(e.of_update, e.metrics)]) for e in attempt.evaluations if e.counts),
    ):
        merge(whole, stats)
    lasts = last_values(session, attempt, metrics) if lasts is None else lasts
    found, origins = {}, _origins(session, attempt, metrics)
    for name in metrics:
        points = [(number, stats[name]) for number, stats in sorted(stretches.items()) if name in stats]
        outline = Outline(
            stride,
            [_place(stat, max(first, n * stride), min(last, (n + 1) * stride - 1)) for n, stat in points],
            [None if stat.bad_at else stat.total / stat.size for _, stat in points],
            [max(1, stat.size) for _, stat in points],
            origins.get(name),
        )
        stat = whole.get(name)
        extremes = (stat.low, stat.low_at, stat.high, stat.high_at) if stat and stat.size else (None,) * 4
        found[name] = Sketch(Figures(lasts.get(name), *extremes), outline)
    return found


def _origins(session: Session, attempt: AttemptRow, metrics: Collection[str]) -> dict[str, tuple[int, float]]:
    inherited = inheritance(session, attempt)
    found = nearest(session, inherited.attempt, metrics, 1, inherited.origin, backwards=True) if inherited else {}
    return {name: (n, value) for name, (n, value) in found.items() if not isinstance(value, str) and abs(value) < 1e300}


def _place(stat: Stat, start: int, end: int) -> int:
    if stat.size <= 2:
        return (stat.low_at + stat.high_at) // 2 or stat.bad_at
    return (start + end) // 2


def store_sketches(session: Session, arm: ArmRow, *, moving: bool) -> None:
    """After any change, and after `arm.results` has been brought up to date."""
    session.execute(delete(SketchRow).where(SketchRow.arm_id == arm.id).execution_options(synchronize_session=False))
    attempt = arm.attempts[-1]
    if arm.results and attempt.metric_names and not moving:
        found = sketch(session, attempt, attempt.metric_names, lasts=arm.results["metrics"])
        rows = [{"arm_id": arm.id, "metric": name, **each._asdict()} for name, each in found.items()]
        session.execute(insert(SketchRow), rows)


class SketchMemory:
    """Those that are not stored: of arms that move, or that ended under an earlier release, and of zooms."""

    def __init__(self) -> None:
        self.made: OrderedDict[tuple[Any, ...], tuple[int, float, Sketch]] = OrderedDict()  # a version, and when
        self.lock = threading.Lock()


class Sketches:
    """For one request. It renews the oldest first and for a moment only, so some lag while very many arms train."""

    def __init__(self, session: Session, memory: SketchMemory) -> None:
        self._session = session
        self._memory = memory
        self._spent = 0.0

    def figures(self, arms: Sequence[ArmVersion], metric: str) -> dict[int, Figures]:
        """By the arms' ids."""
        found = {arm_id: Figures(*each) for arm_id, each in _stored(self._session, SketchRow.figures, arms, metric)}
        made = self._make([arm for arm in arms if arm.id not in found], metric, 1, None)
        return found | {arm_id: each.figures for arm_id, each in made.items()}

    def outlines(self, arms: Sequence[ArmVersion], metric: str, first: int, last: int | None) -> dict[int, Outline]:
        stored = _stored(self._session, SketchRow.outline, arms, metric) if (first, last) == (1, None) else ()
        found = {arm_id: Outline._make([*columns, origin and tuple(origin)]) for arm_id, (*columns, origin) in stored}
        made = self._make([arm for arm in arms if arm.id not in found], metric, first, last)
        return found | {arm_id: each.outline for arm_id, each in made.items()}

    def _make(self, arms: Sequence[ArmVersion], metric: str, first: int, last: int | None) -> dict[int, Sketch]:
        keys = {arm: (arm.id, arm.created_at, metric, first, last) for arm in arms}
        made, found = self._memory.made, {}
        with self._memory.lock:
            for arm in sorted(arms, key=lambda arm: made.get(keys[arm], (0, 0.0))[1]):
                known, began = made.get(keys[arm]), time.monotonic()
                overdue = known is None or began - known[1] > _LAGS_AT_MOST
                if known is None or (known[0] != arm.version and (overdue or self._spent < _RENEW_FOR)):
                    if (row := self._session.get(ArmRow, arm.id)) is None:
                        continue
                    fresh = sketch(self._session, row.attempts[-1], [metric], first, last)[metric]
                    known = made[keys[arm]] = arm.version, began, fresh
                    self._spent += time.monotonic() - began
                made.move_to_end(keys[arm])
                found[arm.id] = known[2]
            while len(made) > _REMEMBERED:
                made.popitem(last=False)
        return found


def _stored(session: Session, column: Any, arms: Sequence[ArmVersion], metric: str) -> Sequence[Any]:
    wanted = (SketchRow.metric == metric, among(SketchRow.arm_id, [arm.id for arm in arms]))
    return session.connection().execute(select(SketchRow.arm_id, column).where(*wanted)).all()
