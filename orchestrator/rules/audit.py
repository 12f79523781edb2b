"""The boundary audit: whether a job's first updates follow from where it began, in loss and in learning rate.

Nothing tells us the schedule, so a rate is held against what the curve has done so far, and against the two
jumps that schedules make on purpose: a step down, and a warm restart from the bottom of a decay.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from trainonce.chunk.account import AuditFinding, Reading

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
    halfway = next(each for each in reversed(cycle) if each.update <= first.update + length / 2)
    if halfway.rate - last.rate < (first.rate - last.rate) / 3:
        return False  # a long tail, as of an inverse root, has no bottom
    start = len(cycle)
    for _ in range(3):  # back over a few values, since rounding makes single steps look flat
        start = _held_since(cycle[:start]) if start else 0
    slope, mean = -_slopes([cycle[start], last])[0], (first.rate - last.rate) / length
    to_go = reach + (last.update - cycle[start].update) / 2
    flattened = slope <= mean * min(0.9, math.pi**2 / 2 * to_go / length)
    return flattened or any(0 <= last.rate - floor * first.rate <= slope * reach for floor in _FLOORS)


REPORTS = 5  # how many are checked
_RECENT_LOSSES = 20
_QUIET_AT_FIRST = 5  # updates that a script may leave out of its log while it settles


class Audit:
    def __init__(
        self,
        resumed_from: int,
        curve: Mapping[int, Reading],
        *,
        lengthened: bool = False,
        slack: int = 0,
        turns: bool = False,
    ) -> None:
        """`curve` is what earlier allocations reported, updates that are now being redone included.

        A run that was `lengthened` after its end has a new schedule, so its rate may jump. The checkpoint may be
        up to `slack` updates further than its number says. Where it `turns`, as a branch does, only the numbers of
        the updates need follow from what came before.
        """
        curve = {update: Reading() for update in curve if update <= resumed_from} if turns else curve
        self._turns = turns
        self._slack = slack
        self._lengthened = lengthened
        self._earlier = sorted(curve)
        self._follows = False  # the first report is known to
        before = sorted((update, row) for update, row in curve.items() if update <= resumed_from)
        self._resumed_from = resumed_from
        self._reported = [update for update, _ in before]
        self._rates = [Point(update, row.lr) for update, row in before if row.lr is not None]
        self._losses = [row.loss for _, row in before if row.loss is not None][-_RECENT_LOSSES:]
        self._redone = {update: row.lr for update, row in curve.items() if update > resumed_from}
        self._known = len(self._rates)
        self._seen: list[int] = []
        self._stepped_down: tuple[Point, Point] | None = None
        self._jumped = False
        self._mismatched = False

    @property
    def over(self) -> bool:
        return self._mismatched or len(self._seen) >= REPORTS

    @property
    def undecided(self) -> bool:
        """Whether a report that has passed may yet turn out to be wrong."""
        return not self.over and (self._stepped_down is not None or bool(self._seen and not self._follows))

    def check(self, update: int, row: Reading) -> list[AuditFinding]:
        """An update may be reported in several parts."""
        if update <= self._resumed_from or self._mismatched or (self.over and update not in self._seen):
            return []
        findings = []
        if update not in self._seen:
            self._seen.append(update)
            findings.append(self._check_number(at_the_end=False))
        if self._resumed_from and row.lr is not None and not (self._rates and self._rates[-1].update >= update):
            findings.append(None if row.planned or self._turns else self._check_rate(Point(update, row.lr)))
            self._stepped_down = None if row.planned else self._stepped_down
            self._rates.append(Point(update, row.lr))
        if row.loss is not None:
            findings.append(self._check_loss(update, row.loss))
        self._mismatched = any(finding and finding.severity == "mismatch" for finding in findings)
        return [finding for finding in findings if finding]

    def conclude(self) -> list[AuditFinding]:
        """For when no more reports will come."""
        finding = self._check_number(at_the_end=True) if self._seen and not self._mismatched else None
        self._mismatched |= finding is not None
        return [finding] if finding else []

    def summary(self) -> str | None:
        """What was checked and found right."""
        if not (self._seen and self._resumed_from) or self._mismatched:
            return None
        said = f"Boundary check passed: update {self._seen[0]} followed checkpoint {self._resumed_from}"
        if self._turns:
            return f"{said}. The schedule and the data may change here, so the rate and the loss were not checked."
        if self._known < 2 or len(self._rates) == self._known:
            return f"{said}. The learning rate was not checked, as too few were reported."
        before, after = self._rates[self._known - 1 : self._known + 1]
        return f"{said}, and the learning rate went from {_show(before.rate)} to {_show(after.rate)}."

    def _check_number(self, *, at_the_end: bool) -> AuditFinding | None:
        """How often the script reports shows in the curve before, or else in this job's own reports."""
        first, known = self._seen[0], len(self._reported) > 2
        self._follows |= first <= self._resumed_from + 1 + self._slack
        reports = self._reported[-50:] if known else self._seen if len(self._seen) > 1 else self._earlier[-50:]
        if self._follows or len(reports) < 2 or not (known or at_the_end or len(self._seen) > 2):
            return None
        gaps = [b - a for a, b in pairwise(reports)]
        # A script may log by the clock, or keep quiet about the first updates of every start.
        usual = max(*gaps, *self._reported[:1], 0) * (1 if len(set(gaps)) == 1 else 3)
        if first - self._resumed_from - self._slack <= usual + (0 if known else _QUIET_AT_FIRST):
            self._follows = True
            return None
        if self._resumed_from:
            said = f"The first update reported after checkpoint {self._resumed_from} is {first}, so some were skipped."
        else:
            said = (
                f"The job had no checkpoint to resume from, yet the first update that the script reported is {first}. "
                "So it loaded one by itself, perhaps another arm's. Make it save below {{output}}, where "
                "checkpoints.path looks; `submit --from` continues a run from elsewhere."
            )
        return AuditFinding("mismatch", said)

    def _check_rate(self, point: Point) -> AuditFinding | None:
        earlier = self._redone.get(point.update)
        if earlier is not None and is_close(earlier, point.rate):
            return None
        if self._stepped_down:
            before, low = self._stepped_down
            if point.rate > self._rates[-1].rate * (1 + TOLERANCE / 5) or point.rate == 0 == low.rate:
                return _broken(before, low, " It then rose again, as in a new warm-up." if point.rate else "")
        move = classify(self._rates, point)
        if move is Move.SMOOTH:
            return None
        last = self._rates[-1]
        if self._lengthened and len(self._rates) == self._known:
            self._rates, self._known = [], 0
            return AuditFinding("warning", f"{_change(last, point)} The run was lengthened, and so is its schedule.")
        if earlier is not None:
            return _broken(last, point, f" When that update was first trained, it used {_show(earlier)}.")
        if move is Move.BREAK:
            return _broken(last, point)
        self._stepped_down = (last, point) if move is Move.STEP_DOWN else None
        kind = "a planned decay" if move is Move.STEP_DOWN else "a warm restart"
        return AuditFinding("note", f"{_change(last, point)} That is taken for {kind}.")

    def _check_loss(self, update: int, loss: float) -> AuditFinding | None:
        if self._jumped or len(self._losses) < 5:
            return None
        usual = statistics.median(self._losses[-5:])
        noise = statistics.median(abs(b - a) for a, b in pairwise(self._losses))
        if loss <= max(self._losses[-10:]) + max(6 * noise, abs(usual) / 5):
            return None
        self._jumped = True
        return AuditFinding(
            "warning",
            f"The loss jumped after the resume from update {self._resumed_from}: it was about {usual:.4g}, "
            f"and is {loss:.4g} at update {update}.",
        )


def _broken(before: Point, after: Point, detail: str = "") -> AuditFinding:
    return AuditFinding("mismatch", f"{_change(before, after)}{detail}", before.update)


def _change(before: Point, after: Point) -> str:
    return (
        f"After the resume the learning rate went from {_show(before.rate)} at update {before.update} "
        f"to {_show(after.rate)} at update {after.update}."
    )


def _show(rate: float) -> str:
    return f"{rate:.2e}" if rate else "0"
