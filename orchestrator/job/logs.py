"""Finding the line of a log that says why a command failed."""

import os
import re
from pathlib import Path

_TAIL_BYTES = 64 * 1024
_MAX_LENGTH = 300
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0e-\x1f]")
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]:\s*)?([\w.]*(?:Error|Exception|Exit)\b.*)")
# torchrun's report, and the complaints of ranks that lost a peer, come last and say nothing of the cause.
_AFTERMATH = re.compile(r"ChildFailedError|Connection (closed|reset) by peer|ended before it had saved")


def decisive_line(log: Path) -> str:
    """A sentence to append to the report of a failure, or nothing."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = _CONTROL.sub("", file.read().decode(errors="replace"))
    except OSError:
        return ""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    errors = [match[1] for line in lines if (match := _EXCEPTION.match(line)) and not _AFTERMATH.search(line)]
    return f" Its log says: {(errors or lines)[-1][:_MAX_LENGTH]}" if lines else ""
