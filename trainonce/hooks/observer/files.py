"""What a process writes between two updates, whether that is a checkpoint, and our links to it."""

from __future__ import annotations

import enum
import hashlib
import os
import re
import shutil
import stat
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainonce.hashing import files_under
from trainonce.hooks.briefing import Briefing
from trainonce.saving.kept import folder_beside, is_unchanged
from trainonce.saving.pattern import Pattern

_DATA = re.compile(r".*\.(pt|pth|ckpt|bin|tar|pkl|pickle|distcp|npz|safetensors)")
_NO_STATE = re.compile(r".*\.(log|out|err|png|jpe?g|gif|svg|pdf|html|wav|mp4|lock|pyc)", re.IGNORECASE)
_POINTER = re.compile(r"latest|last", re.IGNORECASE)
_DRAFT = re.compile(r"(?<![a-z])(te?mp|part(ial)?|new|incomplete)(?![a-z])|^tmp|~$", re.IGNORECASE)
_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)
_COUNTER = re.compile(r"epoch|step|iter|update", re.IGNORECASE)
_RANDOM = re.compile(r"rng|random", re.IGNORECASE)
_QUIET = 2.0  # after a write by another thread, which may have more to write
_WIDEST, _DEEPEST = 64, 4


class Holds(enum.Flag):
    TENSORS = enum.auto()  # torch.save or safetensors wrote it
    WEIGHTS = enum.auto()
    OPTIMIZER = enum.auto()
    COUNTER = enum.auto()
    RANDOMNESS = enum.auto()


_NOTHING = Holds(0)
_ALL_IT_TAKES = Holds.WEIGHTS | Holds.OPTIMIZER


def holds(state: Any, depth: int = 0) -> Holds:
    torch, found = sys.modules["torch"], Holds.TENSORS
    if isinstance(state, torch.nn.Module):
        return found | Holds.WEIGHTS
    if isinstance(state, torch.optim.Optimizer) or (isinstance(state, Mapping) and "param_groups" in state):
        return found | Holds.OPTIMIZER
    if depth < _DEEPEST and isinstance(state, (Mapping, list, tuple)):
        items = state.items() if isinstance(state, Mapping) else enumerate(state)
        for _, (key, value) in zip(range(_WIDEST), items, strict=False):
            name = key if isinstance(key, str) else ""
            if isinstance(value, torch.Tensor) and name and value.ndim and value.is_floating_point():
                found |= Holds.WEIGHTS
            elif _RANDOM.search(name) and not isinstance(value, (int, float, str, type(None))):
                found |= Holds.RANDOMNESS
            elif isinstance(value, int):
                found |= Holds.COUNTER if depth < 2 and _COUNTER.search(name) else _NOTHING
            else:
                found |= holds(value, depth + 1)
    return found


@dataclass
class SeenSave:
    files: dict[str, tuple[Path, Holds]]  # by their names in our copy
    primary: str | None  # if they are a checkpoint
    full: bool = False
    whole: bool = False  # one file holds it all, under its last name


