"""The seal: the record that a checkpoint is whole. It lies inside a folder, and beside a single file."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from trainonce.errors import DamagedRecordError
from trainonce.hashing import files_under, hash_json
from trainonce.pieces import PieceHasher, hash_pieces
from trainonce.saving import digests
from trainonce.saving.digests import SealedFile, digest_files, digest_of, piece_size_of
from trainonce.storage import Storage, sync

SEAL_NAME = "trainonce-seal.json"
Files = dict[str, SealedFile]  # by relative name
# A release that knows only the first refuses a seal of the second, and does not take its checkpoint for damaged.
_WHOLE_FILES, _WITH_PIECES = 1, 2  # formats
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

    @property
    def has_pieces(self) -> bool:
        return any(map(piece_size_of, self.files.values()))


def seal_path(checkpoint: Path) -> Path:
    return checkpoint / SEAL_NAME if checkpoint.is_dir() else checkpoint.with_name(f".{checkpoint.name}.{SEAL_NAME}")


def contents(checkpoint: Path) -> list[str]:
    """The names that a seal of it would list."""
    return [name for name in files_under(checkpoint) if name != SEAL_NAME] if checkpoint.is_dir() else [_ITSELF]


def member(checkpoint: Path, name: str) -> Path:
    """The other files that belong to a single file are named from the folder that holds it."""
    return checkpoint / name if name == _ITSELF or checkpoint.is_dir() else checkpoint.parent / name


def measure(checkpoint: Path, names: Iterable[str], known: Files | None = None, *, whole: bool = False) -> Files:
    """`known` were hashed as they were written or checked. With `whole`, no file is cut into pieces."""
    sizes = {name: member(checkpoint, name).stat().st_size for name in sorted(set(names) - {SEAL_NAME})}
    files = {name: file for name, file in (known or {}).items() if sizes.get(name) == file["size"]}
    piece_size = None if whole else digests.PIECE_SIZE
    unread = {name: (member(checkpoint, name), size, piece_size) for name, size in sizes.items() if name not in files}
    files.update(zip(unread, digest_files([*unread.values()]), strict=True))
    return {name: files[name] for name in sizes}


def write_seal(checkpoint: Path, seal: Seal, at: Path | None = None) -> None:
    """Seal files that their writers have already synced. With `at`, the caller moves the record into place."""
    record, version = asdict(seal), _WITH_PIECES if seal.has_pieces else _WHOLE_FILES
    Storage().replace(at or seal_path(checkpoint), {"format": version, **record, "sha256": hash_json(record)})
    for parent in {seal_path(checkpoint).parent, *(member(checkpoint, name).parent for name in seal.files)}:
        sync(parent)


def read_seal(checkpoint: Path) -> Seal:
    record = Storage().read(seal_path(checkpoint), newest=_WITH_PIECES)
    if record is None:
        raise DamagedRecordError(f"it has no {SEAL_NAME}")
    if record.pop("sha256", None) != hash_json(record):
        raise DamagedRecordError(f"{SEAL_NAME} does not match its own checksum")
    return Seal(**{each.name: record[each.name] for each in fields(Seal) if each.name in record})


def find_problems(
    checkpoint: Path, update: int, *, quick: bool = False, hasher: PieceHasher = hash_pieces
) -> list[str]:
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
    wanted = [(member(checkpoint, name), file["size"], piece_size_of(file)) for name, file in seal.files.items()]
    return [
        f"{shown[name]} has changed since it was sealed"
        for (name, file), now in zip(seal.files.items(), digest_files(wanted, hasher), strict=True)
        if digest_of(now) != digest_of(file)
    ]
