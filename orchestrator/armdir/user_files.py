"""The user's own files that an arm depends on: what lies in its code folder, and what its inputs hold."""

import errno
import os
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from orchestrator.model.arm import Input
from orchestrator.model.paths import SENT_LISTING
from trainonce.hashing import Hasher, files_under, hash_files, hash_json
from trainonce.storage import Record, Storage

IGNORE_ALL = "*\n"
NEVER = {".git", "__pycache__", ".trainonce"}
_LARGE, _SETTLED = 1 << 24, 60.0  # bytes; and seconds, since a file's times may be coarse or cached
_DIGESTS: dict[tuple[Path, int, int, int, int], str] = {}


def is_environment(path: Path) -> bool:
    return os.path.exists(path / "pyvenv.cfg") or os.path.exists(path / "conda-meta")


def is_bundle(path: Path) -> bool:
    marks = ("bundle.json", "UNFINISHED.json")
    return os.path.isdir(path / "arm") and any(os.path.exists(path / name) for name in marks)


def beside(folder: Path, code: Collection[Path], skipped: Collection[Path]) -> Iterator[Path]:
    """The topmost files and folders that are neither code nor skipped, and hold nothing that is."""
    known = {*code, *skipped}
    mixed = {parent for path in known for parent in path.parents}

    def below(parent: Path) -> Iterator[Path]:
        for path in sorted(parent.iterdir()) if os.access(parent, os.R_OK) else ():
            if path in known or path.name in NEVER:
                continue
            yield from below(path) if path in mixed and path.is_dir() else [path]

    return below(folder)


def is_empty(path: Path) -> bool:
    if path.is_symlink() or not (path.is_dir() and os.access(path, os.R_OK)):
        return False
    with os.scandir(path) as entries:
        return not any(entries)


def not_ignored(folder: Path) -> Iterator[Path]:
    """What git would not ignore, whether or not the folder is a repository."""
    if sent := _as_sent(folder):
        yield from (folder / name for name in sent["files"])
        return
    listing = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if not listing:  # no repository, or one that ignores this whole folder
        with tempfile.TemporaryDirectory() as empty:
            git(Path(empty), "init", "--bare", "--quiet")
            place = (f"--git-dir={empty}", "--work-tree=.")
            listing = git(folder, *place, "ls-files", "-z", "--others", "--exclude-standard")
    if listing is None:
        yield from walk(folder)
        return
    for path in {folder / name for name in listing.split("\0") if name} - {folder}:
        if path.is_dir() and not path.is_symlink():  # a submodule, or another nested repository
            yield from not_ignored(path)
        else:
            yield path


def commit_of(folder: Path) -> str | None:
    if sent := _as_sent(folder):
        return sent["commit"] and str(sent["commit"])
    return (git(folder, "rev-parse", "HEAD") or "").strip() or None


def _as_sent(folder: Path) -> Record | None:
    return Storage().read(folder / SENT_LISTING) if os.path.isfile(folder / SENT_LISTING) else None


def walk(folder: Path) -> Iterator[Path]:
    """Where there is no git. The only ignore rule that is honoured is our own."""
    rules = folder / ".gitignore"
    if rules.is_file() and rules.read_bytes() == IGNORE_ALL.encode():
        return
    for path in folder.iterdir():
        yield from walk(path) if path.is_dir() and not path.is_symlink() else [path]


def git(folder: Path, *arguments: str) -> str | None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=environment, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(done.stdout)


def hash_once(paths: Sequence[Path]) -> list[str]:
    """A process reads a large file again only if it may have changed, as between a plan and the deed."""
    found, settled = [path.stat() for path in paths], time.time() - _SETTLED
    keys = [
        (path, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns)
        for path, each in zip(paths, found, strict=True)
    ]
    new = {key: path for key, path in zip(keys, paths, strict=True) if key not in _DIGESTS}
    fresh = dict(zip(new, hash_files([*new.values()]), strict=True))
    for key, each in zip(keys, found, strict=True):
        if key in fresh and each.st_size >= _LARGE and each.st_ctime < settled:
            _DIGESTS[key] = fresh[key]
    return [fresh.get(key) or _DIGESTS[key] for key in keys]


def digest_input(source: Input, hasher: Hasher = hash_once) -> str:
    """For one file checked by content this is its plain SHA-256. Raises OSError."""
    path = Path(source.path)
    if path.is_dir():
        names = files_under(path)
        paths = [path / name for name in names]
        marks = hasher(paths) if source.check == "content" else [file.stat().st_size for file in paths]
        return hash_json(dict(zip(names, marks, strict=True)))
    if not path.is_file():
        cause = "It is neither a file nor a folder" if path.exists() else os.strerror(errno.ENOENT)
        raise OSError(errno.ENOENT, cause, source.path)
    return hasher([path])[0] if source.check == "content" else hash_json(path.stat().st_size)