@dataclass
class Spell:
    """The time between two updates, or as much longer as another thread takes to write."""

    update: int
    paths: dict[str, Any] = field(default_factory=dict)  # each with a weak reference to its open file, or None
    by_size: dict[int, Holds] = field(default_factory=dict)  # which outlasts a buffer, a rename and a copy
    state_taken: bool = False  # of an optimizer
    folder: Path | None = None  # that a framework has called its checkpoint
    asked: bool = False
    written_at: float = 0.0
    others_at_work: int = 0
    by_another_thread: bool = False
    facts: dict[str, Any] = field(default_factory=dict)  # for the job that resumes from it
    staged: set[str] = field(default_factory=set)
    first_names: set[str] = field(default_factory=set)  # of the files of an attempt's first save

    def touch(self, path: Any, file: Any = None) -> None:
        self.paths.pop(name := os.path.abspath(os.fsdecode(path)), None)
        self.paths[name] = weakref.ref(file) if file is not None else None
        self.written_at = time.monotonic()
        self.by_another_thread |= threading.current_thread() is not threading.main_thread() and is_data(name)

    @property
    def busy(self) -> bool:
        if not (self.others_at_work or self.by_another_thread):
            return False
        writing = self.others_at_work or any(is_data(name) and _is_open(ref) for name, ref in [*self.paths.items()])
        return bool(writing) or time.monotonic() - self.written_at < _QUIET

    def examine(self, brief: Briefing, *, saves_in_full: bool) -> SeenSave:
        """Weights with a count are a checkpoint only for a script that has never saved its optimizer."""
        files = {brief.places.name_of(path): (path, kind) for path, kind in self._closed_files().items()}
        own, folder = Pattern(brief.names), brief.places.name_of(self.folder) if self.folder else None
        named = [f"output/{top}" for name in files if name.startswith("output/") and (top := own.covers(name[7:]))]
        kinds = {name: self._kind_of(name, kind) for name, (_, kind) in files.items()}
        parts = [name for name, kind in kinds.items() if kind]
        full = bool(folder) or any(Holds.OPTIMIZER in kind for kind in kinds.values())
        enough = _ALL_IT_TAKES if full or saves_in_full else Holds.WEIGHTS | Holds.COUNTER
        single = sorted((name for name in parts if enough in kinds[name]), key=lambda name: not _BEST.search(name))
        primary = folder
        if named and not folder and (brief.only_those or full or not saves_in_full):
            primary = named[-1]
        elif not (folder or brief.only_those) and (single or full):
            primary = single[-1] if single else os.path.commonpath(parts)
        homes = {os.path.dirname(name) for name in (*parts, *filter(None, [primary]))}
        above = {os.path.dirname(home) for home in homes}

        def belongs(name: str) -> bool:
            home, base = os.path.split(name)
            if name in (*parts, primary) or (primary and name.startswith(f"{primary}/") and "/" in primary):
                return not _NO_STATE.fullmatch(base)
            return (home in homes and not _NO_STATE.fullmatch(base)) or (home in above and bool(_POINTER.match(base)))

        whole = primary in single and not _DRAFT.search(os.path.basename(primary or ""))
        return SeenSave({name: files[name] for name in files if belongs(name)}, primary, full, whole)

    def _kind_of(self, name: str, kind: Holds) -> Holds:
        """Where the state was not seen on its way into the file, it counts that the optimizer has given it."""
        if self.state_taken and is_data(name) and (not kind or "optim" in os.path.basename(name)):
            return kind | Holds.OPTIMIZER
        return kind

    def _closed_files(self) -> dict[Path, Holds]:
        found = {}
        for name, reference in [*self.paths.items()]:
            with suppress(FileNotFoundError, NotADirectoryError):
                inside = [Path(name, each) for each in files_under(Path(name))] if os.path.isdir(name) else [Path(name)]
                for path in inside if not _is_open(reference) else ():
                    if stat.S_ISREG((facts := path.stat()).st_mode):
                        found[path] = self.by_size.get(facts.st_size, _NOTHING)
        return found

    def stage(self, save: SeenSave, folder: Path) -> None:
        """A link costs nothing, but is safe only for a file that we will see being opened again."""
        for name in self.staged - save.files.keys():
            (folder / name).unlink(missing_ok=True)
        self.staged = set(save.files)
        for name, (path, kind) in save.files.items():
            if not is_unchanged(target := folder / name, path):
                target.parent.mkdir(parents=True, exist_ok=True)
                draft = folder.with_name(f"link-{os.urandom(6).hex()}")  # another rank may have written it too
                if not ((kind or is_data(name)) and _link(path, draft)):
                    shutil.copy2(path, draft)
                os.replace(draft, target)
                draft.unlink(missing_ok=True)  # a rename onto another link to the same file does nothing


def _link(path: Path, target: Path) -> bool:
    try:
        os.link(os.path.realpath(path), target)
    except OSError:  # another file system
        return False
    return True


def is_data(name: str) -> bool:
    return _DATA.fullmatch(name) is not None


def _is_open(reference: Any) -> bool:
    return reference is not None and (file := reference()) is not None and not file.closed


def part_from_our_copy(path: Any, brief: Briefing, *, keeping: bool) -> None:
    """Before a file is written to, or our copy of it would change too. With `keeping`, its contents stay."""
    with suppress(OSError, ValueError):
        if os.stat(path).st_nlink == 1 or os.path.isdir(path):
            return
        name, real, output = brief.places.name_of(path), os.path.realpath(path), Path(brief.output)
        folders = (*folder_beside(output).glob("update-*"), *output.parent.glob("staging/*/update-*"))
        if name.startswith("output/") or any((folder / name).exists() for folder in folders):
            if keeping:
                os.replace(shutil.copy2(real, f"{real}.{os.urandom(3).hex()}"), real)
            else:
                os.unlink(real)


def key_of(path: Any) -> str:
    """By which a saved file is known under any name. Its last bytes hold the checksums of the rest."""
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - (1 << 16)))
        return f"{size}-{hashlib.sha256(file.read()).hexdigest()[:16]}"
