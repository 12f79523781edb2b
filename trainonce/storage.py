"""The few file operations that are safe on cluster storage: exclusive create, link and rename."""

from __future__ import annotations

import errno
import json
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trainonce.errors import DamagedRecordError, NewerFormatError, NoHardLinksError
from trainonce.hashing import is_remnant

FORMAT = 1
Record = dict[str, Any]
T = TypeVar("T")
FULL = frozenset({errno.ENOSPC, errno.EDQUOT})
# What a network file system says while its server fails over. BeeGFS says EBUSY to the move of an open file.
PASSING = frozenset(
    {errno.EIO, errno.ESTALE, errno.EBUSY, errno.ENOTCONN, errno.ESHUTDOWN, errno.ETIMEDOUT, errno.EHOSTDOWN}
)
PATIENCE = 600.0  # seconds, where no lease gives the measure
_UNSYNCED_AT_MOST = 4 << 20


def patiently(work: Callable[[], T], seconds: float, errors: frozenset[int] = PASSING) -> T:
    """Make a stall of storage's errors, for that long. `work` must bear being cut short and done again."""
    first, pause = None, 0.02
    while True:
        try:
            return work()
        except OSError as error:
            first = first or time.monotonic()
            if error.errno not in errors or time.monotonic() - first >= seconds:
                raise
        time.sleep(pause := min(2 * pause, 1.0))


def check_format(record: Any, path: Path, newest: int = FORMAT) -> Record:
    """Return the record without its format version, if this release can read it."""
    if not isinstance(record, dict) or not isinstance(version := record.pop("format", None), int):
        raise DamagedRecordError(
            f"{path} is not a trainonce record: it has no format version. Restore it from a backup."
        )
    if version > newest:
        raise NewerFormatError(
            f"{path} has format {version}, and this release reads up to {newest}. Upgrade trainonce."
        )
    return record


