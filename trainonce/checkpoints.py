"""One line of checkpoints: choosing, staging, publishing, quarantining and pruning."""

from __future__ import annotations

import math
import re
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from trainonce.seal import Seal, find_problems, read_seal
from trainonce.storage import Storage

_NAME = re.compile(r"checkpoint-(0|[1-9][0-9]*)")


class Mover(Protocol):
    """A rename that fails once its user has lost the right to change the checkpoints."""

    def move(self, source: Path, target: Path, *, keep: bool = False) -> None: ...


@dataclass(frozen=True)
class Choice:
    """The newest valid checkpoint, and what is wrong with each newer one."""

    folder: Path | None
    seal: Seal | None
    rejected: dict[int, list[str]]

    @property
    def update(self) -> int:
        return self.seal.update if self.seal else 0

    def describe_rejected(self) -> str:
        return "; ".join(f"checkpoint-{update}: {', '.join(why)}" for update, why in self.rejected.items())


class Checkpoints:
    def __init__(self, output: Path, staging: Path, quarantine: Path, mover: Mover) -> None:
        self.output = output
        self._staging_root = staging
        self._staging = staging / uuid.uuid4().hex[:12]
        self._quarantine = quarantine
        self._mover = mover
        self._storage = Storage()

    def path(self, update: int) -> Path:
        return self.output / f"checkpoint-{update}"

    def updates(self) -> list[int]:
        """Newest first."""
        matches = map(_NAME.fullmatch, self._storage.names(self.output))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def choose(self) -> Choice:
        rejected: dict[int, list[str]] = {}
        for update in self.updates():
            problems = find_problems(self.path(update), update)
            if not problems:
                return Choice(self.path(update), read_seal(self.path(update)), rejected)
            rejected[update] = problems
        return Choice(None, None, rejected)

    def leftovers(self) -> list[Path]:
        """What earlier runs staged and never published."""
        found = (self._staging_root / name for name in self._storage.names(self._staging_root))
        return [folder for folder in found if folder != self._staging]

    def discard_staging(self) -> None:
        """For when no rank can be writing any more."""
        with suppress(OSError):  # the next run clears what is left
            self._storage.remove(self._staging)

    def stage(self, update: int) -> Path:
        folder = self._staging / self.path(update).name
        self._storage.make_folder(folder)
        return folder

    def publish(self, update: int) -> Path:
        self._mover.move(self._staging / self.path(update).name, self.path(update))
        return self.path(update)

    def quarantine(self, update: int) -> Path:
        target = self._quarantine / f"{self.path(update).name}-{uuid.uuid4().hex[:6]}"
        self._storage.make_folder(self._quarantine)
        self._mover.move(self.path(update), target, keep=True)
        return target

    def prune(self, keep: int, pins: Collection[int], below: float = math.inf) -> dict[int, Path]:
        """Take out the checkpoints behind the newest `keep` whole ones, and return them for deletion.

        One that is not whole, or not `below` that update, neither counts nor goes.
        """
        whole = [n for n in self.updates() if n < below and not find_problems(self.path(n), n, quick=True)]
        removed = {}
        for update in whole[keep:]:
            if update not in pins and not read_seal(self.path(update)).pinned:
                self._storage.make_folder(self._staging)
                removed[update] = self._staging / f"pruned-{update}"
                self._mover.move(self.path(update), removed[update])
        return removed
