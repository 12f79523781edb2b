"""What is learnt from the time that training takes: how often it saves, when it has hung, and how often it fails."""

import math
from dataclasses import dataclass

from orchestrator.model.arm import Policy
from orchestrator.model.history import History
from orchestrator.model.records import Outcome
from trainonce.chunk.pacing import Timings

_LATE = 1.1  # how much longer than the last one the next interval may be


@dataclass
class Rhythm:
    """All in seconds, on one clock."""

    update: int  # the newest that it was seen to reach
    saved: int
    since: float  # the launch; later, its first sign of training; later, the start of its newest save
    earlier_between_saves: float | None = None  # what the job before measured
    between_saves: float | None = None
    save: float | None = None
    longest_silence: float = 0.0
    _heard: float | None = None
    _updates_between: int = 0
    _has_saved: bool = False
    _guess: float = 0.0

    def note_update(self, update: int, now: float) -> float | None:
        """Return how long each update took since the last sign of progress, if there was one."""
        if update <= self.update:
            return None
        silence = now - (self.since if self._heard is None else self._heard)
        each = None if self._heard is None else silence / (update - self.update)
        self.longest_silence = max(self.longest_silence, silence)
        self.update, self._heard = update, now
        return each

    def note_training(self, now: float) -> None:
        """Start-up is over, and is no part of the time between saves."""
        self.since = now if self._heard is None else self.since

    def note_save(self, update: int, began: float, ended: float) -> None:
        self.save = ended - began
        if self._has_saved:
            self.between_saves = began - self.since
        self._guess, self._has_saved = began - self.since, True
        self.since, self._updates_between, self.saved = began, update - self.saved, update

    def next_save_done(self, last: int | None) -> float:
        """When the next checkpoint should be whole. The one at the `last` update may come early."""
        share = 1.0 if last is None else min(1.0, (last - self.saved) / max(1, self._updates_between))
        interval = self.between_saves or self.earlier_between_saves or self._guess
        return self.since + _LATE * share * interval + (self.save or 0.0)


DEFAULT_START = 3 * 3600.0
LEAST_PATIENCE = 30 * 60.0  # an evaluation may come for the first time after days of quick updates
_LONGEST_TICK = 2.0


def allowance(policy: Policy, timings: Timings, *, training: bool, hooked: bool, silence: float = 0.0) -> float:
    """`training` is false before the first update, and during whatever follows the last save.

    `silence` is the longest that a script with no hook has gone between signs of progress.
    """
    if not training:
        # A command that never attaches shows no progress, however well it is doing.
        return policy.start_within or (DEFAULT_START if hooked else math.inf)
    return policy.hang_after or max(LEAST_PATIENCE, 10 * (max(timings.update or 0.0, silence) + (timings.save or 0.0)))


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


DAY = 86400.0
NODE_FAILS_EVERY, LONGEST = 100 * DAY, 7 * DAY  # a guess, which counts as one failure seen
_LOSES_WORK = (Outcome.NODE_FAILURE, Outcome.LOST, Outcome.CRASHED, Outcome.HANG, Outcome.SUPERSEDED, Outcome.PREEMPTED)


def between_failures(history: History) -> float:
    ran, failures = 0.0, 0
    for each in history.allocations_here:
        if each.start and each.ending and each.started and each.trains:
            ran += max(0.0, each.ending.time - each.start.time)
            failures += each.ending.outcome in _LOSES_WORK and not each.ending.saved_at_stop
    guess = min(LONGEST, NODE_FAILS_EVERY / history.spec.resources.nodes)
    # After a few failures, the guess must not outweigh a cluster that preempts every hour.
    return (ran + guess / (1 + failures) ** 2) / (1 + failures)
