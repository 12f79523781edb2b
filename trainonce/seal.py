"""The seal: the record, inside a checkpoint, that it is whole."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainonce.errors import DamagedRecordError
from trainonce.hashing import hash_files, hash_json
from trainonce.storage import Storage, sync

SEAL_NAME = "trainonce-seal.json"


@dataclass(frozen=True)
class Seal:
    update: int
    files: dict[str, dict[str, Any]]  # relative name -> size, sha256
    contract: dict[str, Any]
    pinned: bool = False

    @property
    def size(self) -> int:
        return sum(int(file["size"]) for file in self.files.values())


def write_seal(
    folder: Path, names: Iterable[str], update: int, contract: dict[str, Any], *, pinned: bool = False
) -> Seal:
    """Seal files that their writers have already synced."""
    ordered = sorted(set(names) - {SEAL_NAME})
    paths = [folder / name for name in ordered]
    files = {
        name: {"size": path.stat().st_size, "sha256": digest}
        for name, path, digest in zip(ordered, paths, hash_files(paths), strict=True)
    }
    seal = Seal(update, files, contract, pinned)
    Storage().replace(folder / SEAL_NAME, {**asdict(seal), "sha256": hash_json(asdict(seal))})
    for parent in {folder, *(path.parent for path in paths)}:
        sync(parent)
    return seal


def read_seal(folder: Path) -> Seal:
    path = folder / SEAL_NAME
    record = Storage().read(path)
    if record is None:
        raise DamagedRecordError(f"it has no {SEAL_NAME}")
    if record.pop("sha256", None) != hash_json(record):
        raise DamagedRecordError(f"{SEAL_NAME} does not match its own checksum")
    return Seal(record["update"], record["files"], record["contract"], record["pinned"])


def find_problems(folder: Path, update: int, *, quick: bool = False) -> list[str]:
    """Say what is wrong with a checkpoint. `quick` compares sizes only.

    A file that cannot be read (permissions, an I/O error) raises: that is no verdict on the checkpoint.
    """
    try:
        seal = read_seal(folder)
    except DamagedRecordError as error:
        return [str(error).rstrip(".")]
    problems = []
    if seal.update != update:
        problems.append(f"its seal is for update {seal.update}")
    for name, file in seal.files.items():
        try:
            size = (folder / name).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            problems.append(f"{name} is missing")
            continue
        if size != file["size"]:
            problems.append(f"{name} has {size} bytes, and {file['size']} were sealed")
    if problems or quick:
        return problems
    digests = hash_files([folder / name for name in seal.files])
    return [
        f"{name} has changed since it was sealed"
        for (name, file), digest in zip(seal.files.items(), digests, strict=True)
        if digest != file["sha256"]
    ]
