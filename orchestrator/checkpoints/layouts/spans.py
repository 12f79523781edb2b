"""A run of bytes in a file, and reading it in flat memory."""

import errno
import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainonce.errors import TrainonceError

BLOCK = 1 << 20


class DamageError(TrainonceError):
    """A file is not what its format demands. The message goes on from the file's name: "is cut short"."""


class UncheckedError(DamageError):
    """A file cannot be looked into: it is too large, or too new. That is no sign of damage."""


@dataclass(frozen=True, slots=True)
class ByteSpan:
    path: Path
    start: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> Self:
        return cls(path, 0, path.stat().st_size)

    @property
    def end(self) -> int:
        return self.start + self.size

    def part(self, offset: int, size: int) -> "ByteSpan":
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DamageError(f"is cut short: it has {self.size} bytes, and its contents need {offset + size}")
        return ByteSpan(self.path, self.start + offset, size)

    def cut(self, size: int) -> Iterator["ByteSpan"]:
        """At each multiple of `size` in the file."""
        start = self.start
        while start < self.end:
            yield (part := ByteSpan(self.path, start, min(size - start % size, self.end - start)))
            start = part.end

    def blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for offset in range(0, self.size, BLOCK):
                wanted = min(BLOCK, self.size - offset)
                block = file.read(wanted)
                if len(block) < wanted:
                    raise DamageError("became shorter while it was read")
                yield block

    def read(self) -> bytes:
        return b"".join(self.blocks())

    def head(self, size: int) -> bytes:
        return self.part(0, min(size, self.size)).read()


class SpanFile(io.RawIOBase):
    """A span as a file of its own.

    zipfile reports a failed read as a bad archive, so the real error is kept in `failure`.
    """

    def __init__(self, span: ByteSpan) -> None:
        self.failure: OSError | None = None
        self._span = span
        self._position = 0
        self._descriptor = -1  # close() runs even if the next line raises
        self._descriptor = os.open(span.path, os.O_RDONLY)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._span.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "an offset lies before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int | None = -1) -> bytes:
        left = self._span.size - self._position
        wanted = left if size is None or size < 0 else min(size, left)
        try:
            data = os.pread(self._descriptor, wanted, self._span.start + self._position) if wanted > 0 else b""
        except OSError as error:
            self.failure = OSError(error.errno, error.strerror, str(self._span.path))
            raise self.failure from None
        self._position += len(data)
        return data

    def close(self) -> None:
        if not self.closed and self._descriptor >= 0:
            os.close(self._descriptor)
        super().close()


ReadSpan = Callable[[ByteSpan], Iterator[bytes | memoryview]]  # a block lasts only until the next is read


@dataclass(frozen=True, slots=True)
class Scan:
    """Work on a span that a quick look leaves out. It raises DamageError, or may return a warning.

    It gets its bytes through the function that it is given, and in order, or they are read a second time.
    """

    span: ByteSpan
    run: Callable[[ReadSpan], str | None]
    split: Callable[[int], Iterable["Scan"]] | None = None  # into smaller ones, for pieces of that size
