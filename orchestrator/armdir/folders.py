"""Making folders under a root: whether there is room, keeping them out of git, and having one appear whole."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from orchestrator.armdir.user_files import IGNORE_ALL
from orchestrator.errors import ImpossibleError
from orchestrator.model.fields import format_size


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def require_space(folder: Path, needed: int, advice: str) -> None:
    if needed > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise ImpossibleError(
            f"{folder} needs about {format_size(needed)} more, and {format_size(free)} are free. {advice}"
        )


def hide_from_git(folder: Path) -> None:
    """Keep what we store out of the user's repository, and so out of later snapshots."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ".gitignore").exists() and not os.listdir(folder):
        (folder / ".gitignore").write_text(IGNORE_ALL)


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
