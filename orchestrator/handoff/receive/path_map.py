"""`--map OLD=NEW`: rewrites path prefixes in text files, and proves that nothing else changed."""

import hashlib
import itertools
import json
import os
import re
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from orchestrator.armdir.folders import require_space
from orchestrator.errors import BadInputError, ImpossibleError
from orchestrator.handoff import copying
from orchestrator.spec.prefixes import Prefixes
from trainonce.hashing import files_under

_REST = re.compile(rb'(?:[^"\\\r\n]|\\[^"n]){0,4096}')
_MAY_END = re.compile(r"""[\s'`,;:|#)\]}<>]|\.(?!\w)|$""")  # a name may hold these, or end before them
_EDIT = struct.Struct("<QI")  # where in the copy, and which rule
_EXAMPLES = 3


@dataclass
class Rewriting:
    paths: int = 0
    missing: int = 0
    examples: list[str] = field(default_factory=list)  # of the missing


class PathMap(Prefixes):
    @classmethod
    def parse(cls, words: Sequence[str], implied: Mapping[str, str] | None = None) -> "PathMap":
        prefixes: dict[str, str] = {}
        for word in words:
            old, _, new = (part.rstrip("/") for part in word.partition("="))
            new = os.path.expanduser(new)
            if not (old.startswith("/") and new.startswith("/")):
                raise BadInputError(
                    f"--map {word}: write it as OLD=NEW with two absolute paths, such as /old/data=/new/data."
                )
            if re.search(r"""["'\\,\x00-\x1f]""", new):
                raise BadInputError(
                    f"--map {word}: a quote, a comma or a backslash in NEW would break the files it goes "
                    "into. Use a link."
                )
            if prefixes.setdefault(old, new) != new:
                raise BadInputError(f"--map gives {old} two new places. Give it one.")
        implied = {old: new for old, new in (implied or {}).items() if old != new and old not in prefixes}
        return cls({**implied, **prefixes}, implied)

    def undoing(self, there: Mapping[str, str], here: Mapping[str, str]) -> "PathMap":
        """For an arm that comes back. Both say what its file's folders are called, on the two sides."""
        back = {new: here.get(old, old) for old, new in reversed([*there.items()]) if new not in self.prefixes}
        back = {old: new for old, new in back.items() if old != new}
        return PathMap({**back, **self.prefixes}, {*back, *self.implied})

    def occurs_in(self, path: Path) -> bool:
        with path.open("rb") as file:
            return (
                bool(self.prefixes)
                and copying.is_text(path)
                and any(match for _, match in copying.split(file, self._pattern))
            )

    def affected_in(self, path: Path) -> set[str]:
        """The names below a folder, or the empty one for a file."""
        return {name for name in _members(path) if self.occurs_in(path / name)}

    def rewrite_input(self, path: Path, copy: Path, *, check: bool) -> Rewriting | None:
        """Of a file or a folder. Nothing is copied, and None is returned, if it has none of the prefixes."""
        if not (affected := self.affected_in(path)):
            return None
        members, rewriting = _members(path), Rewriting()
        require_space(copy.parent, sum(copying.size_of(path / name) for name in members), "Make room, and try again.")
        for name in members:
            if name in affected:
                self.rewrite(path / name, copy / name, rewriting, check=check)
            else:
                copying.copy(path / name, copy / name)
        return rewriting

    def rewrite(self, source: Path, target: Path, rewriting: Rewriting, *, check: bool) -> None:
        """The proof: undoing the listed edits in the copy, as it is on the disk, must give the original's SHA-256."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as original, tempfile.TemporaryFile(dir=target.parent) as edits:
            copying.write(target, self._edit(original, edits, rewriting, check))
            original.seek(0)
            edits.seek(0)
            if self._undo(target, edits) != hashlib.file_digest(original, "sha256").hexdigest():
                raise ImpossibleError(f"The copy of {source} differs in more than its paths. Did it change meanwhile?")

    def _edit(self, original: BinaryIO, edits: BinaryIO, rewriting: Rewriting, check: bool) -> Iterator[bytes]:
        position = 0
        for piece, match in copying.split(original, self._pattern):
            if match:
                edits.write(_EDIT.pack(position + len(piece), self._numbers[match[0]]))
                piece += (new := self._rule(match)[1])
                rewriting.paths += 1
                if check and (path := _missing_path(match, new)):
                    rewriting.missing += 1
                    rewriting.examples += [path] if rewriting.missing <= _EXAMPLES else []
            position += len(piece)
            yield piece

    def _undo(self, copy: Path, edits: BinaryIO) -> str | None:
        digest, position = hashlib.sha256(), 0
        with copy.open("rb") as file:
            while edit := edits.read(_EDIT.size):
                place, number = _EDIT.unpack(edit)
                while position < place and (block := file.read(min(copying.BLOCK, place - position))):
                    digest.update(block)
                    position += len(block)
                old, new, _ = self._rules[number]
                if file.read(len(new)) != new:
                    return None
                digest.update(old)
                position += len(new)
            while block := file.read(copying.BLOCK):
                digest.update(block)
        return digest.hexdigest()


def _members(path: Path) -> list[str]:
    return files_under(path) if path.is_dir() else [""]


def _missing_path(match: re.Match[bytes], new: bytes) -> str | None:
    rest = _REST.match(match.string, match.end())
    head, text = (_unescaped(os.fsdecode(part)) for part in (new, rest[0] if rest else b""))
    ends = [head + text[: end.start()] for end in itertools.islice(_MAY_END.finditer(text), 20)]
    return None if any(map(os.path.exists, ends)) else ends[0]


def _unescaped(text: str) -> str:
    try:
        return str(json.loads(f'"{text}"')) if "\\" in text else text
    except ValueError:
        return text
