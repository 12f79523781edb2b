"""Keeping a stored code snapshot, and an attempt's working copy of it, whole on storage that purges unread files.

    ROOT/.trainonce/code/DIGEST/       the snapshot
    ROOT/.trainonce/code/DIGEST.zip    its listing, which every job reads, and its small files
    HOME/code/DIGEST.zip               the same, where nothing is purged

A purge takes single files and leaves their folders. It takes even modules that each job imports, as Python reads
only their compiled form.
"""

import hashlib
import io
import json
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.armdir.folders import put_file
from orchestrator.armdir.pythonpath import keep_site_in_scripts
from orchestrator.errors import listed
from orchestrator.model.history import History
from orchestrator.model.paths import ArmPaths
from trainonce.errors import ContractError
from trainonce.hashing import hash_files

SMALL, MOST_ARCHIVED = 10**6, 20 * 10**6  # bytes; a home has little room
_LISTING = "listing.json"


@dataclass(frozen=True)
class Listing:
    files: dict[str, str]  # relative name -> SHA-256
    symlinks: dict[str, str]
    executable: list[str]

    @classmethod
    def of(cls, folder: Path) -> "Listing":
        paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
        files = {name: path for name, path in paths.items() if path.is_file() and not path.is_symlink()}
        return cls(
            dict(zip(files, hash_files([*files.values()]), strict=True)),
            {name: os.readlink(path) for name, path in paths.items() if path.is_symlink()},
            [name for name, path in files.items() if path.stat().st_mode & stat.S_IXUSR],
        )


def keep(stored: Path, listing: Listing, home: Path | None, sources: Sequence[Path] = ()) -> None:
    """Make a snapshot whole from those folders, and see that it has both its archives."""
    with _Copies([stored, *sources], _archives(stored, home)) as copies:
        _put_back(stored, listing, copies, writable=False)
    _archive(stored, listing, home)


def restore(history: History) -> str | None:
    """Put back what is missing of an arm's code, and return what to tell its user. Raises if the arm cannot run."""
    spec, home, adopted = history.spec, history.site.spares, history.adoption is not None
    work = ArmPaths(spec.directory).attempt(history.attempt).work(spec.code_digest)
    if spec.snapshot is None:
        return None
    stored, own = spec.code_folder, [Path(spec.code)] if spec.code else []
    with _Copies([stored, work, *own], _archives(stored, home)) as copies:
        kept = copies.listing()
        listing = kept or (Listing.of(stored) if stored.is_dir() else Listing({}, {}, []))
        if kept is None and (lacking := spec.snapshot.files - len(listing.files)) > 0:
            said = f"The snapshot {stored} lacks {lacking} of its {spec.snapshot.files} files, and has no listing."
            if not (adopted or work.is_dir()):  # a bundle leaves out what is secret
                raise ContractError(f"{said} Submit the campaign file again, which mends it, and resume.")
            return None if adopted else f"{said} The working folder may lack some too. Submit again to mend both."
        back, lost = _put_back(stored, listing, copies, writable=False)
        if work.is_dir():  # what the script has changed there is no longer the snapshot's business
            back, lost = _put_back(work, listing, copies, writable=True)
    if lost:
        raise ContractError(
            f"Files of its code are gone from {spec.root}, as after a purge, and no copy of them is left: "
            f"{listed(lost)}. Put them back in {spec.code} as they were, or take today's code with "
            "`amend --accept REASON`. Then resume."
        )
    with suppress(OSError):  # a node may have the home read-only
        _archive(stored, listing, home)
    if back and work.is_dir():
        keep_site_in_scripts(work)
    return f"Files of its code were gone, as after a purge, and have been put back: {listed(back)}." if back else None


class _Copies(ExitStack):
    """Wherever a file of the snapshot may still be."""

    def __init__(self, folders: Sequence[Path], archives: Sequence[Path]) -> None:
        super().__init__()
        self._folders = folders
        self._archives: list[zipfile.ZipFile] = []
        for path in archives:
            with suppress(OSError, zipfile.BadZipFile):
                self._archives.append(self.enter_context(zipfile.ZipFile(path)))

    def listing(self) -> Listing | None:
        return next((Listing(**json.loads(text)) for text in self._archived(_LISTING)), None)

    def intact(self, name: str, digest: str) -> bytes | None:
        for folder in self._folders:
            with suppress(OSError):
                if hashlib.sha256(data := (folder / name).read_bytes()).hexdigest() == digest:
                    return data
        return next(self._archived(digest), None)

    def _archived(self, name: str) -> Iterator[bytes]:
        for archive in self._archives:
            with suppress(KeyError, zipfile.BadZipFile, zlib.error):  # each entry has a checksum
                yield archive.read(name)


def _put_back(folder: Path, listing: Listing, copies: _Copies, *, writable: bool) -> tuple[list[str], list[str]]:
    """The names that were put back, and those that are lost."""
    back, lost = list[str](), list[str]()
    for name in (*listing.files, *listing.symlinks):
        place = folder / name
        # A folder may have become a link, and what lies behind that is the user's own.
        if os.path.lexists(place) or any((folder / parent).is_symlink() for parent in Path(name).parents[:-1]):
            continue
        data = copies.intact(name, listing.files[name]) if name in listing.files else b""
        (lost if data is None else back).append(name)
        if data is not None:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            place.parent.mkdir(parents=True, exist_ok=True)
            if name in listing.symlinks:
                with suppress(FileExistsError):
                    place.symlink_to(listing.symlinks[name])
            else:
                put_file(place, data, (0o555 if name in listing.executable else 0o444) | (0o200 if writable else 0))
    return back, lost


def _archives(stored: Path, home: Path | None) -> list[Path]:
    name = f"{stored.name}.zip"
    return [stored.with_name(name), *([home / "code" / name] if home and os.path.isdir(home) else [])]


def _archive(stored: Path, listing: Listing, home: Path | None) -> None:
    if not (missing := [path for path in _archives(stored, home) if not zipfile.is_zipfile(path)]):
        return
    there = {digest: stored / name for name, digest in listing.files.items() if (stored / name).exists()}
    buffer, room = io.BytesIO(), MOST_ARCHIVED
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_LISTING, json.dumps(asdict(listing)))
        for size, digest in sorted((path.stat().st_size, digest) for digest, path in there.items()):
            if size > min(SMALL, room):
                break
            room -= size
            if hashlib.sha256(data := there[digest].read_bytes()).hexdigest() == digest:
                archive.writestr(digest, data)
    for path in missing:
        path.parent.mkdir(exist_ok=True)
        put_file(path, buffer.getvalue(), 0o600)
