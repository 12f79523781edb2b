"""The seal: the record that a checkpoint is whole. It lies inside a folder, and beside a single file."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from trainonce.errors import DamagedRecordError
from trainonce.hashing import Hasher, files_under, hash_files, hash_json
from trainonce.storage import Storage, sync

SEAL_NAME = "trainonce-seal.json"
Files = dict[str, dict[str, Any]]  # relative name -> size, sha256
_ITSELF = "."  # the name of a checkpoint that is one file, so that its seal survives a rename


@dataclass(frozen=True)
class Seal:
    update: int
    files: Files
    contract: dict[str, Any]
    pinned: bool = False
    versions: dict[str, str] = field(default_factory=dict)  # of the libraries that wrote it, where known
    asked: bool = False  # the script would not have saved it by itself
    concluded: bool = False  # the script ended its training here, by its own decision
    total: int | None = None  # the updates that the script had planned when it concluded

    @property
    def size(self) -> int:
        return sum(int(file["size"]) for file in self.files.values())


def seal_path(checkpoint: Path) -> Path:
    return checkpoint / SEAL_NAME if checkpoint.is_dir() else checkpoint.with_name(f".{checkpoint.name}.{SEAL_NAME}")


def contents(checkpoint: Path) -> list[str]:
    """The names that a seal of it would list."""
    return [name for name in files_under(checkpoint) if name != SEAL_NAME] if checkpoint.is_dir() else [_ITSELF]


def member(checkpoint: Path, name: str) -> Path:
    """The other files that belong to a single file are named from the folder that holds it."""
    return checkpoint / name if name == _ITSELF or checkpoint.is_dir() else checkpoint.parent / name


def measure(checkpoint: Path, names: Iterable[str], known: Files | None = None) -> Files:
    """`known` were hashed as they were written."""
    sizes = {name: member(checkpoint, name).stat().st_size for name in sorted(set(names) - {SEAL_NAME})}
    digests = {name: file["sha256"] for name, file in (known or {}).items() if sizes.get(name) == file["size"]}
    unread = [name for name in sizes if name not in digests]
    digests.update(zip(unread, hash_files([member(checkpoint, name) for name in unread]), strict=True))
    return {name: {"size": size, "sha256": digests[name]} for name, size in sizes.items()}


def write_seal(checkpoint: Path, seal: Seal, at: Path | None = None) -> None:
    """Seal files that their writers have already synced. With `at`, the caller moves the record into place."""
    Storage().replace(at or seal_path(checkpoint), {**asdict(seal), "sha256": hash_json(asdict(seal))})
    for parent in {seal_path(checkpoint).parent, *(member(checkpoint, name).parent for name in seal.files)}:
        sync(parent)


def read_seal(checkpoint: Path) -> Seal:
    record = Storage().read(seal_path(checkpoint))
    if record is None:
        raise DamagedRecordError(f"it has no {SEAL_NAME}")
    if record.pop("sha256", None) != hash_json(record):
        raise DamagedRecordError(f"{SEAL_NAME} does not match its own checksum")
    return Seal(**{each.name: record[each.name] for each in fields(Seal) if each.name in record})


def find_problems(checkpoint: Path, update: int, *, quick: bool = False, hasher: Hasher = hash_files) -> list[str]:
    """Say what is wrong with a checkpoint. `quick` compares sizes only.

    A file that cannot be read (permissions, an I/O error) raises: that is no verdict on the checkpoint.
    """
    try:
        seal = read_seal(checkpoint)
    except DamagedRecordError as error:
        return [str(error).rstrip(".")]
    problems = []
    if seal.update != update:
        problems.append(f"its seal is for update {seal.update}")
    shown = {name: checkpoint.name if name == _ITSELF else name for name in seal.files}
    for name, file in seal.files.items():
        try:
            size = member(checkpoint, name).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            problems.append(f"{shown[name]} is missing")
            continue
        if size != file["size"]:
            problems.append(f"{shown[name]} has {size} bytes, and {file['size']} were sealed")
    if problems or quick:
        return problems
    digests = hasher([member(checkpoint, name) for name in seal.files])
    return [
        f"{shown[name]} has changed since it was sealed"
        for (name, file), digest in zip(seal.files.items(), digests, strict=True)
        if digest != file["sha256"]
    ]
