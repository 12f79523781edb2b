"""Which of several clusters an arm should wait on. All times are seconds."""

from collections.abc import Mapping

ALIKE = 60.0  # starts that differ by less are the same to a scheduler's estimate
LEAST_GAIN = 900.0
SETTLING = 3600.0  # after a move, so that two wavering estimates do not send an arm back and forth
OVERHEAD = 30.0  # of a move, besides the copy


def first_to_start(starts: Mapping[str, float | None]) -> str:
    """Of those that start alike, or that give no estimate, the one that is listed first."""
    known = {name: seconds for name, seconds in starts.items() if seconds is not None}
    return next((name for name in known if known[name] <= min(known.values()) + ALIKE), next(iter(starts)))


def wait_ahead(starts_in: float | None, waited: float) -> float:
    """With no estimate, a job is expected to wait as long again as it has."""
    return waited if starts_in is None else starts_in


def may_move(ahead: float, since_arrival: float | None) -> bool:
    return ahead > LEAST_GAIN and (since_arrival is None or since_arrival > SETTLING)


def much_sooner(ahead: float, starts: Mapping[str, float | None], copying: Mapping[str, float]) -> str | None:
    """The cluster to move to, if any. The arm loses its place in the queue, so its wait must at least be halved."""
    after = {name: OVERHEAD + copying[name] + start for name, start in starts.items() if start is not None}
    best = min(after, key=after.__getitem__, default=None)
    return best if best and ahead - after[best] >= max(LEAST_GAIN, ahead / 2) else None
