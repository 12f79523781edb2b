"""What goes into an arm's bundle."""

import filecmp
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.holds import CheckpointHolds
from orchestrator.armdir.ignored import untouched_copies
from orchestrator.armdir.pythonpath import SITE_VARIABLE
from orchestrator.armdir.resuming import choose_checkpoint
from orchestrator.armdir.user_files import digest_input
from orchestrator.checkpoints.shape import shape_of
from orchestrator.errors import ConflictError, ImpossibleError
from orchestrator.handoff.bundle import BundledInput
from orchestrator.handoff.copying import size_of
from orchestrator.handoff.secrets import Secret, is_a_key_file, tokens_in
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from trainonce.hashing import files_under
from trainonce.saving.checkpoints import Choice
from trainonce.saving.kept import folder_beside
from trainonce.saving.pattern import Found
from trainonce.saving.seal import find_problems, seal_path

Kind = Literal["log", "code", "output", "input"]
_KEPT = re.compile(r"journal\.jsonl|versions\.json|.*\.log")


@dataclass
class Contents:
    """All but the checkpoints and the records. Names are those in the bundle."""

    files: dict[str, tuple[Path, Kind]] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    empty_folders: list[str] = field(default_factory=list)
    inputs: dict[str, BundledInput] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(size_of(path) for path, _ in self.files.values())

    def tokens(self) -> list[Secret]:
        code = (path for path, kind in self.files.values() if kind == "code" and not is_a_key_file(path))
        return [secret for path in code for secret in tokens_in(path)]

    def add_tree(self, folder: Path, place: str, kind: Kind, skipped: set[Path]) -> None:
        names = sorted(os.listdir(folder)) if folder.is_dir() else []
        if not names and folder.is_dir():
            self.empty_folders.append(place)
        for path in (folder / name for name in names if name != "__pycache__" and folder / name not in skipped):
            if path.is_symlink():
                self.links[f"{place}/{path.name}"] = os.readlink(path)
            elif path.is_dir():
                self.add_tree(path, f"{place}/{path.name}", kind, skipped)
            elif path.is_file():
                self.files[f"{place}/{path.name}"] = path, kind


def name_in_bundle(directory: ArmDirectory, path: Path) -> str:
    return f"arm/{path.relative_to(directory.paths.folder).as_posix()}"


def gather(directory: ArmDirectory, small: int) -> Contents:
    """`small` is the largest input, in bytes, that goes in."""
    history, contents = directory.history(), Contents()
    spec, paths, shape = history.spec, directory.paths.attempt(directory.attempt), shape_of(history.spec)
    for attempt in directory.attempts():
        for folder in (attempt.allocation(each.number).folder for each in attempt.history().allocations):
            kept = (path for path in sorted(folder.iterdir()) if _KEPT.fullmatch(path.name) and not path.is_symlink())
            contents.files.update({name_in_bundle(directory, path): (path, "log") for path in kept})
    found = shape.pattern.find(paths.output)
    parts = {part for each in found for part in (each.path, seal_path(each.path), *shape.companions(each))}
    contents.add_tree(paths.output, name_in_bundle(directory, paths.output), "output", parts)
    contents.add_tree(ours := folder_beside(paths.output), name_in_bundle(directory, ours), "output", parts)
    code, work = spec.code_folder, paths.work(spec.code_digest)
    ignored = spec.snapshot.unversioned if spec.snapshot else []
    contents.add_tree(code, "code", "code", {code / name for name in ignored})
    contents.files.update({name_in_bundle(directory, path): (path, "code") for path in _left_by_the_script(work, code)})
    for number, (name, source) in enumerate(spec.all_inputs().items(), 1):
        path, digest, place = Path(source.path), spec.input_digest(name), None
        if goes_along(path, small):
            if (digest := digest_input(source)) != spec.input_digest(name) and spec.policy.on_mismatch == "fail":
                raise ConflictError(
                    f"The input {name} ({path}) has changed since the arm was submitted. Put it back first."
                )
            place = f"inputs/{number}/{path.name}"
            members = {f"{place}/{each}": path / each for each in files_under(path)} if path.is_dir() else {place: path}
            contents.files.update({member: (file, "input") for member, file in members.items()})
            contents.empty_folders += [] if members else [place]
        contents.inputs[name] = BundledInput(digest=digest, place=place)
    return contents


