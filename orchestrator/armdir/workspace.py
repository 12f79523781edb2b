"""What a command finds around it: its copy of the code, its links, and what git ignores."""

import itertools
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from orchestrator.armdir.folders import store_once
from orchestrator.armdir.pythonpath import keep_site_in_scripts
from orchestrator.armdir.user_files import NEVER, beside, not_ignored, walk
from orchestrator.model.arm import ArmSpec
from orchestrator.model.paths import AttemptPaths
from trainonce.errors import TrainonceError
from trainonce.storage import Storage


def provide_work_folder(spec: ArmSpec, attempt: AttemptPaths, links: Mapping[str, str]) -> Path:
    """One copy for the whole attempt, so that what a script leaves in it is there for the next chunk."""
    work = attempt.work(spec.code_digest)

    def fill(target: Path) -> None:
        if spec.snapshot:
            shutil.copytree(spec.code_folder, target, symlinks=True, copy_function=_copy_writable, dirs_exist_ok=True)
            keep_site_in_scripts(target)

    store_once(work, fill, private=True)
    links = {**(spec.snapshot.links if spec.snapshot else {}), **links}
    if spec.snapshot and spec.code and spec.edition > 1:
        skipped = [*(Path(spec.code, name) for name in (*links, *spec.snapshot.left_out)), spec.directory.parent]
        Ignored(Path(spec.code), work).provide(spec.code_folder, skipped)
    for name, destination in links.items():
        link = work / name
        for parent in reversed(Path(name).parents[:-1]):  # or the link would be made in the user's own folder
            if (work / parent).is_symlink() and (work / parent).readlink() == Path(spec.code or "", parent):
                (work / parent).unlink()
        if link.is_symlink():
            link.unlink()
        elif _holds_only_what_we_provided(link, work, spec):
            shutil.rmtree(link)
        elif link.exists():
            raise TrainonceError(
                f"links.{name} cannot be made: the code has a file or folder of that name. Rename one of them."
            )
        if not destination:  # {{checkpoint}}, before there is one
            continue
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(destination)
        if attempt.output in Path(destination).parents and not Path(destination).suffix and not link.exists():
            Path(destination).mkdir(parents=True, exist_ok=True)  # a script cannot make a folder through a dead link
    return work


def _holds_only_what_we_provided(folder: Path, work: Path, spec: ArmSpec) -> bool:
    """Of what git ignores, for which the user has since named a link."""
    if not folder.is_dir() or (spec.code_folder / folder.relative_to(work)).exists():
        return False
    ours = untouched_copies(work)
    return all(path.is_symlink() or path.is_dir() or path in ours for path in folder.rglob("*"))


def _copy_writable(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    os.chmod(target, os.stat(source).st_mode | stat.S_IWUSR)


MAX_IN_A_FOLDER, MAX_ENTRIES, MAX_COPIED = 1000, 10_000, 10**9  # beyond these, it is linked
_SMALL = 1 << 20
_RECORD = ".trainonce-copies.json"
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
        written_to = any(_WRITTEN_TO.fullmatch(part.lower()) for part in (name if path.is_dir() else name.parent).parts)
        # Among its outputs, the script has deleted what is gone. Elsewhere it is more likely to be a purge.
        if name.as_posix() in self._copies and (written_to or place.exists()):
            return []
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


def _without_a_heap_of_logs(inside: list[Path]) -> list[Path]:
    """Each entry costs every arm an inode of the user's quota, and Slurm leaves a file for each job."""
    return [path for path in inside if len(inside) <= MAX_IN_A_FOLDER or path.suffix not in _LOGS]


def copies_in(work: Path) -> dict[str, int]:
    """The modification time that each had when it was copied, by name."""
    return dict((Storage().read(work / _RECORD) or {}).get("copies", {}))


def untouched_copies(work: Path) -> set[Path]:
    """And our record of them. People have git ignore what is secret, so these go into no bundle."""
    copies = {work / name: time for name, time in copies_in(work).items()}
    return {
        work / _RECORD,
        *(path for path, time in copies.items() if path.is_file() and path.stat().st_mtime_ns == time),
    }
