"""Unpacking zstd through the system's library, since Python's own has it only from 3.14."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from orchestrator.checkpoints.layouts.spans import BLOCK, DamageError, Scan, Span

MAGIC = b"\x28\xb5\x2f\xfd"
_HOLE = bytes(4096)


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("position", ctypes.c_size_t))


@cache
def library() -> ctypes.CDLL | None:
    for name in ("libzstd.so.1", "libzstd.1.dylib"):
        try:
            found = ctypes.CDLL(name)
        except OSError:
            continue
        found.ZSTD_createDStream.restype = ctypes.c_void_p
        found.ZSTD_freeDStream.argtypes = (ctypes.c_void_p,)
        found.ZSTD_decompressStream.argtypes = (ctypes.c_void_p, ctypes.POINTER(_Buffer), ctypes.POINTER(_Buffer))
        found.ZSTD_decompressStream.restype = ctypes.c_size_t
        found.ZSTD_isError.argtypes = (ctypes.c_size_t,)
        return found
    return None


def unpack(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The contents of the frame that the blocks begin with."""
    zstd = library()
    assert zstd is not None
    stream, room = zstd.ZSTD_createDStream(), ctypes.create_string_buffer(BLOCK)
    try:
        for block in blocks:
            source, full = _Buffer(block, len(block), 0), False
            while source.position < source.size or full:
                target = _Buffer(ctypes.cast(room, ctypes.c_char_p), BLOCK, 0)
                result = zstd.ZSTD_decompressStream(stream, target, source)
                if zstd.ZSTD_isError(result):
                    raise DamageError("is damaged: its compressed data cannot be unpacked")
                yield ctypes.string_at(room, target.position)
                if result == 0:
                    return
                full = target.position == BLOCK
        raise DamageError("is cut short: its compressed data has no end")
    finally:
        zstd.ZSTD_freeDStream(stream)


def chunk_scan(chunk: Span) -> Scan:
    """A chunk of an array has no checksum, but damage usually breaks its compression, and zeros would compress."""

    def run(progress: Callable[[int], None]) -> str | None:
        head = chunk.head(16)
        compressed, suspect = head.startswith(MAGIC), not any(head)

        def watched() -> Iterator[bytes]:
            nonlocal suspect
            for block in chunk.blocks(progress):
                suspect = suspect or (compressed and _HOLE in block)
                yield block

        blocks = watched()
        for _ in itertools.chain(unpack(blocks) if compressed and library() else (), blocks):
            pass
        return "has zeros where compressed data is expected, and no checksum to tell why" if suspect else None

    return Scan(chunk.size, run)
