"""One line of checkpoints: choosing, staging, sealing, publishing, quarantining and pruning."""

from __future__ import annotations

import math
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, Protocol

from trainonce.contract import WORLD_SIZE
from trainonce.errors import TrainonceError
from trainonce.saving import kept
from trainonce.saving.pattern import Found, Pattern, kept_place
from trainonce.saving.retention import Retention
from trainonce.saving.seal import Files, Seal, contents, find_problems, measure, read_seal, seal_path, write_seal
from trainonce.storage import Storage, sync

_GENERATORS_KEPT = 64  # files
_NAMED_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)


class Examined(Protocol):
    @property
    def status(self) -> str:
        """One of valid, invalid and unverified."""

    @property
    def problems(self) -> list[str]: ...

    @property
    def world_size(self) -> int | None: ...


class Judge(Protocol):
    """Knows where a script's checkpoints lie, and what their formats hold."""

    @property
    def pattern(self) -> Pattern: ...

    def companions(self, found: Found) -> list[Path]:
        """The files beside a single file that share its fate."""

    def examine(self, found: Found, world_size: int | None = None, *, quick: bool = False) -> Examined:
        """By its contents alone: a seal is not looked at."""

    def examine_and_hash(self, found: Found, world_size: int | None = None) -> tuple[Examined, Files]:
        """In full, with those files that a seal need not read again."""

    def recorded_best(self, found: Found) -> list[str]:
        """The paths of the script's best checkpoints, as this one knew them."""


class SealsOnly:
    """The judge of a process that knows no formats, and goes by seals."""

    pattern = Pattern()

    def companions(self, found: Found) -> list[Path]:
        return []

    def examine(self, found: Found, world_size: int | None = None, *, quick: bool = False) -> Examined:
        raise TrainonceError(f"{found.name} has no seal, and only a managed job can judge it by its contents.")

    def examine_and_hash(self, found: Found, world_size: int | None = None) -> tuple[Examined, Files]:
        return self.examine(found, world_size), {}

    def recorded_best(self, found: Found) -> list[str]:
        return []


def files_of(found: Found, judge: Judge) -> list[str]:
    """What its seal lists."""
    return [*contents(found.path), *(path.name for path in judge.companions(found))]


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
    doubt: Doubt | None = None  # under which it was made

    @property
    def update(self) -> int:
        return self.found.update if self.found else 0

    @property
    def path(self) -> Path | None:
        return self.found.path if self.found else None

    def describe_rejected(self) -> str:
        return "; ".join(f"{found.name}: {', '.join(why)}" for found, why in self.rejected.items())


def choose(candidates: Iterable[Found], shape: Judge | None = None, doubt: Doubt | None = None) -> Choice:
    """The first that is valid. Given a `shape`, one with no seal can be valid too."""
    rejected: dict[Found, list[str]] = {}
    for found in candidates:
        if doubt and found.update > doubt.after:
            rejected[found] = [doubt.problem]
        elif shape and not seal_path(found.path).exists():
            report, known = shape.examine_and_hash(found)
            if report.status == "valid":
                terms = {WORLD_SIZE: report.world_size} if report.world_size else {}
                seal = Seal(found.update, measure(found.path, files_of(found, shape), known), terms)
                return Choice(found, seal, rejected, unsealed=True, doubt=doubt)
            rejected[found] = report.problems
        elif problems := find_problems(found.path, found.update):
            rejected[found] = problems
        else:
            return Choice(found, read_seal(found.path), rejected, doubt=doubt)
    return Choice(rejected=rejected, doubt=doubt)


