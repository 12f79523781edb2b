"""Whether a learning rate continues a curve. No I/O.

Nothing tells us the schedule, so a rate is held against what the curve has done so far, and against the two
jumps that schedules make on purpose: a step down, and a warm restart from the bottom of a decay.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

TOLERANCE = 0.05  # of the rate; it covers logs that round to two digits
_SLOPES = 3  # how many times its recent pace the curve may move
_DECAYS = (0.01, 0.1, 0.2, 0.25, 0.3, 10**-0.5, 1 / 3, 0.5, 0.75, 0.8, 0.9)
_FLOORS = (0.0, 0.01, 0.1)  # of the peak


class Point(NamedTuple):
    update: int
    rate: float


class Move(Enum):
    SMOOTH = auto()
    STEP_DOWN = auto()
    RESTART = auto()
    BREAK = auto()


def classify(curve: Sequence[Point], point: Point) -> Move:
    if len(curve) < 2:
        return Move.SMOOTH  # one point of a warm-up says nothing about the next
    last = curve[-1]
    drift = _SLOPES * _pace(curve) * (point.update - last.update)
    if abs(point.rate - last.rate) <= TOLERANCE * last.rate + drift:
        return Move.SMOOTH
    if _restarts(curve, point):
        return Move.RESTART
    if point.rate < last.rate and (
        _on_a_plateau(curve) or _is_round(point.rate / last.rate, _rounding(curve) + drift / last.rate)
    ):
        return Move.STEP_DOWN
    return Move.BREAK


def is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=TOLERANCE)


def _slopes(points: Sequence[Point]) -> list[float]:
    return [(b.rate - a.rate) / (b.update - a.update) for a, b in pairwise(points)]


def _pace(curve: Sequence[Point]) -> float:
    slopes = _slopes(curve[-12:])
    wanders = sum(a * b < 0 for a, b in pairwise(slopes)) >= 3  # as the rate of an optimizer that tunes it
    return max(map(abs, slopes if wanders else slopes[-2:]))


def _rounding(curve: Sequence[Point]) -> float:
    """How far off a ratio of two rates may be, for the digits that they are given to."""
    return TOLERANCE if all(float(f"{point.rate:.2g}") == point.rate for point in curve[-50:]) else 0.006


def _is_round(ratio: float, within: float) -> bool:
    return any(math.isclose(ratio, decay, rel_tol=min(within, TOLERANCE)) for decay in _DECAYS)


def _held_since(curve: Sequence[Point]) -> int:
    """The index from which the rate has not changed."""
    return next((n + 1 for n in reversed(range(len(curve))) if curve[n].rate != curve[-1].rate), 0)


def _on_a_plateau(curve: Sequence[Point]) -> bool:
    """In a rounded log a slow decay is flat too, but it has come down to this value by a small step."""
    start, rate = _held_since(curve), curve[-1].rate
    if start == 0 or curve[start - 1].rate < rate:
        return True
    return start < len(curve) - 1 and not is_close(curve[start - 1].rate, rate)


def _restarts(curve: Sequence[Point], point: Point) -> bool:
    top = len(curve) - 1
    while top and curve[top - 1].rate >= curve[top].rate:
        top -= 1
    cycle, gap = curve[top:], point.update - curve[-1].update
    if len({each.rate for each in cycle}) < 4 or not _at_the_bottom(cycle, gap):
        return False
    peak, rounding = max(each.rate for each in curve), _rounding(curve)
    # By its first report a new cycle has moved on, as far as the last one had by then.
    later = next((each.rate for each in cycle if each.update >= cycle[0].update + gap - 1), cycle[-1].rate)
    slack = cycle[0].rate - later if gap > 1 else 0.0
    if point.rate > peak * (1 + rounding) + slack:
        return False
    if any(not is_close(a.rate, b.rate) and b.rate < a.rate for a, b in pairwise(curve[: top + 1])):
        return True  # it has restarted before
    warms_up_again = point.rate <= curve[0].rate * (1 + TOLERANCE) < peak
    return warms_up_again or point.rate >= peak * (1 - rounding) - slack or _is_round(point.rate / peak, rounding)


def _at_the_bottom(cycle: Sequence[Point], gap: int) -> bool:
    """Whether a gradual decay ends about here: a cosine has flattened out, or a line meets its floor."""
    first, last = cycle[0], cycle[-1]
    length, reach = last.update - first.update, gap + last.update - cycle[-2].update
    held = last.update - cycle[_held_since(cycle)].update
    if last.rate > first.rate / 2 or held > max(reach, length / 20):
        return False
    fours = zip(cycle, cycle[1:], cycle[2:], cycle[3:], strict=False)
    if any(a.rate == b.rate > 1.2 * c.rate and c.rate == d.rate for a, b, c, d in fours):
        return False  # a staircase
    if cycle[(len(cycle) - 1) // 2].rate - last.rate < (first.rate - last.rate) / 3:
        return False  # a long tail, as of an inverse root, has no bottom
    start = len(cycle)
    for _ in range(3):  # back over a few values, since rounding makes single steps look flat
        start = _held_since(cycle[:start]) if start else 0
    slope, mean = -_slopes([cycle[start], last])[0], (first.rate - last.rate) / length
    to_go = reach + (last.update - cycle[start].update) / 2
    flattened = slope <= mean * min(0.9, math.pi**2 / 2 * to_go / length)
    return flattened or any(0 <= last.rate - floor * first.rate <= slope * reach for floor in _FLOORS)
