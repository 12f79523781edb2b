"""Carries a process's output to its log, and picks out the lines that `watch` asks for.

It comes through a pipe, as under srun, so that a script does not die of printing while storage fails.
"""

import os
import re
import select
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.rules.diagnosis import plain
from trainonce.storage import Appender

_LONGEST_LINE = 8192
_BLOCK = 1 << 20


class Lines:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._rest = b""

    def matching(self, block: bytes) -> list[str]:
        *whole, rest = re.split(rb"[\r\n]", self._rest + block)  # a progress bar ends its lines with \r
        self._rest = rest[:_LONGEST_LINE]
        lines = (plain(line[:_LONGEST_LINE].decode(errors="replace")) for line in whole)
        return [line for line in lines if any(pattern.search(line) for pattern in self._patterns)]


class LogPipe:
    def __init__(self, log: Path, patience: float) -> None:
        self._pipe, self.descriptor = os.pipe()
        os.set_blocking(self._pipe, False)
        self._log = Appender(log, patience)
        self._lock = threading.Lock()
        self._lines: Lines | None = None
        self._matches: list[str] = []
        threading.Thread(target=self._carry, name="output", daemon=True).start()

    def watch(self, patterns: Sequence[str]) -> None:
        """From here on, after what the set-up and the gate have said."""
        self._take()
        self._lines = Lines(patterns) if patterns else None

    def matches(self, *, last: bool = False) -> list[str]:
        """Of all that was printed by now. With `last`, a line counts even without its end, and the log is whole."""
        if self._lines is None and not last:
            return []
        self._take()
        with self._lock:
            matches, self._matches = self._matches, []
            matches += self._lines.matching(b"\n") if last and self._lines else []
        if last:
            with suppress(OSError):
                self._log.sync()
        return matches

    def _carry(self) -> None:
        while select.select([self._pipe], [], []):
            self._take()

    def _take(self) -> None:
        with self._lock, suppress(OSError):  # nothing is there, or the log has no room for it
            block = os.read(self._pipe, _BLOCK)  # a pipe holds no more
            self._matches += self._lines.matching(block) if self._lines else []
            self._log.write(block)
