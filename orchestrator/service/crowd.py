"""Keeps many readers of one service from each doing the reconciler's work, and waiting for each other to."""

import threading
from collections.abc import Callable

from orchestrator.clock import Clock

_QUIET = 1.0  # seconds


class Crowd:
    """A lone reader has the arms brought up to date first.

    Once two overlap, all get what the background pass has indexed, until there is a quiet moment.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._turn = threading.Lock()
        self._until = -float("inf")

    def unless_crowded(self, refresh: Callable[[], object]) -> None:
        if self._clock.monotonic() < self._until or not self._turn.acquire(blocking=False):
            self._until = self._clock.monotonic() + _QUIET
            return
        try:
            refresh()
        finally:
            self._turn.release()
