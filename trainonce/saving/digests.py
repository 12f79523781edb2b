"""What a seal says of one file: its size, and a digest that several cores can work out together.

    {"size": N, "sha256": D}                               a file of one piece, and any file in a seal of format 1
    {"size": N, "piece_size": P, "sha256_of_pieces": D}    D is the SHA-256 of the pieces' own, in hex and end to end

A large file does not have both, as that would double the cost of sealing it.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainonce.pieces import FilePiece, PieceHasher, hash_pieces

PIECE_SIZE = 1 << 26
SealedFile = dict[str, Any]


def piece_size_of(file: SealedFile) -> int | None:
    return file.get("piece_size")


def digest_of(file: SealedFile) -> str:
    return str(file["sha256_of_pieces" if piece_size_of(file) else "sha256"])


def from_pieces(size: int, piece_size: int | None, digests: Sequence[str]) -> SealedFile:
    if len(digests) == 1:
        return {"size": size, "sha256": digests[0]}
    digest = hashlib.sha256("".join(digests).encode()).hexdigest()
    return {"size": size, "piece_size": piece_size, "sha256_of_pieces": digest}


def digest_files(files: Sequence[tuple[Path, int, int | None]], hasher: PieceHasher = hash_pieces) -> list[SealedFile]:
    """Each is given by its path, its size, and the size of its pieces if it is to be cut."""
    pieces = [_cut(*file) for file in files]
    digests = iter(hasher([piece for own in pieces for piece in own]))
    return [
        from_pieces(size, piece_size, [*itertools.islice(digests, len(own))])
        for (_, size, piece_size), own in zip(files, pieces, strict=True)
    ]


def _cut(path: Path, size: int, piece_size: int | None) -> list[FilePiece]:
    """The last has no limit, so that what has been appended meanwhile changes its digest."""
    starts = range(0, size, piece_size) if size and piece_size else range(1)
    return [*(FilePiece(path, start, piece_size) for start in starts[:-1]), FilePiece(path, starts[-1])]


class RunningDigest:
    """Of bytes that pass by in order, from the start of a file or of one of its pieces."""

    def __init__(self, piece_size: int | None) -> None:
        self._piece_size = piece_size
        self._size = 0
        self._finished: list[str] = []
        self._current = hashlib.sha256()

    def update(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            room = (len(self._finished) + 1) * self._piece_size - self._size if self._piece_size else len(view)
            if room:
                self._current.update(part := view[:room])
                self._size, view = self._size + len(part), view[room:]
            else:
                self._finished.append(self._current.hexdigest())
                self._current = hashlib.sha256()

    @property
    def pieces(self) -> list[str]:
        return [*self._finished, self._current.hexdigest()]

    @property
    def file(self) -> SealedFile:
        return from_pieces(self._size, self._piece_size, self.pieces)
