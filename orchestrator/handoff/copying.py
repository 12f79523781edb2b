"""Copying and rewriting files of any size in flat memory."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from orchestrator.progress import Progress

BLOCK = 1 << 20
REACH = 1 << 14  # how far a pattern may look, on either side


class CopyMeter:
    def __init__(self, progress: Progress, what: str, total: int) -> None:
        self._progress, self._what, self._total, self._done = progress, what, total, 0
        progress(what, 0, total)

    def __call__(self, block: bytes) -> None:
        self._done = min(self._total, self._done + len(block))
        self._progress(self._what, self._done, self._total)


def copy(source: Path, target: Path, *watchers: Callable[[bytes], None]) -> str:
    """Return the SHA-256. What an earlier run has copied is compared, and not written again."""
    target.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with source.open("rb") as original, target.open("a+b") as file:
        if file.tell() > os.fstat(original.fileno()).st_size:
            file.truncate(0)
        file.seek(0)
        while block := original.read(BLOCK):
            if file.read(len(block)) != block:
                file.truncate(original.tell() - len(block))
                file.write(block)
                file.flush()
            for watch in (digest.update, *watchers):
                watch(block)
        os.fsync(file.fileno())
    return digest.hexdigest()


def link(source: Path, target: Path, *watchers: Callable[[bytes], None]) -> str:
    """As `copy`, for a file that nobody will write to. On one file system it takes neither space nor a write."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    with suppress(OSError):
        os.link(source, target)
    if not target.exists():
        return copy(source, target, *watchers)
    digest = hashlib.sha256()
    with target.open("rb") as file:
        while block := file.read(BLOCK):
            for watch in (digest.update, *watchers):
                watch(block)
        os.fsync(file.fileno())
    return digest.hexdigest()


def write(target: Path, blocks: Iterable[bytes]) -> str:
    """Return the SHA-256."""
    target.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with target.open("wb") as file:
        for block in blocks:
            digest.update(block)
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def split(file: BinaryIO, pattern: re.Pattern[bytes]) -> Iterator[tuple[bytes, re.Match[bytes] | None]]:
    """The whole file, as stretches of plain text that may each be followed by a match. Lines may have any length."""
    buffer, start = b"", 0
    while True:
        buffer += (block := file.read(BLOCK))
        settled = len(buffer) - (REACH if block else 0)
        for match in pattern.finditer(buffer, start):
            if match.start() >= settled:
                break
            yield buffer[start : match.start()], match
            start = match.end()
        if settled > start:
            yield buffer[start:settled], None
            start = settled
        if not block:
            return
        buffer, start = buffer[max(0, start - REACH) :], min(start, REACH)


def substitute(
    source: Path, pattern: re.Pattern[bytes], replace: Callable[[re.Match[bytes]], bytes]
) -> Iterator[bytes]:
    with source.open("rb") as file:
        for plain, match in split(file, pattern):
            yield plain + replace(match) if match else plain


def is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" not in file.read(BLOCK)


def size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
