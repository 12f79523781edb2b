"""What git ignores, in an attempt's working folder, and keeping it as it first was on storage that purges.

WORK/.trainonce-copies.json    the files that were copied
WORK/.trainonce-copies.zip     the small ones among them, which every job reads
HOME/code/ignored-ID.zip       the same, where nothing is purged
"""

import io
import itertools
import json
import os
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.armdir.folders import put_file
from orchestrator.armdir.user_files import NEVER, beside, not_ignored, walk
from trainonce.errors import ContractError
from trainonce.storage import Storage

MAX_IN_A_FOLDER, MAX_ENTRIES, MAX_COPIED = 1000, 10_000, 10**9  # beyond these, it is linked
_SMALL = 1 << 20
MOST_ARCHIVED = 2 * 10**6  # bytes; each attempt has its own, and a home has little room
_RECORD, _ARCHIVE = ".trainonce-copies.json", ".trainonce-copies.zip"
_DATA = re.compile(r"\.(bin|idx|np[yz]|arrow|parquet|h(df)?5|tar|zip|gz|zst|tfrecords?|jpe?g|png|wav|flac|mp[34]|so)")
_LOGS = (".out", ".err", ".log")
_PLACEHOLDER = re.compile(r"\.(git)?(keep|ignore)|readme.*", re.IGNORECASE)
_WRITTEN_TO = re.compile(r"(.*[-_.])?(out(put)?|checkpoint|ckpt|save|run|result|log|exp(eriment)?)s?([-_.].*|[0-9]+)?")


class Ignored:
    """Gives a working folder what else a script would find in its code folder: what git ignores, and empty folders.

    A link to a whole folder would have all arms, attempts and rehearsals write into it, and resume from each other's
    checkpoints. So folders are made anew, data is linked file by file, and what a script is apt to overwrite is copied.
    """

    def __init__(self, code: Path, work: Path) -> None:
        self._code = code
        self._work = work
        self._copies = copies_in(work)
        self._entries = self._copied = 0

    def provide(self, stored: Path, skipped: Collection[Path]) -> None:
        """As the code folder is today, less its `stored` snapshot. What the script has made in their place stays."""
        known = dict(self._copies)
        code = [self._code / path.relative_to(stored) for path in walk(stored)]
        code += not_ignored(self._code) if shutil.which("git") else ()  # code that was written since is not the arm's
        by_folder = defaultdict(list)
        for path in beside(self._code, code, skipped):
            by_folder[path.parent].append(path)
        needed = {self._code, *(parent for path in skipped for parent in path.parents)}
        waiting: list[Path] = []
        for folder, found in by_folder.items():
            inside = _without_a_heap_of_logs(found)
            if len(inside) <= MAX_IN_A_FOLDER or folder in needed or not self._linked_whole(folder, stored):
                waiting += inside
        for path in waiting:  # breadth first, so that one huge tree leaves room for the others
            with suppress(FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError):
                waiting += self._provide(path)
        if self._copies != known:
            Storage().replace(self._work / _RECORD, {"copies": self._copies})

    def _through_a_link(self, name: Path) -> bool:
        return (self._work / name).resolve() != self._work.resolve() / name

    def _linked_whole(self, folder: Path, stored: Path) -> bool:
        """Have a link take the place of a folder of which git tracks no more than a placeholder."""
        name = folder.relative_to(self._code)
        place = self._work / name
        if self._through_a_link(name):
            return True
        tracked = set(os.listdir(stored / name)) if (stored / name).is_dir() and place.is_dir() else set()
        if not (tracked and all(map(_PLACEHOLDER.fullmatch, tracked)) and tracked == set(os.listdir(place))):
            return False
        shutil.rmtree(place)
        place.symlink_to(folder)
        return True

    def _provide(self, path: Path) -> list[Path]:
        """Return what lies in it, if that is to be provided one by one."""
        name = path.relative_to(self._code)
        place = self._work / name
        if place.is_symlink() or self._through_a_link(name.parent):
            return []
        written_to = _is_written_to(name if path.is_dir() else name.parent)
        # Among its outputs, the script has deleted what is gone. Elsewhere it is more likely to be a purge.
        if name.as_posix() in self._copies and (written_to or place.exists()):
            return []
        copied_at = self._copies.get(name.as_posix())
        # Some file systems keep whole seconds.
        if copied_at and path.suffix not in _LOGS and abs(path.stat().st_mtime_ns - copied_at) >= 10**9:
            raise ContractError(
                f"{place} is gone, as after a purge, and {path} has changed since it was copied. Copy the version "
                "that the arm should have to the first of these, then resume."
            )
        place.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            with os.scandir(path) as entries:
                inside = list(itertools.islice(entries, MAX_IN_A_FOLDER + 1))
            has_room = self._entries + len(inside) <= MAX_ENTRIES or (written_to and len(name.parts) == 1)
            if place.is_dir() or (len(inside) <= MAX_IN_A_FOLDER and has_room):
                self._entries += len(inside)
                place.mkdir(exist_ok=True)
                return _without_a_heap_of_logs([path / each for each in sorted(set(os.listdir(path)) - set(NEVER))])
        elif path.is_file() and not (path.is_symlink() or place.exists()):
            size = path.stat().st_size
            small = size <= _SMALL and not _DATA.fullmatch(path.suffix.lower())
            if (small or written_to) and self._copied + size <= MAX_COPIED:
                shutil.copy2(path, draft := place.with_name(f".{place.name}.copy"))  # a job may be killed halfway
                draft.rename(place)
                self._copied += size
                self._copies[name.as_posix()] = place.stat().st_mtime_ns
                return []
        place.symlink_to(path)
        return []