class Checkpoints:
    def __init__(
        self,
        output: Path,
        staging: Path,
        quarantine: Path,
        mover: Mover,
        shape: Judge | None = None,
        storage: Storage | None = None,
        work: Path | None = None,
        holds: Callable[[], Collection[int]] = tuple,
    ) -> None:
        """`holds` gives the updates whose checkpoints something else still needs."""
        self._holds = holds
        self.output = output
        self.places = kept.Places(output, work or output)
        self.shape = shape or SealsOnly()
        self.storage = storage or Storage()
        self.staging = staging / secrets.token_hex(6)  # of this run alone
        self._quarantine = quarantine
        self._mover = mover

    def place(self, update: int) -> Found:
        """Where a checkpoint that we publish goes."""
        if not self.shape.pattern.numbered:
            return kept_place(self.output, update)
        name = self.shape.pattern.literal(update)
        return Found(update, self.output / name, name)

    def find(self) -> list[Found]:
        """Newest first."""
        return self.storage.patiently(lambda: self.shape.pattern.find(self.output))

    def locate(self, folder: str) -> Found | None:
        """What a checkpoint in that folder would be. The script may reach the output folder through a link."""
        real, inside = Path(os.path.realpath(self.output)), Path(os.path.realpath(folder))
        if real not in inside.parents:
            return None
        return self.shape.pattern.match(self.output, self.output / inside.relative_to(real))

    def leftovers(self) -> list[Path]:
        """What earlier runs staged and never published."""
        found = (self.staging.parent / name for name in self.storage.names(self.staging.parent))
        return [folder for folder in found if folder != self.staging]

    def discard_staging(self) -> None:
        """For when no rank can be writing any more."""
        with suppress(OSError):  # the next run clears what is left
            self.storage.remove(self.staging)

    def draft(self) -> Path:
        """A free name at which to prepare something for `install`."""
        self.storage.make_folder(self.staging)
        return self.staging / f"draft-{secrets.token_hex(6)}"

    def install(self, source: Path, target: Path) -> None:
        self.storage.make_folder(target.parent)
        self._mover.move(source, target)

    def measure(self, checkpoint: Path, names: Iterable[str], known: Files | None = None) -> Files:
        return self.storage.patiently(lambda: measure(checkpoint, names, known))

    def complete(self, staged: Path, names: Collection[str], note: kept.SaveNote, states: dict[int, Any]) -> Files:
        """Make a checkpoint of the copies of a script's files, and measure it."""

        def write() -> list[str]:
            ours = [kept.NOTE_NAME, *kept.write_states(staged, states)]
            note.write(staged)
            for name in (*names, *ours):
                sync(staged / name)
            report = self.shape.examine(Found(0, staged, staged.name), quick=True)
            if report.status == "invalid":
                raise TrainonceError("; ".join(report.problems))
            return ours

        return self.measure(staged, [*names, *self.storage.patiently(write)])

    def keep_generators(self, keys: list[str], states: dict[int, Any]) -> None:
        folder = kept.folder_beside(self.output) / kept.GENERATORS
        for key in keys:
            kept.write_states(draft := self.draft(), states)
            self.storage.remove(folder / key)
            self.install(draft, folder / key)
        for old in sorted(folder.glob("*"), key=os.path.getmtime)[:-_GENERATORS_KEPT]:
            self.storage.remove(old)

    def publish(self, staged: Path, found: Found, seal: Seal) -> None:
        self._write_seal(staged, seal, self._seal_path(staged))
        self.install(staged, found.path)

    def seal_in_place(self, checkpoint: Path, seal: Seal) -> None:
        self._write_seal(checkpoint, seal, draft := self.draft())
        self._mover.move(draft, self._seal_path(checkpoint))

    def amend_seal(self, found: Found, changes: dict[str, Any]) -> None:
        seal = self._read_seal(found.path)
        if (amended := replace(seal, **changes)) != seal:
            self.seal_in_place(found.path, amended)

    def surplus(self, retention: Retention, below: float = math.inf) -> dict[Found, str]:
        """Those to delete, each with the reason. One that is not whole, or not `below`, neither counts nor goes."""
        if retention.keep == "all":
            return {}
        whole = [found for found in self.find() if self._is_whole(found)]
        seals = {found: self._read_seal(found.path) for found in whole if found.update < below}
        doomed = retention.surplus(seals, lambda: set(self._marked_best([*seals], {whole[0], next(iter(seals))})))
        held = self._holds() if doomed else ()
        return {found: why for found, why in doomed.items() if found.update not in held}

    def quarantine(self, path: Path) -> Path:
        target = self._quarantine / f"{path.name}-{secrets.token_hex(3)}"
        self.storage.make_folder(self._quarantine)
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
        parts = self.storage.patiently(lambda: self._parts(found))
        doomed = [self.draft() for _ in parts]
        for part, place in zip(parts, doomed, strict=True):
            self._mover.move(part, place)
        return doomed

    def take_out_originals(self, found: Found, retention: Retention) -> list[Path]:
        """Those of a copy go with it if we had asked for them, or `keep` is a number, which counts for all saves."""
        note = kept.read_note(found.path) if found.kept else None
        if note is None or (retention.keep == "auto" and not note.asked):
            return []
        doomed = []
        for name in contents(found.path):
            if name.startswith(("output/", "work/")) and not _NAMED_BEST.search(name):
                original = self.places.path_of(name)
                if kept.is_unchanged(found.path / name, original):
                    doomed.append(self.draft())
                    self._mover.move(original, doomed[-1])
        if (found.path / note.primary).is_dir() and PurePath(note.primary).parts[1:] and doomed:
            for folder, _, _ in os.walk(self.places.path_of(note.primary), topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
        return doomed

    def _parts(self, found: Found) -> list[Path]:
        return [found.path, *self.shape.companions(found), *([seal_path(found.path)] if found.path.is_file() else [])]

    def _marked_best(self, candidates: Sequence[Found], witnesses: Collection[Found]) -> Iterator[Found]:
        """Scripts mark their best by its name, by a link beside or above it, or in their later checkpoints."""
        folders = {folder for found in candidates for folder in found.path.parents[: len(PurePath(found.name).parts)]}
        linked = {os.path.realpath(path) for folder in folders for path in folder.iterdir() if path.is_symlink()}
        named = {PurePath(path).name for found in witnesses for path in self.shape.recorded_best(found)}
        for found in candidates:
            if found.path.name in named or os.path.realpath(found.path) in linked:
                yield found
        by_name = [found for found in candidates if _NAMED_BEST.search(found.name)]
        yield from by_name[:1]  # a script that saves whenever it improves leaves many, and the newest is its best

    def _is_whole(self, found: Found) -> bool:
        return not find_problems(found.path, found.update, quick=True)

    def _seal_path(self, checkpoint: Path) -> Path:
        return self.storage.patiently(lambda: seal_path(checkpoint))

    def _read_seal(self, checkpoint: Path) -> Seal:
        return self.storage.patiently(lambda: read_seal(checkpoint))

    def _write_seal(self, checkpoint: Path, seal: Seal, at: Path) -> None:
        self.storage.patiently(lambda: write_seal(checkpoint, seal, at))
