"""Sums and extremes of the metrics, kept as updates arrive, so that a long curve is drawn without reading it all."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from orchestrator.store.bulk import insert_rows
from orchestrator.store.tables import BucketRow

WIDTHS = (32, 1024)


class Stat(NamedTuple):
    """Of one metric. The values that are not finite have no part in the first six fields."""

    size: int
    total: float
    low: float
    low_at: int
    high: float
    high_at: int
    bad_at: int = 0  # an update whose value is not finite


Stats = dict[str, Stat]
_LARGEST = 1e300  # a sum must stay finite, or JSON could not hold it


def stats_of(rows: Sequence[tuple[int, Mapping[str, Any]]]) -> Stats:
    with suppress(KeyError, TypeError, OverflowError):
        return _of_plain_columns(*zip(*rows, strict=True))
    finite: dict[str, list[tuple[float, int]]] = {}
    bad: dict[str, int] = {}
    for update, metrics in rows:
        for name, value in metrics.items():
            if isinstance(value, str) or (value is not None and abs(value) > _LARGEST):
                bad.setdefault(name, update)
            elif value is not None:
                finite.setdefault(name, []).append((value, update))
    stats = {
        name: Stat(
            len(points), _capped(sum(value for value, _ in points)), *min(points), *max(points), bad.get(name, 0)
        )
        for name, points in finite.items()
    }
    return {**{name: Stat(0, 0.0, 0.0, 0, 0.0, 0, update) for name, update in bad.items()}, **stats}


def _of_plain_columns(updates: Sequence[int], metrics: Sequence[Mapping[str, Any]]) -> Stats:
    """The usual case, quickly. It raises unless every update has the same metrics, and all are ordinary numbers."""
    if len(set(map(len, metrics))) > 1:
        raise KeyError
    stats = {}
    for name in metrics[0]:
        values = [*map(itemgetter(name), metrics)]
        total, low, high = sum(values), min(values), max(values)
        if max(-low, high, abs(total)) > _LARGEST:
            raise OverflowError
        stats[name] = Stat(len(values), total, low, updates[values.index(low)], high, updates[values.index(high)])
    return stats


def merge(into: Stats, more: Mapping[str, Iterable[Any]]) -> Stats:
    for name, fields in more.items():
        new, old = Stat(*fields), into.get(name)
        if old is None or not (old.size and new.size):
            whole = new if old is None or new.size else old
            into[name] = whole._replace(bad_at=(old and old.bad_at) or new.bad_at) if old else whole
        else:
            low, high = min(old[2:4], new[2:4]), max(old[4:6], new[4:6])
            total = _capped(old.total + new.total)
            into[name] = Stat(
                old.size + new.size, total, low[0], int(low[1]), high[0], int(high[1]), old.bad_at or new.bad_at
            )
    return into


def add_to_buckets(session: Session, allocation_id: int, metrics: Mapping[int, Mapping[str, Any]]) -> set[str]:
    """Return the names of the metrics."""
    grouped: dict[int, list[tuple[int, Mapping[str, Any]]]] = defaultdict(list)
    for row in metrics.items():
        grouped[row[0] // WIDTHS[0]].append(row)
    narrow = {number: stats_of(members) for number, members in grouped.items()}
    wide: dict[int, Stats] = {}
    for number, stats in narrow.items():
        merge(wide.setdefault(number * WIDTHS[0] // WIDTHS[1], {}), stats)
    names = {name for stats in wide.values() for name in stats}
    for width, new in zip(WIDTHS, (narrow, wide), strict=True):
        if new:
            _store(session, allocation_id, width, new)
    return names


def _store(session: Session, allocation_id: int, width: int, new: dict[int, Stats]) -> None:
    place = (
        BucketRow.allocation_id == allocation_id,
        BucketRow.width == width,
        BucketRow.number.between(min(new), max(new)),
    )
    for bucket in session.scalars(select(BucketRow).where(*place)):
        if bucket.number in new:
            bucket.stats = merge(merge({}, bucket.stats), new.pop(bucket.number))
    insert_rows(session, BucketRow, [(allocation_id, width, number, stats) for number, stats in new.items()])


def _capped(total: float) -> float:
    return max(-_LARGEST, min(_LARGEST, total))
