"""Makes the directories of many new arms side by side, each by the steps and the syncs of `ArmDirectory.bind`."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic_core import PydanticSerializationError, to_json

from orchestrator.armdir import privacy
from orchestrator.armdir.folders import put_file, put_new_file
from orchestrator.model.paths import ArmPaths
from orchestrator.model.records import ArmRecord
from trainonce.errors import NoHardLinksError
from trainonce.storage import FORMAT, Record, outline_of, sync

_THREADS = 16  # a file system serves the syncs that wait together with one write to its journal


def bind_new(arms: Mapping[Path, ArmRecord]) -> list[Path]:
    """Return the folders that were not there before, and are durable now. `bind` finishes or refuses the others."""
    files = {}
    for folder, arm in arms.items():  # not in the threads, which would keep each other from the interpreter
        with suppress(PydanticSerializationError):  # such as a variable that is not UTF-8
            files[folder] = ArmPaths(folder), _encode(arm.model_dump(mode="json")), _encode(privacy.outline(arm) or {})
    with ThreadPoolExecutor(_THREADS) as pool:
        done = [*pool.map(lambda each: _make(*each), files.values())]
    made = [folder for folder, whole in zip(files, done, strict=True) if whole]
    try:
        for campaign in {folder.parent for folder in made}:
            sync(campaign)
    except OSError:
        return []
    return made


def _encode(record: Record) -> bytes:
    """Ten times as fast as `json`, which indents in Python."""
    return to_json({"format": FORMAT, **record}, indent=1, ensure_ascii=True) + b"\n"


def _make(paths: ArmPaths, record: bytes, outline: bytes) -> bool:
    with suppress(OSError, NoHardLinksError):
        paths.folder.mkdir()
        paths.control.mkdir()
        if put_new_file(paths.record, record, 0o600):
            put_file(outline_of(paths.record), outline)
            sync(paths.folder)
            return True
    return False
