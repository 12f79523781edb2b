"""SHA-256 of files, trees and JSON values."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

_BLOCK = 1 << 20
_MAX_THREADS = 16
Hasher = Callable[[Sequence[Path]], list[str]]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(_MAX_THREADS, cores)


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        block = memoryview(bytearray(max(4096, min(_BLOCK, os.fstat(file.fileno()).st_size))))
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def hash_files(paths: Sequence[Path], progress: Callable[[int], None] | None = None) -> list[str]:
    """On several cores, since hashlib releases the interpreter lock. The largest go first, so that all end together."""
    order = sorted(paths, key=lambda path: -path.stat().st_size)
    digests = {}
    with ThreadPoolExecutor(max(2, usable_cores())) as pool:
        try:
            results = pool.map(hash_file, order)
        except RuntimeError:  # the interpreter is exiting, and waits for a save in the background
            results = map(hash_file, order)
        for path, digest in zip(order, results, strict=True):
            digests[path] = digest
            if progress:
                progress(path.stat().st_size)
    return [digests[path] for path in paths]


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
