"""A text file as samples. A batch is a pure function of seed and position, so no position is saved."""

from __future__ import annotations

import hashlib

import numpy
import torch

_ROUNDS = 6


def shuffled(index: int, count: int, key: str) -> int:
    """The index-th item of a permutation of range(count), in constant memory.

    A Feistel network over SHA-256, so that the order depends on no library's random numbers.
    """
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_ in range(_ROUNDS):
            noise = int.from_bytes(hashlib.sha256(f"{key}/{round_}/{right}".encode()).digest()[:8], "big")
            left, right = right, left ^ (noise & mask)
        index = left << half | right
        if index < count:  # otherwise follow its cycle back into range
            return index


class TextSamples:
    """Windows of `context` bytes and the one after, each once an epoch, in a new order every epoch."""

    def __init__(self, path: str, context: int, seed: int) -> None:
        self._bytes = numpy.memmap(path, dtype=numpy.uint8, mode="r")
        self._context = context
        self._seed = seed
        self.count = (len(self._bytes) - 1) // context

    def batch(self, position: int, size: int) -> torch.Tensor:
        """The samples from `position` on, counted from the start of training."""
        rows = []
        for epoch, index in (divmod(n, self.count) for n in range(position, position + size)):
            start = shuffled(index, self.count, f"{self._seed}/{epoch}") * self._context
            rows.append(self._bytes[start : start + self._context + 1])
        return torch.from_numpy(numpy.stack(rows).astype(numpy.int64))
