"""Time, behind an interface so that the protocols can run on a simulated clock."""

import time


class Clock:
    def now(self) -> float:
        """Seconds since the epoch. For records and patience only: safety never compares hosts' clocks."""
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
