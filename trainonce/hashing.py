"""SHA-256 of files, trees and JSON values."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from trainonce.pieces import FilePiece, PieceHasher, hash_piece, hash_pieces

Hasher = Callable[[Sequence[Path]], list[str]]


def hash_file(path: Path) -> str:
    return hash_piece(FilePiece(path))


def hash_files(paths: Sequence[Path], hasher: PieceHasher = hash_pieces) -> list[str]:
    """The plain SHA-256 of each, which only one core can work on."""
    return hasher([FilePiece(path) for path in paths])


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def is_remnant(name: str) -> bool:
    """NFS and FUSE keep a file that was deleted while open under such a name, until it is closed."""
    return re.fullmatch(r"\.(nfs|fuse_hidden)[0-9a-f]{8,}", name) is not None


def files_under(folder: Path) -> list[str]:
    """The relative names of all files below a folder, through links too, sorted."""

    def fail(error: OSError) -> NoReturn:
        raise error

    found: list[str] = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # a link back into the tree
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        paths = (Path(parent, name) for name in names if not is_remnant(name))
        found.extend(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(found)
