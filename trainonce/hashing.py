"""SHA-256 of files, trees and JSON values."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

_BLOCK = 1 << 20
_MAX_THREADS = 16


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest()


def hash_files(paths: Sequence[Path]) -> list[str]:
    """Hash on several cores: hashlib releases the interpreter lock."""
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(hash_file, paths))


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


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
        paths = (Path(parent, name) for name in names)
        found.extend(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(found)
