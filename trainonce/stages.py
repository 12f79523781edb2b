"""The arithmetic of the built-in trainer's data, which `submit` and the trainer must agree on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

WIDTHS = {"uint8": 1, "uint16": 2, "uint32": 4}


@dataclass(frozen=True)
class Stage:
    """An epoch ends with its last sample, so its last update may have a smaller batch."""

    number: int  # from 1
    start: int
    end: int  # the last update that the schedule gives it
    samples: int
    batch: int  # the global one
    epochs: float  # that are allowed
    skip: Sequence[
        Sequence[int]
    ] = ()  # the first and last batch of each range, by the updates that would have had them

    @property
    def per_epoch(self) -> int:
        return -(-self.samples // self.batch)

    def updates_in(self, epochs: float) -> int:
        return math.ceil(round(epochs * self.per_epoch, 6))

    def place(self, update: int) -> tuple[int, int]:
        """The epoch, and the batch within it, both from 0."""
        return divmod(batch_for(update, self.skip) - self.start, self.per_epoch)

    def used(self, update: int) -> int:
        """Samples, up to and with that update."""
        epochs, batches = divmod(max(0, batch_for(min(update, self.end), self.skip) - self.start + 1), self.per_epoch)
        return epochs * self.samples + batches * self.batch

    def shortage(self, until: int) -> str | None:
        last = min(until, self.end)
        needed, allowed = batch_for(last, self.skip) - self.start + 1, self.updates_in(self.epochs)
        if needed <= allowed:
            return None
        supplied = max(self.start - 1, last - needed + allowed)
        epochs = math.ceil(needed / self.per_epoch * 100) / 100
        return (
            f"The data of stage {self.number} would run out after update {supplied}: "
            f"{self.samples:,} samples at a global batch of {self.batch} make {self.per_epoch:,} updates an epoch, and "
            f"updates {self.start} to {last} need {epochs:g} epochs. Add data, "
            "stop sooner, or allow "
            f"the repeat with `trainer.epochs: {math.ceil(epochs)}`."
        )


def batch_for(update: int, skip: Sequence[Sequence[int]]) -> int:
    """The update that would have had its batch, if none were skipped."""
    number, passed = update, 0
    for first, last in sorted(map(tuple, skip)):
        first = max(first, passed + 1)  # ranges may overlap
        if first <= min(number, last):
            number, passed = number + last - first + 1, last
    return number


def plan_stages(
    starts: Sequence[int],
    samples: Sequence[int],
    epochs: Sequence[float],
    batch: int,
    updates: int,
    skips: Sequence[Sequence[Sequence[int]]] = (),
) -> list[Stage]:
    ends, skips = [*(start - 1 for start in starts[1:]), updates], skips or [()] * len(starts)
    return [Stage(n + 1, starts[n], ends[n], samples[n], batch, epochs[n], skips[n]) for n in range(len(starts))]


def is_records(path: str) -> bool:
    return path.lower().endswith((".jsonl", ".ndjson", ".json"))


def count_windows(path: str, dtype: str, context: int) -> int:
    """Each has `context` tokens and the one after."""
    return max(0, (Path(path).stat().st_size // WIDTHS[dtype] - 1) // context)


def records_in(path: str) -> Iterator[tuple[int, int, bytes]]:
    """The line number, offset and text of each line that is not blank."""
    offset = 0
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if text := line.removeprefix(b"\xef\xbb\xbf").strip():
                yield number, offset, text
            offset += len(line)
