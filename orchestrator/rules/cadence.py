"""Learns, from the outside, how fast a script with no hook trains and how often it saves."""

from dataclasses import dataclass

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
