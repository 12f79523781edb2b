"""Makes the directories of many new arms side by side, each by the steps and the syncs of `ArmDirectory.bind`.

The threads do nothing but system calls. Through `Storage` they would keep each other from the interpreter, and take
twice as long.
"""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from orchestrator.armdir import privacy
from orchestrator.model.paths import ArmPaths
from orchestrator.model.records import ArmRecord
from trainonce.storage import FORMAT, Record, outline_of, sync

_THREADS = 16  # a file system serves the syncs that wait together with one write to its journal


class _NewDirectory(NamedTuple):
    folder: Path
    control: str
    record_path: str
    record: bytes
    outline_path: str
    outline: bytes


def bind_new(arms: Mapping[Path, ArmRecord]) -> list[Path]:
    """Return the folders that were not there before, and are durable now. `bind` finishes or refuses the others."""
    wanted = []
    for folder, arm in arms.items():
        with suppress(PydanticSerializationError):  # such as a variable that is not UTF-8
            record, outline = _encode(arm.model_dump(mode="json")), _encode(privacy.outline(arm) or {})
            control, path = (paths := ArmPaths(folder)).control, paths.record
            wanted.append(_NewDirectory(folder, str(control), str(path), record, str(outline_of(path)), outline))
    with ThreadPoolExecutor(_THREADS) as pool:
        done = [*pool.map(_make, wanted)]
    made = [each.folder for each, whole in zip(wanted, done, strict=True) if whole]
    try:
        for campaign in {folder.parent for folder in made}:
            sync(campaign)
    except OSError:
        return []
    return made


def _encode(record: Record) -> bytes:
    """Ten times as fast as `json`, which indents in Python."""
    return to_json({"format": FORMAT, **record}, indent=1, ensure_ascii=True) + b"\n"


def _make(new: _NewDirectory) -> bool:
    try:
        os.mkdir(new.folder)
    except OSError:
        return False
    draft = f"{new.folder}/.new"  # only whoever made the folder uses this name
    try:
        os.mkdir(new.control)
        _write(draft, new.record, 0o600)
        os.link(draft, new.record_path)
        os.unlink(draft)
        _write(draft, new.outline, 0o666)
        os.rename(draft, new.outline_path)
        sync(new.folder)
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        return False
    return True


def _write(path: str, data: bytes, mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
