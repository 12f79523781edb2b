"""A unified diff of two arms' code snapshots."""

import difflib
import filecmp
import itertools
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import format_count, format_size
from orchestrator.model.secrets import MASK, WELL_KNOWN, Masker
from orchestrator.schemas.differences import CodeDifferences, DifferingFile, FileChange
from orchestrator.schemas.shares import Likeness
from orchestrator.spec.identity.snapshot import hash_text, is_campaign_file
from trainonce.hashing import hash_file

MAX_FILES = 200
MAX_FILE_BYTES, MAX_FILE_LINES = 500_000, 10_000  # difflib's time grows faster than a file does
MAX_DIFF_LINES, MAX_ALL_LINES, MAX_LINE_LENGTH = 1000, 5000, 500


class _NoDiffError(Exception):
    """Says why a file is only named."""


@dataclass(frozen=True)
class _StoredCode:
    paths: dict[str, Path]  # of files and links, by their relative names
    lacking: int

    @classmethod
    def of(cls, spec: ArmSpec) -> "_StoredCode":
        if spec.snapshot is None:
            return cls({}, 0)
        folder = spec.code_folder
        paths = {path.relative_to(folder).as_posix(): path for path in _files_and_links(folder)}
        return cls(paths, max(0, spec.snapshot.files - sum(not path.is_symlink() for path in paths.values())))


def code_differences(old: ArmSpec, new: ArmSpec, *, with_text: bool) -> CodeDifferences:
    if old.code_digest == new.code_digest:
        return CodeDifferences(same=True, notes=[] if old.snapshot else ["Neither arm has a code folder."])
    try:
        if reasons := [reason for each in (old, new) if (reason := _why_unreadable(each))]:
            return CodeDifferences(same=False, notes=reasons)
        return _compare(old, new, with_text=with_text)
    except OSError as error:
        return CodeDifferences(same=False, notes=[f"The code cannot be read: {error.strerror} ({error.filename})."])


def file_digests(spec: ArmSpec) -> dict[str, str] | None:
    """By name. None unless all of its code can be read."""
    try:
        if _why_unreadable(spec) or (stored := _StoredCode.of(spec)).lacking:
            return None
        return {
            _printable(name): hash_text(_printable(_target(path) or f"{hash_file(path)} {_is_executable(path)}"))
            for name, path in stored.paths.items()
            if path.is_symlink() or not is_campaign_file(path)
        }
    except OSError:
        return None


def files_that_differ(left: Likeness, right: Likeness) -> CodeDifferences:
    if left.code_digest == right.code_digest:
        return CodeDifferences(same=True, notes=[] if left.code_digest else ["Neither arm has a code folder."])
    if (old := left.files) is None or (new := right.files) is None:
        return CodeDifferences(same=False, notes=["The code of one of them cannot be read in full, as after a purge."])
    names = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
    files = [
        DifferingFile(path=name, change="added" if name not in old else "changed" if name in new else "removed")
        for name in names[:MAX_FILES]
    ]
    notes = ["Code may hold secrets and stays on its cluster, so the files that differ are only named."]
    notes += [f"More files differ. These are the first {MAX_FILES}."] * bool(names[MAX_FILES:])
    return CodeDifferences(same=False, files=files, notes=notes)


def _why_unreadable(spec: ArmSpec) -> str | None:
    if spec.outline:
        return f"{spec.full_name} is another user's, so its code cannot be read."
    if spec.snapshot and not spec.code_folder.is_dir():
        return f"The copy of the code of {spec.full_name} is gone, as after a purge, or cannot be seen from this host."
    return None


