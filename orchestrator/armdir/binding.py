"""Makes the directories of many new arms side by side, each by the steps and the syncs of `ArmDirectory.bind`."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic_core import PydanticSerializationError, to_json

from orchestrator.armdir import privacy
from orchestrator.model.paths import ArmPaths
from orchestrator.model.records import ArmRecord
from trainonce.errors import NoHardLinksError
from trainonce.storage import Record, Storage, sync

_THREADS = 16  # a file system serves the syncs that wait together with one write to its journal


class _QuickStorage(Storage):
    def _encode(self, record: Record) -> bytes:
        """Ten times as fast as `json`, which indents in Python. It refuses text that is not UTF-8."""
        return to_json(record, indent=1, ensure_ascii=True)


def bind_new(arms: Mapping[Path, ArmRecord]) -> list[Path]:
    """Return the folders that were not there before, and are durable now. `bind` finishes or refuses the others."""
    files = {}
    for folder, arm in arms.items():  # not in the threads, which would keep each other from the interpreter
        with suppress(PydanticSerializationError):
            files[folder] = ArmPaths(folder), arm.model_dump(mode="json"), privacy.outline(arm) or {}
    with ThreadPoolExecutor(_THREADS) as pool:
        done = [*pool.map(lambda each: _make(*each), files.values())]
    made = [folder for folder, whole in zip(files, done, strict=True) if whole]
    try:
        for campaign in {folder.parent for folder in made}:
            sync(campaign)
    except OSError:
        return []
    return made


def _make(paths: ArmPaths, record: Record, outline: Record) -> bool:
    with suppress(OSError, NoHardLinksError, PydanticSerializationError):
        paths.folder.mkdir()
        paths.control.mkdir()
        return _QuickStorage().create(paths.record, record, outline)
    return False
