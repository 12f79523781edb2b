"""Follows the logs of one node, and picks out the lines that `watch` asks for."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.rules.diagnosis import plain

_LONGEST_LINE = 8192
_BLOCK = 1 << 20


class Tail:
    def __init__(self, log: Path, patterns: Sequence[str]) -> None:
        """Starts at the log's present end, after what the set-up and the gate have said."""
        self._log = log
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._offset = log.stat().st_size if log.exists() else 0
        self._rest = b""

    def matches(self, *, last: bool = False) -> list[str]:
        """With `last`, a line counts even without its end."""
        lines = (plain(line[:_LONGEST_LINE].decode(errors="replace")) for line in self._lines(last))
        return [line for line in lines if any(pattern.search(line) for pattern in self._patterns)]

    def _lines(self, last: bool) -> Iterator[bytes]:
        if not self._log.exists():
            return
        with self._log.open("rb") as file:
            file.seek(self._offset)
            while block := file.read(_BLOCK):
                self._offset += len(block)
                *lines, rest = re.split(rb"[\r\n]", self._rest + block)  # a progress bar ends its lines with \r
                self._rest = rest[:_LONGEST_LINE]
                yield from lines
                if len(block) < _BLOCK:
                    break
        if last:
            yield self._rest
            self._rest = b""
