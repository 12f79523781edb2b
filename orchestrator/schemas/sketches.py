"""An arm's metric in brief, which is all that a comparison needs of it."""

from typing import Any, NamedTuple


class ArmVersion(NamedTuple):
    """An arm as it stands. SQLite gives a deleted arm's id out again."""

    id: int
    created_at: float
    version: int


class Figures(NamedTuple):
    last: Any
    low: float | None
    low_at: int | None
    high: float | None
    high_at: int | None


class Outline(NamedTuple):
    """A point for each stretch of `stride` updates that has a value. Strides are powers of two, so any two align."""

    stride: int
    updates: list[int]  # that of its one value, or else its middle
    means: list[float | None]  # None if a value is not finite
    sizes: list[int]
    origin: tuple[int, float] | None  # of a branch: its parent's last value up to there


class Tracing(NamedTuple):
    """Of one metric of a group's arms."""

    outlines: list[Outline]
    evaluated: list[int]  # the updates whose evaluations have completed
