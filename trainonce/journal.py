"""An allocation's append-only record of what it did: one JSON object a line, from a single writer."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainonce.errors import DamagedRecordError
from trainonce.storage import FORMAT, Record, check_format


class Journal:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._lock = threading.Lock()
        self._torn = False

    def write(self, kind: str, **fields: Any) -> None:
        entry = {"format": FORMAT, "kind": kind, "time": round(time.time(), 3), **fields}
        line = json.dumps(entry, separators=(",", ":"), allow_nan=False).encode() + b"\n"
        with self._lock:
            if self._torn:  # a full disk cut the last line short; do not let it swallow this one
                line = b"\n" + line
            self._torn = True
            while line:
                line = line[os.write(self._descriptor, line) :]
            self._torn = False

    def sync(self) -> None:
        """Make what was written durable, and visible from other hosts."""
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


def read_journal(path: Path, offset: int = 0) -> Iterator[tuple[Record, int]]:
    """Yield each whole entry from a byte offset on, with the offset that follows it."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return
    with file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return  # still being written, or torn by a kill
            offset += len(line)
            try:
                entry = check_format(json.loads(line), path)
            except (ValueError, DamagedRecordError):
                continue
            yield entry, offset
