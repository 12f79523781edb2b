"""Our copy of a save that a script made under a name of its own, such as one file that it overwrites.

It is a checkpoint like any other, at `kept/update-N`. That is beside the output folder, which a script may list, prune
or upload. A file's name in it says where the script had put it: `output/ckpt.pt`, `work/out/ckpt.pt`, or
`root/scratch/me/ckpt.pt` for a place outside the arm.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path, PurePosixPath
from typing import Any

from trainonce.errors import DamagedRecordError

FOLDER = "kept"
NOTE_NAME = "trainonce-note.json"
LIGHTNING_NAME = "lightning.ckpt"  # in the hook's checkpoints
FIRST_SAVE = "first-save"  # has a note from each rank that has begun the attempt's first save
GENERATORS = "generators"  # of a script whose checkpoints the campaign file describes
OUTSIDE = "root"


def folder_beside(output: str | Path) -> Path:
    return Path(output).with_name(FOLDER)


@dataclass(frozen=True)
class Places:
    """Names that outlast a move to another cluster, and a change of the code."""

    output: Path
    work: Path

    def name_of(self, path: str | os.PathLike[str]) -> str:
        real = Path(os.path.realpath(path))
        for top, folder in (("output", self.output), ("work", self.work)):
            if real.is_relative_to(inside := os.path.realpath(folder)):
                return (top / real.relative_to(inside)).as_posix()
        return f"{OUTSIDE}{real}"

    def path_of(self, name: str) -> Path:
        top, *rest = PurePosixPath(name).parts
        return {"output": self.output, "work": self.work, OUTSIDE: Path("/")}[top].joinpath(*rest)


@dataclass(frozen=True)
class SaveNote:
    primary: str  # the file or folder that the script resumes from
    full: bool = True  # it holds the optimizer's state
    asked: bool = False  # the script would not have saved it by itself
    program: str = ""
    stage: int = 1  # of the command's processes that train one after the other
    slack: int = 0  # by how many updates its number may be too low, as it was taken from a log

    def write(self, folder: Path) -> None:
        (folder / NOTE_NAME).write_text(json.dumps(asdict(self)))


def read_note(checkpoint: Path | None) -> SaveNote | None:
    """None for any other kind of checkpoint."""
    if checkpoint is None or not (checkpoint / NOTE_NAME).is_file():
        return None
    try:
        said = json.loads((checkpoint / NOTE_NAME).read_bytes())
        note = SaveNote(**{each.name: said[each.name] for each in fields(SaveNote) if each.name in said})
        if is_a_place(note.primary):
            return note
    except (ValueError, TypeError):
        pass
    raise DamagedRecordError(f"{checkpoint / NOTE_NAME} is damaged.")


def is_a_place(name: str) -> bool:
    parts = PurePosixPath(name).parts
    return parts[:1] in (("output",), ("work",), (OUTSIDE,)) and ".." not in parts


def is_ours(name: str) -> bool:
    """Of a checkpoint's files: whether it holds what a hook or the observer has noted."""
    return name == NOTE_NAME or name.startswith("trainonce-rank-")


def scripts_part(checkpoint: Path) -> Path:
    """What the script or its framework wrote, where the checkpoint is a folder of ours around that."""
    if note := read_note(checkpoint):
        return checkpoint / note.primary
    return checkpoint / LIGHTNING_NAME if (checkpoint / LIGHTNING_NAME).exists() else checkpoint


def is_unchanged(copy: Path, original: Path) -> bool:
    """A copy keeps the time of its original."""
    try:
        one, other = copy.stat(), original.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return (one.st_size, one.st_mtime_ns) == (other.st_size, other.st_mtime_ns)


def note_first_save(output: Path, rank: int, names: Iterable[str]) -> None:
    (folder := folder_beside(output) / FIRST_SAVE).mkdir(parents=True, exist_ok=True)
    (folder / str(rank)).write_bytes(os.fsencode("\0".join(names)))


def read_first_save(output: Path) -> list[str]:
    notes = folder_beside(output).glob(f"{FIRST_SAVE}/*")
    names = (name for note in notes for name in os.fsdecode(note.read_bytes()).split("\0"))
    return sorted(set(filter(is_a_place, names)))


def state_name(rank: int) -> str:
    return f"trainonce-rank-{rank}.json"


def write_states(folder: Path, states: dict[int, dict[str, Any]]) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    for rank, state in states.items():
        (folder / state_name(rank)).write_text(json.dumps(state))
    return [state_name(rank) for rank in states]
