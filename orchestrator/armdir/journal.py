"""An allocation's append-only record of what it did: one JSON object a line, from a single writer."""

from __future__ import annotations

import errno
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.model.paths import AllocationPaths
from trainonce.errors import DamagedRecordError, TrainonceError
from trainonce.storage import FORMAT, Record, check_format

MAX_LINE = 1 << 20
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_NEWLINE = ord("\n")
_CHECKPOINT = {"update": int, "path": str, "size": int}
_FIELDS: dict[str, dict[str, type]] = {
    "saved": _CHECKPOINT,
    "resumed": _CHECKPOINT,
    "pruned": {"update": int},
    "distrusted": {"update": int},
    "training": {"contract": dict},
    "rejected": {"update": int, "path": str, "was": str, "problems": list},
}


class Journal:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._lock = threading.Lock()
        self._torn = False

    def write(self, kind: str, **fields: Any) -> None:
        entry = {"format": FORMAT, "kind": kind, "time": round(time.time(), 3), **fields}
        line = _encode(entry).encode() + b"\n"
        if len(line) > MAX_LINE:
            raise TrainonceError(f"One {kind} may take {MAX_LINE >> 20} MB of the journal. Report fewer values.")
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


def read_journal(
    path: Path, offset: int = 0, parse: Callable[[bytes], Any] = json.loads
) -> Iterator[tuple[Record, int]]:
    """Yield each whole entry from a byte offset on, with the offset that follows it. Damaged lines are passed over."""
    try:
        file = path.open("rb", buffering=1 << 16)
    except FileNotFoundError:
        return
    with file:
        file.seek(offset)
        for line in iter(partial(file.readline, MAX_LINE), b""):
            offset += len(line)
            if line[-1] != _NEWLINE:
                if len(line) < MAX_LINE:
                    return  # still being written, or torn by a kill
                continue  # such as the zeros that a crashed host leaves
            try:
                entry = check_format(parse(line), path)
                if entry["kind"] == "update":  # nearly all are
                    whole = type(entry["update"]) is int and type(entry["metrics"]) is dict
                else:
                    whole = all(type(entry[name]) is kind for name, kind in _FIELDS.get(entry["kind"], {}).items())
                whole = whole and type(entry["time"]) in (float, int)
            except (ValueError, KeyError, TypeError, RecursionError, DamagedRecordError):
                continue
            if whole:
                yield entry, offset


log = logging.getLogger(__name__)
_RESERVE_BYTES = 256 * 1024


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


class Diary:
    def __init__(self, paths: AllocationPaths) -> None:
        self.disk_full: str | None = None
        self._journal = Journal(paths.journal)
        self._reserve = paths.folder / ".reserve"
        self._probe = paths.folder / ".probe"

    def record(self, kind: str, message: str | None = None, **fields: Any) -> None:
        """Entries with a message go to the supervisor's log as well, and become the arm's events."""
        try:
            if message is None:
                self._journal.write(kind, **fields)
                return
            log.info("%s", message)
            self._journal.write(kind, message=message, **fields)
            self._journal.sync()
        except OSError as error:
            self.note(error)

    def sync(self) -> None:
        try:
            self._journal.sync()
        except OSError as error:
            self.note(error)

    def note(self, error: OSError) -> None:
        if not is_full(error):
            raise error
        self.disk_full = error.strerror

    def reserve_room(self) -> None:
        """Set aside enough for the outcome and the request that stop the arm."""
        with suppress(OSError):
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # a file system may compress zeros away

    def release_room(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def probe(self) -> None:
        """When torch cannot write a checkpoint it often does not say why, so try a write of our own."""
        try:
            with self._probe.open("wb", buffering=0) as file:
                for _ in range(2):  # a write that only partly fits is no error
                    file.write(os.urandom(_RESERVE_BYTES))
                os.fsync(file.fileno())
        except OSError as error:
            self.disk_full = error.strerror if is_full(error) else self.disk_full
        finally:
            self._probe.unlink(missing_ok=True)
