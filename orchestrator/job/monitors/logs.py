"""Makes events of the lines of a script's log that match `watch`."""

import math
import re

from orchestrator.model.arm import ArmSpec
from trainonce.chunk.events import LoggedFailure, LoggedUpdate
from trainonce.link import to_wire

_SHOWN = 300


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
