"""Time, behind an interface so that the protocols can run on a simulated clock."""

import threading
import time
from datetime import datetime


class Clock:
    def now(self) -> float:
        """Seconds since the epoch. For records and patience only: safety never compares hosts' clocks."""
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class _Awake:
    """The monotonic clock, less the time for which this process was frozen.

    Slurm does not count a suspension against a job's limit, and it says nothing of how long an update takes.
    """

    _TICK, _LONGEST_GAP = 0.25, 2.0

    def __init__(self) -> None:
        self.frozen = 0.0  # seconds so far
        self._read_at: float | None = None
        self._lock = threading.Lock()

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            if self._read_at is not None:
                gap, self._read_at = now - self._read_at, now
                self.frozen += gap if gap > self._LONGEST_GAP else 0.0
            return now - self.frozen

    def watch(self) -> None:
        """Until this is called, no freeze is noticed."""

        def tick() -> None:
            while True:
                time.sleep(self._TICK)
                self()

        self._read_at = time.monotonic()
        threading.Thread(target=tick, name="awake", daemon=True).start()


awake = _Awake()


def format_age(moment: datetime) -> str:
    """How long ago that was, roughly."""
    seconds = max(1.0, time.time() - moment.timestamp())
    units = ((2 * 86400, 86400, "d"), (2 * 3600, 3600, "h"), (120, 60, "m"), (0, 1, "s"))
    return next(f"{round(seconds / size)}{unit}" for least, size, unit in units if seconds >= least)
