"""Unpacking zstd through the system's library, since Python's own has it only from 3.14."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from functools import cache

from trainonce.layouts.spans import BLOCK, DamageError

MAGIC = b"\x28\xb5\x2f\xfd"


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
