"""SHA-256 of pieces of files, on all cores."""

from __future__ import annotations

import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

_BLOCK = 1 << 18
_MAX_THREADS = 16
T = TypeVar("T")


class FilePiece(NamedTuple):
    """Of a file. With no `limit` on its size, it runs to the end."""

    path: Path
    start: int = 0
    limit: int | None = None

    def size(self) -> int:
        return self.path.stat().st_size - self.start if self.limit is None else self.limit


PieceHasher = Callable[[Sequence[FilePiece]], list[str]]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(_MAX_THREADS, cores)


def on_all_cores(work: Callable[[T], object], items: Iterable[T]) -> None:
    """For work that releases the interpreter lock. An item is drawn when a core is free, and none after an error."""
    left, lock, failed = iter(items), threading.Lock(), threading.Event()

    def draw() -> T | None:
        with lock:
            return None if failed.is_set() else next(left, None)

    def drain() -> None:
        try:
            for item in iter(draw, None):
                work(item)
        except BaseException:
            failed.set()
            raise

    count, helpers = max(2, usable_cores()) - 1, []
    with ThreadPoolExecutor(count) as pool:
        with suppress(RuntimeError):  # the interpreter is exiting, and waits for a save in the background
            helpers += [pool.submit(drain) for _ in range(count)]
        drain()
    for helper in helpers:
        helper.result()


def hash_piece(piece: FilePiece) -> str:
    digest, left = hashlib.sha256(), math.inf if piece.limit is None else piece.limit
    with piece.path.open("rb", buffering=0) as file:
        block = memoryview(bytearray(max(4096, min(_BLOCK, os.fstat(file.fileno()).st_size))))
        if piece.start:
            file.seek(piece.start)
        while left and (size := file.readinto(block[: int(min(left, len(block)))])):
            digest.update(block[:size])
            left -= size
    return digest.hexdigest()


def hash_pieces(pieces: Sequence[FilePiece], progress: Callable[[int], None] | None = None) -> list[str]:
    """The largest go first, so that all cores end together. `progress` is called by one thread at a time."""
    sizes, digests, lock = [piece.size() for piece in pieces], [""] * len(pieces), threading.Lock()

    def work(index: int) -> None:
        digests[index] = hash_piece(pieces[index])
        if progress:
            with lock:
                progress(sizes[index])

    on_all_cores(work, sorted(range(len(pieces)), key=sizes.__getitem__, reverse=True))
    return digests
