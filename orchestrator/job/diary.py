"""The supervisor's own writes, which must survive a full disk long enough to say that it is full."""

import errno
import logging
import os
from contextlib import suppress
from typing import Any

from trainonce.journal import Journal
from trainonce.layout import AllocationPaths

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
