"""The boundary audit: whether a job's first updates follow from where it began. No I/O."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from trainonce import rates
from trainonce.rates import Move, Point

REPORTS = 5  # how many are checked
_RECENT_LOSSES = 20
_QUIET_AT_FIRST = 5  # updates that a script may leave out of its log while it settles


class Row(NamedTuple):
    loss: float | None = None
    lr: float | None = None


@dataclass(frozen=True)
class Finding:
    severity: Literal["note", "warning", "mismatch"]
    message: str
    good_until: int = 0  # of a mismatch: the last update that was seen to be right


class Audit:
    def __init__(self, resumed_from: int, curve: Mapping[int, Row], *, lengthened: bool = False) -> None:
        """`curve` is what earlier allocations reported, updates that are now being redone included.

        A run that was `lengthened` after its end has a new schedule, so its rate may jump.
        """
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

    @classmethod
    def none(cls) -> Audit:
        """One that checks nothing."""
        audit = cls(0, {})
        audit._mismatched = True
        return audit

    @property
    def over(self) -> bool:
        return self._mismatched or len(self._seen) >= REPORTS

    @property
    def undecided(self) -> bool:
        """Whether a report that has passed may yet turn out to be wrong."""
        return not self.over and (self._stepped_down is not None or bool(self._seen and not self._follows))

    def check(self, update: int, row: Row) -> list[Finding]:
        """An update may be reported in several parts."""
        if update <= self._resumed_from or self._mismatched or (self.over and update not in self._seen):
            return []
        findings = []
        if update not in self._seen:
            self._seen.append(update)
            findings.append(self._check_number(at_the_end=False))
        if self._resumed_from and row.lr is not None and not (self._rates and self._rates[-1].update >= update):
            findings.append(self._check_rate(Point(update, row.lr)))
            self._rates.append(Point(update, row.lr))
        if row.loss is not None:
            findings.append(self._check_loss(update, row.loss))
        self._mismatched = any(finding and finding.severity == "mismatch" for finding in findings)
        return [finding for finding in findings if finding]

    def conclude(self) -> list[Finding]:
        """For when no more reports will come."""
        finding = self._check_number(at_the_end=True) if self._seen and not self._mismatched else None
        self._mismatched |= finding is not None
        return [finding] if finding else []

    def summary(self) -> str | None:
        """What was checked and found right."""
        if not (self._seen and self._resumed_from) or self._mismatched:
            return None
        said = f"Boundary check passed: update {self._seen[0]} followed checkpoint {self._resumed_from}"
        if self._known < 2 or len(self._rates) == self._known:
            return f"{said}. The learning rate was not checked, as too few were reported."
        before, after = self._rates[self._known - 1 : self._known + 1]
        return f"{said}, and the learning rate went from {_show(before.rate)} to {_show(after.rate)}."

    def _check_number(self, *, at_the_end: bool) -> Finding | None:
        """How often the script reports shows in the curve before, or else in this job's own reports."""
        first, known = self._seen[0], len(self._reported) > 2
        self._follows |= first == self._resumed_from + 1
        reports = self._reported[-50:] if known else self._seen if len(self._seen) > 1 else self._earlier[-50:]
        if self._follows or len(reports) < 2 or not (known or at_the_end or len(self._seen) > 2):
            return None
        gaps = [b - a for a, b in pairwise(reports)]
        # A script may log by the clock, or keep quiet about the first updates of every start.
        usual = max(*gaps, *self._reported[:1], 0) * (1 if len(set(gaps)) == 1 else 3)
        if first - self._resumed_from <= usual + (0 if known else _QUIET_AT_FIRST):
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
        return Finding("mismatch", said)

    def _check_rate(self, point: Point) -> Finding | None:
        earlier = self._redone.get(point.update)
        if earlier is not None and rates.is_close(earlier, point.rate):
            return None
        if self._stepped_down:
            before, low = self._stepped_down
            if point.rate > self._rates[-1].rate * (1 + rates.TOLERANCE / 5) or point.rate == 0 == low.rate:
                return _broken(before, low, " It then rose again, as in a new warm-up." if point.rate else "")
        move = rates.classify(self._rates, point)
        if move is Move.SMOOTH:
            return None
        last = self._rates[-1]
        if self._lengthened and len(self._rates) == self._known:
            self._rates, self._known = [], 0
            return Finding("warning", f"{_change(last, point)} The run was lengthened, and so is its schedule.")
        if earlier is not None:
            return _broken(last, point, f" When that update was first trained, it used {_show(earlier)}.")
        if move is Move.BREAK:
            return _broken(last, point)
        self._stepped_down = (last, point) if move is Move.STEP_DOWN else None
        kind = "a planned decay" if move is Move.STEP_DOWN else "a warm restart"
        return Finding("note", f"{_change(last, point)} That is taken for {kind}.")

    def _check_loss(self, update: int, loss: float) -> Finding | None:
        if self._jumped or len(self._losses) < 5:
            return None
        usual = statistics.median(self._losses[-5:])
        noise = statistics.median(abs(b - a) for a, b in pairwise(self._losses))
        if loss <= max(self._losses[-10:]) + max(6 * noise, abs(usual) / 5):
            return None
        self._jumped = True
        return Finding(
            "warning",
            f"The loss jumped after the resume from update {self._resumed_from}: it was about {usual:.4g}, "
            f"and is {loss:.4g} at update {update}.",
        )


def _broken(before: Point, after: Point, detail: str = "") -> Finding:
    return Finding("mismatch", f"{_change(before, after)}{detail}", before.update)


def _change(before: Point, after: Point) -> str:
    return (
        f"After the resume the learning rate went from {_show(before.rate)} at update {before.update} "
        f"to {_show(after.rate)} at update {after.update}."
    )


def _show(rate: float) -> str:
    return f"{rate:.2e}" if rate else "0"
