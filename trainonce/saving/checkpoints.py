"""One line of checkpoints: choosing, staging, sealing, publishing, quarantining and pruning."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from orchestrator.checkpoints.shape import Shape
from trainonce.contract import WORLD_SIZE
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Seal, find_problems, measure, read_seal, seal_path, write_seal
from trainonce.storage import Storage


class Mover(Protocol):
    """A rename that fails once its user has lost the right to change the checkpoints."""

    def move(self, source: Path, target: Path, *, keep: bool = False) -> None: ...


class PlainMover:
    def move(self, source: Path, target: Path, *, keep: bool = False) -> None:
        Storage().move(source, target)


@dataclass(frozen=True)
class Doubt:
    """Training went wrong after this update, so no later checkpoint is any good, however whole."""

    after: int
    problem: str


@dataclass(frozen=True)
class Choice:
    """The newest valid checkpoint, and what is wrong with each newer one."""

    found: Found | None = None
    seal: Seal | None = None
    rejected: dict[Found, list[str]] = field(default_factory=dict)
    unsealed: bool = False  # it was judged by its layout, and `seal` has not been written yet

    @property
    def update(self) -> int:
        return self.found.update if self.found else 0

    @property
    def path(self) -> Path | None:
        return self.found.path if self.found else None

    def describe_rejected(self) -> str:
        return "; ".join(f"{found.name}: {', '.join(why)}" for found, why in self.rejected.items())


def choose(candidates: Iterable[Found], shape: Shape | None = None, doubt: Doubt | None = None) -> Choice:
    """The first that is valid. Given a `shape`, one with no seal can be valid too."""
    rejected: dict[Found, list[str]] = {}
    for found in candidates:
        if doubt and found.update > doubt.after:
            rejected[found] = [doubt.problem]
        elif shape and not seal_path(found.path).exists():
            report = shape.examine(found)
            if report.status == "valid":
                terms = {WORLD_SIZE: report.world_size} if report.world_size else {}
                seal = Seal(found.update, measure(found.path, shape.names_in(found)), terms)
                return Choice(found, seal, rejected, unsealed=True)
            rejected[found] = report.problems
        elif problems := find_problems(found.path, found.update):
            rejected[found] = problems
        else:
            return Choice(found, read_seal(found.path), rejected)
    return Choice(rejected=rejected)


class Checkpoints:
    def __init__(self, output: Path, staging: Path, quarantine: Path, mover: Mover, shape: Shape | None = None) -> None:
        self.output = output
        self.shape = shape or Shape()
        self._staging_root = staging
        self._staging = staging / uuid.uuid4().hex[:12]
        self._quarantine = quarantine
        self._mover = mover
        self._storage = Storage()

    def place(self, update: int) -> Found:
        """Where a checkpoint that we publish goes."""
        name = self.shape.pattern.literal(update)
        return Found(update, self.output / name, name)

    def find(self) -> list[Found]:
        """Newest first."""
        return self.shape.pattern.find(self.output)

    def leftovers(self) -> list[Path]:
        """What earlier runs staged and never published."""
        found = (self._staging_root / name for name in self._storage.names(self._staging_root))
        return [folder for folder in found if folder != self._staging]

    def discard_staging(self) -> None:
        """For when no rank can be writing any more."""
        with suppress(OSError):  # the next run clears what is left
            self._storage.remove(self._staging)

    def stage(self, update: int) -> Path:
        folder = self._staging / f"checkpoint-{update}"
        self._storage.make_folder(folder)
        return folder

    def draft(self) -> Path:
        """A free name at which to prepare something for `install`."""
        self._storage.make_folder(self._staging)
        return self._staging / f"draft-{uuid.uuid4().hex[:12]}"

    def install(self, source: Path, target: Path) -> None:
        self._storage.make_folder(target.parent)
        self._mover.move(source, target)

    def seal_in_place(self, checkpoint: Path, seal: Seal) -> None:
        write_seal(checkpoint, seal, at=(draft := self.draft()))
        self._mover.move(draft, seal_path(checkpoint))

    def quarantine(self, path: Path) -> Path:
        target = self._quarantine / f"{path.name}-{uuid.uuid4().hex[:6]}"
        self._storage.make_folder(self._quarantine)
        self._mover.move(path, target, keep=True)
        if target.is_file() and seal_path(path).exists():
            self._mover.move(seal_path(path), seal_path(target), keep=True)
        return target

    def set_aside(self, found: Found) -> Path:
        for companion in self.shape.companions(found):
            self.quarantine(companion)
        return self.quarantine(found.path)

    def take_out(self, found: Found) -> list[Path]:
        """Move a checkpoint out of sight at once, and return its parts for deletion, which may take long."""
        parts = [found.path, *self.shape.companions(found), *([seal_path(found.path)] if found.path.is_file() else [])]
        doomed = [self.draft() for _ in parts]
        for part, place in zip(parts, doomed, strict=True):
            self._mover.move(part, place)
        return doomed