def sync(path: Path) -> None:
    """Make a file, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def link(source: Path, target: Path) -> bool:
    """Give a file a second name. False if that is taken."""
    try:
        os.link(source, target)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        raise NoHardLinksError(
            f"The file system of {target.parent} has no hard links ({error.strerror}), and without them two jobs "
            "could train one arm. Choose a `root` on another, such as the cluster's scratch."
        ) from None
    return True


def outline_of(path: Path) -> Path:
    return path.with_name(f".{path.stem}.outline.json")


def write_private(path: Path, text: str) -> None:
    """For a file that may hold a secret. No other user can read it at any moment."""
    with open(path, "w", encoding="utf-8", opener=_opener(private=True)) as file:
        file.write(text)


def _opener(*, private: bool) -> Callable[[str, int], int]:
    return lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)


class Appender:
    """Appends to a file that has no other writer.

    A network file system can drop what it has taken, and void the descriptor. So after an error the file is opened
    anew, and gets again all that was not synced.
    """

    def __init__(self, path: Path, patience: float = 0.0) -> None:
        self._path = path
        self._patience = patience
        self._lock = threading.Lock()
        self._descriptor = patiently(self._open, patience)
        self.synced = patiently(lambda: path.stat().st_size, patience)
        self._unsynced = bytearray()
        self._void = False

    def write(self, data: bytes) -> None:
        """If it raises, the next write takes the place of this one."""
        with self._lock:
            patiently(partial(self._write, data), self._patience)
            self._unsynced += data
        if len(self._unsynced) > _UNSYNCED_AT_MOST:
            self.sync()

    def sync(self) -> None:
        """Make what was written durable, and visible from other hosts. Writers do not wait for that."""
        patiently(self._sync, self._patience)

    def close(self) -> None:
        os.close(self._descriptor)

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)

    def _write(self, data: bytes) -> None:
        offset = self.synced + len(self._unsynced)
        if self._void:
            fresh = self._open()
            os.dup2(fresh, self._descriptor, inheritable=False)
            os.close(fresh)
            data, offset = bytes(self._unsynced) + data, self.synced
        self._void = True
        while data:
            done = os.pwrite(self._descriptor, data, offset)
            data, offset = data[done:], offset + done
        self._void = False

    def _sync(self) -> None:
        with self._lock:
            self._write(b"")
            end = self.synced + len(self._unsynced)
        try:
            os.fsync(self._descriptor)
        except OSError:
            with self._lock:
                self._void = True
            raise
        with self._lock:
            if not self._void and end > self.synced:
                del self._unsynced[: end - self.synced]
                self.synced = end


class Storage:
    """Small JSON records that readers see whole or not at all. No method makes a missing parent."""

    def __init__(self, patience: float = 0.0) -> None:
        """For so many seconds each step outwaits the errors that it `waits_for`."""
        self.patience = patience
        self.waits_for = PASSING

    def patiently(self, work: Callable[[], T]) -> T:
        return patiently(work, self.patience, self.waits_for)

    def impatient(self) -> Storage:
        """For what is not worth a wait."""
        return Storage()

    def create(
        self, path: Path, record: Mapping[str, Any], outline: Mapping[str, Any] | None = None, *, private: bool = False
    ) -> bool:
        """Write a record unless the name is taken. Of all who try, exactly one gets True.

        With an `outline`, the record is private to its user, and others read that in its place.
        """
        with self._draft(path, record, private=private or outline is not None) as draft:
            created = self.patiently(lambda: link(draft, path) or _is_same(draft, path))
        if created and outline is not None:
            self.replace(outline_of(path), outline)
        if created:
            self.patiently(partial(sync, path.parent))
        return created

    def replace(
        self, path: Path, record: Mapping[str, Any], outline: Mapping[str, Any] | None = None, *, private: bool = False
    ) -> None:
        with self._draft(path, record, private=private or outline is not None) as draft:
            self._rename(draft, path)
        if outline is not None:
            self.replace(outline_of(path), outline)

    def write_text(self, path: Path, text: str) -> None:
        """For files that only their user reads."""
        self.patiently(partial(write_private, path, text))

    def read(self, path: Path, newest: int = FORMAT) -> Record | None:
        try:
            data = self.patiently(path.read_bytes)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            if path.stat().st_uid == os.getuid():
                raise
            return self.read(outline_of(path))
        try:
            return check_format(json.loads(data), path, newest)
        except ValueError as error:
            raise DamagedRecordError(f"{path} is damaged: {error}. Restore it from a backup.") from None

    def names(self, folder: Path) -> list[str]:
        try:
            return sorted(name for name in self.patiently(lambda: os.listdir(folder)) if not name.startswith("."))
        except FileNotFoundError:
            return []

    def exists(self, path: Path) -> bool:
        return self.patiently(path.exists)

    def make_folder(self, path: Path) -> None:
        self.patiently(lambda: path.mkdir(parents=True, exist_ok=True))

    def move(self, source: Path, target: Path) -> None:
        self._rename(source, target)
        self.patiently(partial(sync, target.parent))

    def remove(self, path: Path) -> None:
        """Remove a file or a tree, though others may be removing it or still renaming into it."""
        for tries_left in reversed(range(20)):
            try:
                return self.patiently(partial(_remove, path))
            except OSError as error:
                if not tries_left or error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                    raise
        return None

    def _rename(self, source: Path, target: Path) -> None:
        tries = 0

        def rename() -> None:
            nonlocal tries
            tries += 1
            if tries == 1 or source.exists() or not target.exists():  # or else only the answer was lost
                os.rename(source, target)

        self.patiently(rename)

    @contextmanager
    def _draft(self, path: Path, record: Mapping[str, Any], *, private: bool) -> Iterator[Path]:
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")

        def write() -> None:
            with open(draft, "w", encoding="utf-8", opener=_opener(private=private)) as file:
                json.dump({"format": FORMAT, **record}, file, indent=1, allow_nan=False)
                file.write("\n")
                file.flush()
                os.fsync(file.fileno())

        try:
            self.patiently(write)
            yield draft
        finally:
            with suppress(OSError):  # nothing reads a draft
                draft.unlink()


def _is_same(draft: Path, path: Path) -> bool:
    """Over NFS a retried link can report "exists" about our own success."""
    try:
        return os.path.samefile(draft, path)
    except FileNotFoundError:  # another host's, which this one does not see yet
        return False


def _remove(path: Path) -> None:
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except OSError as error:
        if not is_remnant(os.path.basename(error.filename or "")):
            raise
        shutil.rmtree(path, ignore_errors=True)  # its reader may keep it for days, and the rest can go
