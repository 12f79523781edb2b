"""Reading stretches of an attempt's updates through their buckets, so that a long run is never read whole."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from orchestrator.store.buckets import WIDTHS, Stat, Stats, merge, stats_of
from orchestrator.store.queries import among
from orchestrator.store.tables import AllocationRow, ArmRow, AttemptRow, BucketRow, UpdateRow

_CLOCKS_DIFFER_BY = 5.0


@dataclass(frozen=True)
class Segment:
    """Updates of one allocation that all count, or all do not."""

    allocation: AllocationRow
    first: int
    last: int
    counts: bool


def segments_of(attempt: AttemptRow, first: int = 1, last: int | None = None) -> Iterator[Segment]:
    for row in attempt.allocations:
        if row.first_update and row.last_update:
            cut = row.last_update if row.counts_until is None else min(row.counts_until, row.last_update)
            for start, end, counts in (
                (row.first_update, cut, True),
                (max(cut + 1, row.first_update), row.last_update, False),
            ):
                start, end = max(start, first), end if last is None else min(end, last)
                if start <= end:
                    yield Segment(row, start, end, counts)


def stretches_of(session: Session, segment: Segment, metrics: Collection[str], stride: int) -> dict[int, Stats]:
    """The stats of each `stride` updates, by the first one's quotient. A bucket must not span two stretches."""
    row, stretches = segment.allocation, defaultdict[int, Stats](dict)

    def cover(first: int, last: int, widths: Sequence[int]) -> None:
        """With the widest buckets that fit, and finer ones at the edges."""
        if first > last:
            return
        if not widths:
            rows = (each for each in _likely(session, row, first, last, wanted) if not wanted.isdisjoint(each[1]))
            for number, members in itertools.groupby(rows, lambda each: each[0] // stride):
                add(number, stats_of([*members]))
            return
        width = widths[-1]
        # Where the allocation itself begins or ends, a bucket holds nothing beyond.
        low = first // width if first == row.first_update else math.ceil(first / width)
        high = last // width if last == row.last_update else (last + 1) // width - 1
        if low > high:
            cover(first, last, widths[:-1])
            return
        for number, stats in _buckets(session, row, width, low, high):
            add(number * width // stride, stats)
        cover(first, low * width - 1, widths[:-1])
        cover((high + 1) * width, last, widths[:-1])

    def add(number: int, stats: Mapping[str, Any]) -> None:
        merge(stretches[number], {name: stats[name] for name in metrics if name in stats})

    wanted = set(metrics)
    cover(segment.first, segment.last, [width for width in WIDTHS if width <= stride])
    return stretches


def nearest(
    session: Session, attempt: AttemptRow, metrics: Collection[str], first: int, last: int | None, *, backwards: bool
) -> dict[str, tuple[int, Any]]:
    """For each metric, the first update of that range which counts and has it, with its value."""
    missing, found = set(metrics), dict[str, tuple[int, Any]]()
    counted = [each for each in segments_of(attempt, first, last) if each.counts]
    for segment in reversed(counted) if backwards else counted:
        edge = segment.last if backwards else segment.first  # which most often has them all
        for span, widths in (((edge, edge), ()), ((segment.first, segment.last), WIDTHS)):
            for number, values in _having(session, segment.allocation, *span, widths, missing, backwards):
                found |= {name: (number, values[name]) for name in missing if values.get(name) is not None}
                missing.difference_update(found)
    return found


def _having(
    session: Session, row: AllocationRow, first: int, last: int, widths: Sequence[int], names: set[str], backwards: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Only from the buckets that have one of the names, which the caller takes away as it finds them."""
    if not names:
        return
    step = -1 if backwards else 1
    if not widths:
        yield from _updates(session, row, first, last)[::step]
        return
    width = widths[-1]
    for number, stats in _buckets(session, row, width, first // width, last // width)[::step]:
        if not names.isdisjoint(stats):
            start, end = max(first, number * width), min(last, (number + 1) * width - 1)
            yield from _having(session, row, start, end, widths[:-1], names, backwards)


def _likely(session: Session, row: AllocationRow, first: int, last: int, names: set[str]) -> Sequence[Any]:
    """All updates of a range that have one of the names, and perhaps others. An evaluation's are few."""
    width = WIDTHS[0]
    if last - first > 4 * width:
        stats = [
            each[name]
            for _, each in _buckets(session, row, width, first // width, last // width)
            for name in names
            if name in each
        ]
        if all(size == 1 and not bad_at for size, *_, bad_at in stats):  # then a bucket says which update it is
            numbers = sorted({Stat(*each).low_at for each in stats})
            return _updates(session, row, first, last, among(UpdateRow.number, numbers))
    return _updates(session, row, first, last)


def _updates(session: Session, row: AllocationRow, first: int, last: int, *only: ColumnElement[bool]) -> Sequence[Any]:
    place = (UpdateRow.allocation_id == row.id, UpdateRow.number.between(first, last), *only)
    query = select(UpdateRow.number, UpdateRow.metrics).where(*place).order_by(UpdateRow.number)
    return session.execute(query).all()


def _buckets(session: Session, row: AllocationRow, width: int, low: int, high: int) -> Sequence[Any]:
    place = (BucketRow.allocation_id == row.id, BucketRow.width == width, BucketRow.number.between(low, high))
    return session.execute(select(BucketRow.number, BucketRow.stats).where(*place).order_by(BucketRow.number)).all()


class Inheritance(NamedTuple):
    attempt: AttemptRow  # the parent's
    origin: int
    before: float  # updates that the parent has trained anew since then are not the branch's


def inheritance(session: Session, attempt: AttemptRow) -> Inheritance | None:
    """Of a branch that has begun, while its parent is on record."""
    began = next((row for row in attempt.allocations if row.resumed_from is not None), None)
    if not (began and began.resumed_from and began.started_at):
        return None
    link = session.scalar(select(ArmRow.spec["branch"]).where(ArmRow.id == attempt.arm_id))
    parent = link and session.scalar(select(ArmRow).where(ArmRow.directory == link["directory"]))
    before = began.started_at + _CLOCKS_DIFFER_BY
    for each in reversed(parent.attempts if parent else ()):
        if any(row.started_at and row.started_at < before for row in each.allocations):
            return Inheritance(each, began.resumed_from, before)
    return None
