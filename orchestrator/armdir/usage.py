"""The space that an arm directory takes, what in it nothing needs, and removing that. No link is ever followed."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluations_of
from orchestrator.checkpoints.shape import shape_of
from orchestrator.model.history import History
from orchestrator.model.records import SpaceKind
from trainonce.errors import DamagedRecordError
from trainonce.saving.kept import folder_beside
from trainonce.saving.seal import read_seal, seal_path
from trainonce.storage import Storage

Inodes = set[tuple[int, int]]


@dataclass(frozen=True)
class Leftover:
    kind: SpaceKind
    path: Path
    why: str
    beside: tuple[Path, ...] = ()  # which share its fate


def space_by_kind(directory: ArmDirectory, seen: Inodes) -> Counter[SpaceKind]:
    """In bytes. A file with several names counts once, for the first that is `seen`."""
    *earlier, newest = directory.attempts()
    history, paths = newest.history(allocations=False), directory.paths.attempt(newest.attempt)
    kinds: dict[Path, SpaceKind] = {
        directory.paths.attempt(each.attempt).folder: "earlier_attempts" for each in earlier
    }
    kinds |= {paths.output: "output", paths.quarantine: "set_aside", paths.staging: "set_aside"}
    kinds |= dict.fromkeys([*paths.folder.glob("work*"), *directory.paths.folder.glob("adopted-*")], "code")
    saved = (found.path for found in shape_of(history.spec).pattern.find(paths.output))
    kinds |= dict.fromkeys([folder_beside(paths.output), *saved], "checkpoints")
    space: Counter[SpaceKind] = Counter()
    for path, status in sorted(
        _walk(directory.paths.folder), key=lambda each: folder_beside(paths.output) not in each[0].parents
    ):
        if status.st_nlink == 1 or (status.st_dev, status.st_ino) not in seen:
            space[next((kinds[each] for each in (path, *path.parents) if each in kinds), "logs")] += _bytes(status)
        seen.update([(status.st_dev, status.st_ino)] if status.st_nlink > 1 else [])
    return space


def space_freed_by(*paths: Path) -> int:
    """A file that has a name elsewhere too stays where it is."""
    statuses = [status for path in paths for _, status in _walk(path)]
    names = Counter((status.st_dev, status.st_ino) for status in statuses)
    alone = (
        each for each in statuses if stat.S_ISDIR(each.st_mode) or names[each.st_dev, each.st_ino] >= each.st_nlink
    )
    return sum({(each.st_dev, each.st_ino): _bytes(each) for each in alone}.values())


def leftovers(directory: ArmDirectory) -> list[Leftover]:
    """What no job can want again, so that it can go without the lease."""
    found = [each for attempt in directory.attempts() for each in _of_an_attempt(attempt, attempt.history())]
    return [each for each in found if is_inside(each.path, directory)]


def is_inside(path: Path, directory: ArmDirectory) -> bool:
    return Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(directory.paths.folder))


def remove(path: Path) -> None:
    """Scripts make folders read-only, which would keep what is in them."""
    for each, status in _walk(path):
        if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            each.chmod(status.st_mode | stat.S_IRWXU)
    Storage().remove(path)


def _of_an_attempt(directory: ArmDirectory, history: History) -> Iterator[Leftover]:
    paths, shape = directory.paths.attempt(history.attempt), shape_of(history.spec)
    saved = shape.pattern.find(paths.output)
    if saved or history.replaced_by:  # or else what was set aside is all that the attempt has
        why = "it was set aside, as invalid or by a rollback"
        yield from (Leftover("set_aside", path, why) for path in sorted(paths.quarantine.glob("*")))
    busy = history.open_numbers or any(each.open_numbers for each in evaluations_of(directory, history))
    if busy or not history.replaced_by:
        return
    yield from (Leftover("set_aside", path, "its save was cut short") for path in sorted(paths.staging.glob("*")))
    kept = {*history.pins, history.completion.sealed if history.completion else None}
    for found in (each for each in saved if each.update not in kept and not _is_pinned(each.path)):
        beside = (*shape.companions(found), *([seal_path(found.path)] if found.path.is_file() else []))
        yield Leftover("earlier_attempts", found.path, f"attempt {history.attempt} was restarted", beside)


def _is_pinned(checkpoint: Path) -> bool:
    with suppress(DamagedRecordError):
        return read_seal(checkpoint).pinned
    return False


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """A running job may delete any of it meanwhile, and a colleague's private folders cannot be entered."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        yield path, (status := path.lstat())
        for name in os.listdir(path) if stat.S_ISDIR(status.st_mode) else ():
            yield from _walk(path / name)


def _bytes(status: os.stat_result) -> int:
    return status.st_blocks * 512
