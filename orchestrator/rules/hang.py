"""How long a command may go without progress."""

import math

from orchestrator.spec.models import Policy
from trainonce.pacing import Timings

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
