"""Making folders under a root: whether there is room, keeping them out of git, and having one appear whole."""

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from orchestrator.armdir.user_files import IGNORE_ALL
from orchestrator.errors import ImpossibleError
from orchestrator.model.fields import format_size

_OF_A_GROUP = stat.S_IRWXG | stat.S_ISGID | stat.S_ISVTX


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def require_space(folder: Path, needed: int, advice: str) -> None:
    if needed > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise ImpossibleError(
            f"{folder} needs about {format_size(needed)} more, and {format_size(free)} are free. {advice}"
        )


def hide_from_git(folder: Path) -> None:
    """Make a folder right under a root. Keep it out of the user's repository, and so out of later snapshots."""
    _make_for_all_who_share(folder)
    if not (folder / ".gitignore").exists() and not os.listdir(folder):
        (folder / ".gitignore").write_text(IGNORE_ALL)


def make_store(root: Path, kind: str) -> Path:
    """The folder for what the arms of a root share."""
    hide_from_git(root / ".trainonce")
    _make_for_all_who_share(root / ".trainonce" / kind)
    return root / ".trainonce" / kind


def _make_for_all_who_share(folder: Path) -> None:
    """In a group's root, the first member's umask must not lock the others out."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    above = folder.parent.stat()
    with suppress(FileExistsError):
        folder.mkdir()
        if above.st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP:
            with suppress(PermissionError):  # some file systems have no modes
                os.chown(folder, -1, above.st_gid)
                folder.chmod(stat.S_IMODE(folder.stat().st_mode | above.st_mode & _OF_A_GROUP))


def store_once(target: Path, fill: Callable[[Path], None], *, private: bool = False) -> None:
    """Make a folder appear whole or not at all, however many try at once."""
    if target.is_dir():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".new-", dir=target.parent) as scratch:
        draft = Path(scratch, "tree")
        draft.mkdir()
        fill(draft)
        if private:  # code may hold a secret, and its own folder may lie where others cannot reach
            draft.chmod(draft.stat().st_mode & ~0o077)
        try:
            draft.rename(target)
        except OSError:
            if not target.is_dir():
                raise


def put_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Have it appear whole. The umask applies to `mode`."""
    draft = path.with_name(f".new-{uuid.uuid4().hex}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
