"""When to save, when to stop for the deadline, and when a silence is a hang. No I/O and no clock."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from trainonce.protocol import Verdict

DEFAULT_SAVE_INTERVAL = 30 * 60.0
FIRST_SAVE_AFTER = 5 * 60.0  # to learn what one costs
DEADLINE = "time_limit"
_RIVAL_EVERY = 50  # times as long as training waits for a save
_PLANNED = (DEADLINE, "cancelled")  # the stops that can wait for the end of a block
# The most of a job that the margin may take, for a timing that has been seen once, and for one that has recurred.
SHARE_IF_SEEN_ONCE, SHARE_AT_MOST = 0.1, 0.5


@dataclass(frozen=True)
class Cadence:
    every: int | None = None  # None: by the clock
    first: int | None = None
    keep: int | Literal["auto", "all"] = "auto"
    pins: tuple[int, ...] = ()
    until: int | None = None
    margin: float | None = None  # None: from measured times
    between_failures: float | None = None  # seconds, for `every: auto`
    evaluate_every: int | None = None

    def insists_on(self, update: int) -> bool:
        """Whether this very update must be saved, even inside a block."""
        return update in self.pins or (self.evaluate_every is not None and update % self.evaluate_every == 0)


@dataclass
class Timings:
    """In seconds; None until measured."""

    update: float | None = None
    save: float | None = None
    stall: float | None = None  # how long training waited for the last save


class _Durations:
    """Of one kind of step. What the job before measured counts as one more."""

    def __init__(self, earlier: float | None) -> None:
        self.latest = earlier
        self.slowest_here: float | None = None
        self.slowest = earlier or 0.0
        self.recurring = 0.0  # the longest that has been reached twice

    def add(self, seconds: float) -> None:
        self.latest, self.slowest_here = seconds, max(self.slowest_here or 0.0, seconds)
        self.recurring = max(self.recurring, min(self.slowest, seconds))
        self.slowest = max(self.slowest, seconds)


class Pacer:
    def __init__(self, cadence: Cadence, earlier: Timings | None = None) -> None:
        earlier = earlier or Timings()
        self.cadence = cadence
        self.deadline = math.inf
        self.limit = math.inf
        self.total: int | None = None
        self.block = 1  # updates that belong together, such as those on one batch of generated text
        self.stop_cause: str | None = None
        self.updates, self.saves = _Durations(earlier.update), _Durations(earlier.save)
        self._earlier_stall = earlier.stall
        self._stall: float | None = None
        self._warm = self._in_background = self._held_up = False
        self._inside_block = self._save_owed = self._urgent = self._rivalled = False
        self._busy_since = 0.0
        self._saved_at = 0.0

    @property
    def timings(self) -> Timings:
        """The slowest of this job alone, so that a timing which it has not confirmed is forgotten."""
        return Timings(self.updates.slowest_here, self.saves.slowest_here, self._stall)

    @property
    def last(self) -> int | None:
        return min((n for n in (self.cadence.until, self.total) if n is not None), default=None)

    @property
    def reserve(self) -> float:
        """For what nobody has measured, such as the exit."""
        return min(self.limit / 20, 30.0)

    def margin(self) -> float:
        """How long before the deadline the last save must be decided."""
        if self.cadence.margin is not None:
            return self.cadence.margin + (self.block - 1) * self.updates.slowest
        return self._measured_margin(self.block)

    def _measured_margin(self, ahead: int) -> float:
        updates, saves = self.updates, self.saves
        guess = min(self.limit / 20, 600.0) if saves.latest is None else 0.0  # until a save has been timed

        def needed(update: float, save: float) -> float:
            """Going on commits to so many more updates and a save, perhaps after a save that is due now."""
            return (ahead + 1) * update + 2 * save + self.reserve

        # One storage stall must not cost half of every job, so a single slow step buys only so much.
        once = min(needed(updates.slowest, guess or saves.slowest), SHARE_IF_SEEN_ONCE * self.limit)
        usual = needed(updates.recurring, guess or saves.recurring)
        return min(max(once, usual, (saves.latest or 0.0) + self.reserve), SHARE_AT_MOST * self.limit)

    def begin(self, total: int | None, now: float, block: int = 1) -> None:
        self.total, self.block = total, block
        self._warm = self._inside_block = self._save_owed = False
        self._busy_since = self._saved_at = now

    def request_stop(self, cause: str) -> None:
        self._urgent |= cause not in _PLANNED
        if self.stop_cause in (None, DEADLINE):
            self.stop_cause = cause

    def held_up(self) -> None:
        """The ranks are suspended, so the update under way says nothing about the others."""
        self._held_up = True

    def after_update(self, update: int, now: float, *, rival: bool = False) -> Verdict:
        """With `rival`, the script has just made a save of its own, and a crash must not cost more than that would."""
        first, self._warm = not self._warm, True
        seconds, self._busy_since = now - self._busy_since, now
        held_up, self._held_up = self._held_up, False
        # The first update pays for compiling and warm-up, so it is no reason to stop. It can be one to save.
        if not (first or held_up):
            self.updates.add(seconds)
        at_risk = first and now + seconds + self.margin() >= self.deadline
        self._inside_block = update % self.block != 0
        if self.last is not None and update >= self.last:
            return Verdict(save=True, last=True)
        self._rivalled |= rival
        affordable = now - self._saved_at >= _RIVAL_EVERY * (self._stall or 0.0)
        due = self._save_owed or at_risk or self._due(update, now) or (self._rivalled and affordable)
        self._save_owed = due and self._inside_block
        return Verdict(save=self.must_stop(now) or self.cadence.insists_on(update) or (due and not self._inside_block))

    def before_save(self, now: float) -> None:
        self._saved_at, self._rivalled = now, False

    def after_save(self, began: float, now: float, stall: float | None = None) -> None:
        """`stall` is how long training waited for a save in the background."""
        if stall is None:
            began = max(began, self._busy_since)  # the ranks' own clocks run on while a job is suspended
        self.saves.add(now - began)
        self._in_background |= stall is not None
        if stall is not None or not self._in_background:  # a chunk's last save is never in the background
            self._stall = now - began if stall is None else stall
        if stall is None:
            self._busy_since += now - began
            self._saved_at = now

    def interval(self) -> float:
        """Between saves by the clock: Young's and Daly's balance of their cost and the work that a failure loses."""
        stall = self._earlier_stall if self._stall is None else self._stall
        if self.cadence.between_failures is None:
            return DEFAULT_SAVE_INTERVAL
        if stall is None:
            return FIRST_SAVE_AFTER
        whole = self.saves.slowest_here or self.saves.slowest or stall
        cost = stall + (whole - stall) / 10  # a guess at how much the writing slows the updates beside it
        return max(math.sqrt(2 * cost * self.cadence.between_failures) - cost, 2 * whole)

    def must_stop(self, now: float) -> bool:
        """Inside a block, only if there is no time left to finish it."""
        if now + (self._measured_margin(1) if self._inside_block else self.margin()) >= self.deadline:
            self.request_stop(DEADLINE)
            self._urgent |= self._inside_block
        return self.stop_cause is not None and (self._urgent or not self._inside_block)

    def _due(self, update: int, now: float) -> bool:
        cadence = self.cadence
        if update == cadence.first:
            return True
        if cadence.every is None:
            return now - self._saved_at >= self.interval()
        return update % cadence.every == 0


DEFAULT_START = 3 * 3600.0
LEAST_PATIENCE = 30 * 60.0  # an evaluation may come for the first time after days of quick updates
_LONGEST_TICK = 2.0


@dataclass(frozen=True)
class Patience:
    """How long nothing may move, in seconds. None: from measured times."""

    start_within: float | None = None
    hang_after: float | None = None

    def allowance(self, timings: Timings, *, training: bool, shows_progress: bool, silence: float = 0.0) -> float:
        """`training` is false before the first update, and during whatever follows the last save.

        `silence` is the longest that a script with no hook has gone between signs of progress.
        """
        if not training:
            return self.start_within or (DEFAULT_START if shows_progress else math.inf)
        slowest = max(timings.update or 0.0, silence) + (timings.save or 0.0)
        return self.hang_after or max(LEAST_PATIENCE, 10 * slowest)


@dataclass(frozen=True)
class Hang:
    seconds: float
    after: int | None  # the update; None at start-up
    training: bool


class Stopwatch:
    """Measures the time without progress during which the command was free to make some."""

    def __init__(self, now: float) -> None:
        self._progress: object = None
        self._last = now
        self._idle = 0.0

    def read(self, progress: object, now: float, *, suspended: bool) -> float:
        # A long gap between readings means that we were frozen too, as in a job that Slurm suspends.
        elapsed, self._last = min(now - self._last, _LONGEST_TICK), now
        if progress != self._progress:
            self._progress, self._idle = progress, 0.0
        elif not suspended:
            self._idle += elapsed
        return self._idle
