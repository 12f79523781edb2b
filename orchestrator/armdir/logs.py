"""Reading the logs of an allocation: how they end, and what the lines that match `watch` say."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.model.arm import ArmSpec
from orchestrator.rules.diagnosis import plain
from trainonce.chunk.events import LoggedFailure, LoggedUpdate
from trainonce.link import to_wire

_LONGEST_LINE = 8192
_SHOWN = 300


def tail(log: Path, size: int = 256 * 1024) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def last_words(log: Path) -> str:
    return tail(log, 500).replace("\0", "").strip().rpartition("\n")[2]


def watched_in(log: Path, spec: ArmSpec) -> Iterator[LoggedFailure | LoggedUpdate]:
    if spec.watch.fail or spec.watch.update:
        with suppress(FileNotFoundError), log.open(encoding="utf-8", errors="replace") as file:
            lines = iter(partial(file.readline, _LONGEST_LINE), "")
            yield from filter(None, (read_line(spec, plain(line.rstrip("\n")), 0.0) for line in lines))


def read_line(spec: ArmSpec, line: str, now: float) -> LoggedFailure | LoggedUpdate | None:
    if spec.watch.fail and re.search(spec.watch.fail, line):
        return LoggedFailure(line.strip()[:_SHOWN])
    match = re.search(spec.watch.update, line) if spec.watch.update else None
    numbers = {name: _number(text) for name, text in match.groupdict().items()} if match else {}
    update = numbers.pop("update", None) or math.nan
    if not 0 < update < 2**53:
        return None
    return LoggedUpdate(
        int(update), {name: to_wire(value) for name, value in numbers.items() if value is not None}, now
    )


def _number(text: str | None) -> float | None:
    try:
        return float((text or "").strip().rstrip(",;|").replace(",", ""))
    except ValueError:
        return None