def checkpoints_of(directory: ArmDirectory) -> list[Found]:
    return shape_of(directory.history().spec).pattern.find(directory.paths.attempt(directory.attempt).output)


def size_of_checkpoints(found: list[Found]) -> int:
    paths = (path for each in found for path in (each.path.rglob("*") if each.path.is_dir() else [each.path]))
    return sum(map(size_of, paths))


def require_a_checkpoint(directory: ArmDirectory, history: History) -> None:
    """Before the arm is stopped. Nothing is hashed if one has its seal and the right sizes."""
    found = checkpoints_of(directory)
    hopeless = (find_problems(each.path, each.update, quick=True) for each in found)
    if history.last_sealed and all(hopeless) and not choose_checkpoint(directory, found, shape_of(history.spec)).found:
        raise ImpossibleError(
            f"{history.spec.full_name} has no valid checkpoint, and was left as it is. `trainonce verify` says why. "
            "Restore one, or restart the arm."
        )


def choose_checkpoints(
    directory: ArmDirectory, history: History, will_do: Callable[[Found], bool], *, with_pins: bool
) -> list[Choice]:
    """The newest valid one, a fallback that `will_do`, and those that are best or have yet to be evaluated.

    It reads every byte.
    """
    found, shape = checkpoints_of(directory), shape_of(history.spec)
    newest = choose_checkpoint(directory, found, shape)
    if newest.found is None and history.last_sealed:
        raise ImpossibleError(
            f"{history.spec.full_name} has no valid checkpoint ({newest.describe_rejected() or 'none is there'}). "
            "Restore one and hand off again, or take the arm back with `trainonce reclaim`."
        )
    fallback = choose_checkpoint(directory, [e for e in found if e.update < newest.update and will_do(e)], shape)
    wanted = {*CheckpointHolds(directory)(branches=False), *(history.pins if with_pins else ())}
    held = {each for each in wanted if each < newest.update} - {fallback.update}
    older = (choose_checkpoint(directory, [each for each in found if each.update == update], shape) for update in held)
    return sorted((each for each in (newest, fallback, *older) if each.found), key=lambda each: -each.update)


def describe_ignored(spec: ArmSpec) -> list[str]:
    names = [*spec.snapshot.unversioned, *spec.snapshot.ignored] if spec.snapshot else []
    return [
        f"What git ignores stays behind: {', '.join(names)}. If the script reads any of it, bring the code folder "
        "too, and adopt with --set code=DIR."
    ] * bool(names)


def describe_choice(directory: ArmDirectory, choices: list[Choice]) -> list[str]:
    notes = (
        [f"Fell back to update {choices[0].update} ({choices[0].describe_rejected()})."]
        if choices and choices[0].rejected
        else []
    )
    brought = {each.update for each in choices}
    older = [
        each.name
        for each in checkpoints_of(directory)
        if each.update < max(brought, default=0) and each.update not in brought
    ]
    return [*notes, *([f"Older checkpoints stay behind: {', '.join(older)}."] if older else [])]


def goes_along(path: Path, limit: int) -> bool:
    """Whether an input is small enough for a bundle."""
    walked = (Path(parent, name) for parent, _, names in os.walk(path, followlinks=True) for name in names)
    for file in walked if path.is_dir() else [path]:
        if (limit := limit - max(size_of(file), 4096)) < 0:  # so that a million tiny files are large too
            return False
    return path.exists()


def _left_by_the_script(work: Path, code: Path) -> Iterator[Path]:
    provided = untouched_copies(work)
    for parent, folders, names in os.walk(work):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_symlink() or not path.is_file() or path in provided:
                continue
            original = code / path.relative_to(work)
            ours = path.stat().st_size < 1 << 21 and SITE_VARIABLE.encode() in path.read_bytes()
            if not (original.is_file() and (ours or filecmp.cmp(path, original, shallow=False))):
                yield path
