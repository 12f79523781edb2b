"""Inputs are known by what they hold, not by where they lie."""

import errno
import os
from pathlib import Path

from orchestrator.model.arm import Input
from trainonce.hashing import Hasher, files_under, hash_files, hash_json


def digest_input(source: Input, hasher: Hasher = hash_files) -> str:
    """For one file checked by content this is its plain SHA-256. Raises OSError."""
    path = Path(source.path)
    if path.is_dir():
        names = files_under(path)
        paths = [path / name for name in names]
        marks = hasher(paths) if source.check == "content" else [file.stat().st_size for file in paths]
        return hash_json(dict(zip(names, marks, strict=True)))
    if not path.is_file():
        cause = "It is neither a file nor a folder" if path.exists() else os.strerror(errno.ENOENT)
        raise OSError(errno.ENOENT, cause, source.path)
    return hasher([path])[0] if source.check == "content" else hash_json(path.stat().st_size)