class _Kept(NamedTuple):
    data: bytes
    mode: int
    time: int


class Archive:
    """A purge takes a file that nothing has read for weeks, and its original with it. Or that has been edited since."""

    def __init__(self, work: Path, spare: Path | None) -> None:
        self._work = work
        self._paths = [work / _ARCHIVE, *([spare] if spare else [])]
        self._kept = next(filter(None, map(_read_archive, self._paths)), {})

    def put_back(self) -> list[str]:
        """Return the names of those that were gone."""
        known, back = copies_in(self._work), []
        copies = {name: kept.time for name, kept in self._kept.items()} | known
        for name, kept in self._kept.items():
            place = self._work / name
            # A folder may have become a link, and what lies behind that is the user's own.
            if not os.path.lexists(place) and place.resolve() == self._work.resolve() / name:
                place.parent.mkdir(parents=True, exist_ok=True)
                put_file(place, kept.data, kept.mode)
                os.utime(place, ns=(copies[name], copies[name]))
                back.append(name)
        if copies != known:
            Storage().replace(self._work / _RECORD, {"copies": copies})
        return back

    def keep(self) -> None:
        """The smallest first. Not logs, nor what a script is apt to overwrite."""
        room, known = MOST_ARCHIVED - sum(len(kept.data) for kept in self._kept.values()), len(self._kept)
        new = {}
        for name, time in copies_in(self._work).items():
            if not (name in self._kept or name.endswith(_LOGS) or _is_written_to(Path(name).parent)):
                with suppress(FileNotFoundError):
                    if (status := (self._work / name).stat()).st_mtime_ns == time:
                        new[name] = status
        for name, status in sorted(new.items(), key=lambda each: each[1].st_size):
            if (room := room - status.st_size) >= 0:
                self._kept[name] = _Kept((self._work / name).read_bytes(), status.st_mode & 0o777, status.st_mtime_ns)
        for path in self._paths if self._kept else ():
            with suppress(OSError):  # a node may have the home read-only
                if len(self._kept) > known or not zipfile.is_zipfile(path):
                    put_file(path, self._packed(), 0o600)

    def _packed(self) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(_RECORD, json.dumps([(name, kept.mode, kept.time) for name, kept in self._kept.items()]))
            for number, kept in enumerate(self._kept.values()):
                archive.writestr(str(number), kept.data)
        return buffer.getvalue()


def _read_archive(path: Path) -> dict[str, _Kept]:
    with suppress(OSError, KeyError, zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as archive:
        listing = enumerate(json.loads(archive.read(_RECORD)))
        return {name: _Kept(archive.read(str(number)), mode, time) for number, (name, mode, time) in listing}
    return {}


def _is_written_to(folder: Path) -> bool:
    return any(_WRITTEN_TO.fullmatch(part.lower()) for part in folder.parts)


def _without_a_heap_of_logs(inside: list[Path]) -> list[Path]:
    """Each entry costs every arm an inode of the user's quota, and Slurm leaves a file for each job."""
    return [path for path in inside if len(inside) <= MAX_IN_A_FOLDER or path.suffix not in _LOGS]


def copies_in(work: Path) -> dict[str, int]:
    """The modification time that each had when it was copied, by name."""
    return dict((Storage().read(work / _RECORD) or {}).get("copies", {}))


def untouched_copies(work: Path) -> set[Path]:
    """And our records of them. People have git ignore what is secret, so these go into no bundle."""
    copies = {work / name: time for name, time in copies_in(work).items()}
    return {
        work / _RECORD,
        work / _ARCHIVE,
        *(path for path, time in copies.items() if path.is_file() and path.stat().st_mtime_ns == time),
    }
