"""The code snapshot: which files it takes, its digest, and storing it once under a root."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from orchestrator.armdir import snapshots
from orchestrator.armdir.folders import make_store, store_once
from orchestrator.armdir.user_files import (
    NEVER,
    beside,
    commit_of,
    is_bundle,
    is_empty,
    is_environment,
    not_ignored,
    walk,
)
from orchestrator.errors import BadInputError, SpecError
from orchestrator.model.arm import Settings, Snapshot
from orchestrator.model.fields import format_size
from orchestrator.model.paths import shared_folder
from orchestrator.spec.parsing.documents import read_document
from orchestrator.spec.parsing.layers import CLUSTERS_FILE, TEMPLATES
from orchestrator.spec.parsing.nodes import Node
from trainonce.hashing import hash_file, hash_files, hash_json

MAX_BYTES = 10**9
_IGNORED_ON_RECORD = 20
_SCRIPTS, _SETTINGS = (".py", ".sh"), (".yaml", ".yml", ".toml", ".gin")
_CAMPAIGN_KEY = re.compile(r'^(?:campaign|arms)\s*:|"arms"\s*:\s*\{', re.MULTILINE)
_OUR_KEYS = {*Settings.model_fields, "include", "arms", "seeds", "grid", "from", "tags", "note"}


@dataclass(frozen=True)
class CodeTree:
    """A folder as it stood when it was scanned."""

    folder: Path
    files: dict[str, str]  # relative name -> SHA-256
    symlinks: dict[str, str]
    executable: list[str]
    size: int
    inputs: dict[str, str]
    left_out: list[str]
    ignored: list[str]
    unversioned: list[str]
    # Other campaigns' files are copied like any other, but they are not code: a copy of the campaign file with an
    # arm renamed must not hide that arm's twin.
    campaigns: frozenset[str]
    lookalikes: frozenset[str]  # those, and others that have a key or a name of theirs
    _changes: dict[Path, list[str]] = field(default_factory=dict)
    _stored: set[Path] = field(default_factory=set)  # the roots

    @cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot(
            digest=self._digest(without=self.campaigns),
            files=len(self.files),
            size=self.size,
            commit=commit_of(self.folder),
            stored_as=hash_json([self._digest(without=()), os.getuid()]),
            links=self.inputs,
            left_out=self.left_out,
            ignored=self.ignored[:_IGNORED_ON_RECORD],
            unversioned=self.unversioned,
        )

    @cached_property
    def first_edition_digest(self) -> str:
        return self._digest(without={*self.lookalikes, *self.unversioned})

    def changes_since(self, stored: Path) -> list[str]:
        """The files that differ from those of a stored snapshot, such as `train.py (changed)`."""
        if stored not in self._changes:
            self._changes[stored] = self._compare(stored) if os.access(stored, os.R_OK) else []
        return self._changes[stored]

    def _compare(self, stored: Path) -> list[str]:
        paths = [path for path in walk(stored) if not (path.is_symlink() or is_campaign_file(path))]
        old = dict(zip((path.relative_to(stored).as_posix() for path in paths), hash_files(paths), strict=True))
        return [
            f"{name} ({'new' if name not in old else 'changed' if name in self.files else 'removed'})"
            for name in sorted({*old, *self.files} - self.campaigns)
            if old.get(name) != self.files.get(name)
        ]

    def store(self, root: Path, home: Path) -> None:
        """Or mend the copy that is there."""
        if root not in self._stored:
            make_store(root, "code")
            stored = shared_folder(root, "code", self.snapshot.stored_as or "")
            store_once(stored, self._copy, private=True)
            snapshots.keep(stored, snapshots.Listing(self.files, self.symlinks, self.executable), home, [self.folder])
            self._stored.add(root)

    def _digest(self, without: Collection[str]) -> str:
        files = {name: digest for name, digest in self.files.items() if name not in without}
        return hash_json([files, self.symlinks, [name for name in self.executable if name in files]])

    def _copy(self, target: Path) -> None:
        executable = set(self.executable)
        for name in (*self.files, *self.symlinks):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
        for name, digest in self.files.items():
            shutil.copyfile(self.folder / name, target / name)
            if hash_file(target / name) != digest:
                raise BadInputError(
                    f"{self.folder / name} changed while it was being copied. If something keeps writing "
                    "to it, add it to .gitignore. Then submit again."
                )
            (target / name).chmod((self.folder / name).stat().st_mode & (0o555 if name in executable else 0o444))
        for name, destination in self.symlinks.items():
            (target / name).symlink_to(destination)


def scan(folder: Path, inputs: Collection[Path], leave_out: Collection[Path], named: Collection[str] = ()) -> CodeTree:
    """List and hash a code folder. Raises ValueError if it is too large to be code.

    Scripts are code even if git ignores them, and so are the settings among the files that are `named`.
    """
    linked = [path for path in inputs if folder in path.parents]
    linked += filter(is_environment, folder.iterdir())
    skipped = {*linked, *leave_out}

    @cache
    def wanted(path: Path) -> bool:
        if path == folder:
            return True
        return not (path in skipped or path.name in NEVER or is_environment(path) or is_bundle(path)) and wanted(
            path.parent
        )

    files, symlinks = {}, {}
    listed = list(not_ignored(folder))
    scripts = (path for path in beside(folder, listed, skipped) if path.suffix in _SCRIPTS)
    settings = (folder / name for name in named if name.endswith(_SCRIPTS + _SETTINGS) and not name.startswith(".."))
    unversioned = {path for path in (*scripts, *settings) if os.path.isfile(path) and wanted(path)} - set(listed)
    unversioned = {path for path in unversioned if path.resolve() == path}  # not through a link
    listed += unversioned
    for path in sorted(filter(wanted, listed)):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            real = Path(os.path.realpath(path))
            inside = folder in real.parents
            symlinks[name] = os.path.relpath(real, path.parent) if inside else str(real)
        elif path.is_file():
            files[name] = path.stat()
    size = sum(stat.st_size for stat in files.values())
    if size > MAX_BYTES:
        largest = sorted(files, key=lambda name: -files[name].st_size)[:3]
        which = ", ".join(f"{name} ({format_size(files[name].st_size)})" for name in largest)
        raise ValueError(
            f"{folder} holds {format_size(size)}, and a snapshot may have {format_size(MAX_BYTES)}. The largest "
            f"files are {which}. Declare data under `inputs`, or add it to .gitignore"
        )
    lookalikes = frozenset(name for name in files if looks_like_a_campaign_file(folder / name))
    ignored = (path for path in beside(folder, listed, skipped) if not is_empty(path) and wanted(path))
    return CodeTree(
        folder,
        files=dict(zip(files, hash_files([folder / name for name in files]), strict=True)),
        symlinks=symlinks,
        executable=[name for name, stat in files.items() if stat.st_mode & 0o100],
        size=size,
        inputs={path.relative_to(folder).as_posix(): str(path) for path in sorted(linked)},
        left_out=sorted(path.relative_to(folder).as_posix() for path in leave_out if folder in path.parents),
        ignored=sorted(path.relative_to(folder).as_posix() for path in ignored),
        unversioned=sorted(path.relative_to(folder).as_posix() for path in unversioned),
        campaigns=frozenset(name for name in lookalikes if is_campaign_file(folder / name)),
        lookalikes=lookalikes,
    )


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def looks_like_a_campaign_file(path: Path) -> bool:
    if path.suffix not in (".yaml", ".yml", ".json") or path.stat().st_size > 2**24:
        return False
    return (
        path.name == CLUSTERS_FILE
        or path.parent.name == TEMPLATES
        or _CAMPAIGN_KEY.search(_searchable(path.read_bytes())) is not None
    )


def is_campaign_file(path: Path) -> bool:
    """Or a template of a cluster. A script's own settings may well have a key `arms` or `campaign`."""
    if not looks_like_a_campaign_file(path):
        return False
    try:
        document = read_document(path)
        arms = (document.get("arms") or Node({}, document.origin)).mapping("arms").values()
        keys = {key for layer in (document, *arms) for key in layer.mapping("An arm")}
    except SpecError:
        return False
    whole = (document.get("arms") or document.get("grid")) and keys & {"campaign", "include"}
    part = "campaign" in keys and keys & {"command", "trainer"}
    return path.parent.name == TEMPLATES or (keys <= _OUR_KEYS and bool(whole or part))


def _searchable(data: bytes) -> str:
    """The keys are ASCII, so they show in UTF-16 too once its zeros are gone."""
    return data.decode("utf-8-sig", errors="ignore").replace("\0", "").replace("\r", "\n")
