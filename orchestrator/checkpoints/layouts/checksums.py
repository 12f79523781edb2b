"""The CRC-32 of a zip's record, from parts that different cores read in any order."""

import functools
import threading
from collections.abc import Iterable

try:
    from zlib_ng.zlib_ng import crc32  # zlib's own would add a third to the cost of a seal
except ImportError:  # it has wheels only for x86 and ARM
    from zlib import crc32

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # a CRC is a polynomial whose highest bit stands for x to the power of 0


class Checksum:
    def __init__(self, size: int) -> None:
        self._size = self._left = size
        self._sum = 0
        self._lock = threading.Lock()

    def add(self, offset: int, blocks: Iterable[bytes | memoryview]) -> int | None:
        """Whoever adds the last part gets the result."""
        part = size = 0
        for block in blocks:
            part, size = crc32(block, part), size + len(block)
        part = _shifted(part, self._size - offset - size)
        with self._lock:
            self._sum ^= part
            self._left -= size
            return None if self._left else self._sum


def _shifted(part: int, following: int) -> int:
    """What it adds to the whole if so many bytes follow: zlib's crc32_combine, which Python lacks before 3.15."""
    for bit in range(following.bit_length()):
        if following >> bit & 1:
            part = _times(part, _shift_by(bit))
    return part


@functools.cache
def _shift_by(bit: int) -> int:
    """The factor for 2 ** bit bytes."""
    return _times(_shift_by(bit - 1), _shift_by(bit - 1)) if bit else _ONE >> 8


def _times(one: int, other: int) -> int:
    product = 0
    for power in range(32):
        if one & _ONE >> power:
            product ^= other
        other = other >> 1 ^ (_POLYNOMIAL if other & 1 else 0)
    return product
