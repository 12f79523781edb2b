"""The few file operations that are safe on cluster storage: exclusive create, link and rename."""

from __future__ import annotations

import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainonce.errors import DamagedRecordError, NewerFormatError, NoHardLinksError

FORMAT = 1
Record = dict[str, Any]


def check_format(record: Any, path: Path) -> Record:
    """Return the record without its format version, if this release can read it."""
    if not isinstance(record, dict) or not isinstance(version := record.pop("format", None), int):
        raise DamagedRecordError(
            f"{path} is not a trainonce record: it has no format version. Restore it from a backup."
        )
    if version > FORMAT:
        raise NewerFormatError(
            f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade trainonce."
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


def link(source: Path, target: Path) -> None:
    """Give a file a second name, unless that is taken."""
    try:
        os.link(source, target)
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        raise NoHardLinksError(
            f"The file system of {target.parent} has no hard links ({error.strerror}), and without them two jobs "
            "could train one arm. Choose a `root` on another, such as the cluster's scratch."
        ) from None


def outline_of(path: Path) -> Path:
    return path.with_name(f".{path.stem}.outline.json")


def write_private(path: Path, text: str) -> None:
    """For a file that may hold a secret. No other user can read it at any moment."""
    with open(path, "w", encoding="utf-8", opener=_opener(private=True)) as file:
        file.write(text)


def _opener(*, private: bool) -> Callable[[str, int], int]:
    return lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)


class Storage:
    """Small JSON records that readers see whole or not at all. No method makes a missing parent."""

    def create(
        self, path: Path, record: Mapping[str, Any], outline: Mapping[str, Any] | None = None, *, private: bool = False
    ) -> bool:
        """Write a record unless the name is taken. Of all who try, exactly one gets True.

        With an `outline`, the record is private to its user, and others read that in its place.
        """
        with self._draft(path, record, private=private or outline is not None) as draft:
            # Over NFS a retried link can report "exists" about our own success, so look instead.
            link(draft, path)
            created = os.path.samefile(draft, path)
        if created and outline is not None:
            self.replace(outline_of(path), outline)
        if created:
            sync(path.parent)
        return created

    def replace(
        self, path: Path, record: Mapping[str, Any], outline: Mapping[str, Any] | None = None, *, private: bool = False
    ) -> None:
        with self._draft(path, record, private=private or outline is not None) as draft:
            os.rename(draft, path)
        if outline is not None:
            self.replace(outline_of(path), outline)

    def write_text(self, path: Path, text: str) -> None:
        """For files that only their user reads."""
        write_private(path, text)

    def read(self, path: Path) -> Record | None:
        try:
            data = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            if path.stat().st_uid == os.getuid():
                raise
            return self.read(outline_of(path))
        try:
            return check_format(json.loads(data), path)
        except ValueError as error:
            raise DamagedRecordError(f"{path} is damaged: {error}. Restore it from a backup.") from None

    def names(self, folder: Path) -> list[str]:
        try:
            return sorted(name for name in os.listdir(folder) if not name.startswith("."))
        except FileNotFoundError:
            return []

    def exists(self, path: Path) -> bool:
        return path.exists()

    def make_folder(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)

    def move(self, source: Path, target: Path) -> None:
        os.rename(source, target)
        sync(target.parent)

    def remove(self, path: Path) -> None:
        """Remove a file or a tree, though others may be removing it or still renaming into it."""
        for tries_left in reversed(range(20)):
            try:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
                return
            except OSError as error:
                if not tries_left or error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                    raise

    @contextmanager
    def _draft(self, path: Path, record: Mapping[str, Any], *, private: bool) -> Iterator[Path]:
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            with open(draft, "x", encoding="utf-8", opener=_opener(private=private)) as file:
                json.dump({"format": FORMAT, **record}, file, indent=1, allow_nan=False)
                file.write("\n")
                file.flush()
                os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)