def _compare(old: ArmSpec, new: ArmSpec, *, with_text: bool) -> CodeDifferences:
    left, right = _StoredCode.of(old), _StoredCode.of(new)
    notes = [f"{each.full_name} has no code folder." for each in (old, new) if each.snapshot is None]
    notes += [
        f"The copy of the code of {spec.full_name} lacks {format_count(stored.lacking, 'file')}, as after a purge."
        for spec, stored in ((old, left), (new, right))
        if stored.lacking
    ]
    pairs = ((name, left.paths.get(name), right.paths.get(name)) for name in sorted({*left.paths, *right.paths}))
    differing = list(itertools.islice((each for each in pairs if _differ(*each[1:])), MAX_FILES + 1))
    files, mask, room = [], Masker([old, new]), MAX_ALL_LINES
    for name, before, after in differing[:MAX_FILES]:
        change: FileChange = "changed" if before and after else "added" if after else "removed"
        if (left.lacking and not before) or (right.lacking and not after):
            change = "unknown"
        file = DifferingFile(path=_printable(name), change=change)
        if with_text and change != "unknown":
            file.diff, file.remark = _diff(before, after, mask, min(room, MAX_DIFF_LINES))
            room -= len(file.diff)
        files.append(file)
    if differing[MAX_FILES:]:
        notes.append(f"More files differ. These are the first {MAX_FILES}.")
    if files and not with_text:
        notes.append("Code may hold secrets, so only a write token is shown its text.")
    return CodeDifferences(same=False, files=files, notes=notes)


def _files_and_links(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        mode = path.lstat().st_mode
        if stat.S_ISDIR(mode):
            yield from _files_and_links(path)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield path


def _differ(before: Path | None, after: Path | None) -> bool:
    present = [path for path in (before, after) if path]
    if any(path.is_symlink() for path in present):
        return _target(before) != _target(after)
    if before and after and _is_executable(before) == _is_executable(after) and filecmp.cmp(before, after, False):
        return False
    return not all(map(is_campaign_file, present))


def _diff(before: Path | None, after: Path | None, mask: Masker, most: int) -> tuple[list[str], str | None]:
    if not most:
        return [], f"It is not shown, as the diffs above have {MAX_ALL_LINES:,} lines."
    try:
        old, new = _lines(before, mask), _lines(after, mask)
    except _NoDiffError as error:
        return [], str(error)
    lines = list(itertools.islice(difflib.unified_diff(old, new, lineterm=""), 2, most + 3))
    remarks = [f"Only the first {most:,} lines of its diff are shown."] if lines[most:] else []
    if any(len(line) > MAX_LINE_LENGTH for line in lines[:most]):
        remarks.append(f"Lines are cut at {MAX_LINE_LENGTH} characters.")
    if before and after and not (_target(before) or _target(after)) and _is_executable(before) != _is_executable(after):
        remarks.append(f"Only the {'left' if _is_executable(before) else 'right'} one is executable.")
    elif not lines:
        remarks.append("Only a secret or the last line break differs." if before and after else "It is empty.")
    return [line[:MAX_LINE_LENGTH] for line in lines[:most]], " ".join(remarks) or None


def _lines(path: Path | None, mask: Masker) -> list[str]:
    if path is None:
        return []
    if target := _target(path):
        return [mask(f"(a link to {_printable(target)})")]
    if path.stat().st_size > MAX_FILE_BYTES:
        raise _NoDiffError(f"It has over {format_size(MAX_FILE_BYTES)}, so it is only named.")
    if b"\0" in (data := path.read_bytes()):
        raise _NoDiffError("It is binary, so it is only named.")
    if data.count(b"\n") > MAX_FILE_LINES:
        raise _NoDiffError(f"It has over {MAX_FILE_LINES:,} lines, so it is only named.")
    text = mask(data.decode(errors="backslashreplace"))
    for pattern in WELL_KNOWN.values():
        text = pattern.sub(lambda match: match[0].replace(match[1], MASK), text)
    return text.removesuffix("\n").split("\n") if text else []


def _target(path: Path | None) -> str | None:
    return os.readlink(path) if path and path.is_symlink() else None


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IXUSR)


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
