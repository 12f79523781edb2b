"""`--map OLD=NEW`: rewrites path prefixes in settings and in text files, and proves that nothing else changed."""

import hashlib
import itertools
import json
import os
import re
import struct
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from orchestrator.errors import BadInputError, ImpossibleError
from orchestrator.handoff import copying

# A path starts after a separator or file://, and a prefix ends with a whole name: /data is no prefix of /database.
_BEFORE = rb"(?:(?<![\w./~}\x80-\xff-].{%d})|(?<=file://.{%d})|(?<=\\[nt].{%d}))"
_AFTER = rb"""(?=/|\\[/nt"]|[\s"'`,;:|)\]}<>]|\Z)"""
_REST = re.compile(rb'(?:[^"\\\r\n]|\\[^"n]){0,4096}')
_MAY_END = re.compile(r"""[\s'`,;:|#)\]}<>]|\.(?!\w)|$""")  # a name may hold these, or end before them
_EDIT = struct.Struct("<QI")  # where in the copy, and which rule
_EXAMPLES = 3


@dataclass
class Rewriting:
    paths: int = 0
    missing: int = 0
    examples: list[str] = field(default_factory=list)  # of the missing


class PathMap:
    def __init__(self, prefixes: Mapping[str, str], implied: Collection[str] = ()) -> None:
        """The user has not asked for those that are `implied`, which may well match nothing."""
        self.prefixes, self.implied = dict(prefixes), implied
        self.used: Counter[str] = Counter()
        # JSON writers may escape slashes, and what is not ASCII.
        forms = (
            str,
            _as_in_json,
            lambda path: path.replace("/", "\\/"),
            lambda path: _as_in_json(path).replace("/", "\\/"),
        )
        rules = {
            os.fsencode(form(old)): (os.fsencode(form(new)), old)
            for form in reversed(forms)
            for old, new in prefixes.items()
        }
        self._rules = sorted(((old, new, name) for old, (new, name) in rules.items()), key=lambda rule: -len(rule[0]))
        self._numbers = {rule[0]: number for number, rule in enumerate(self._rules)}
        # Each starts with its literal, which is what makes the search fast.
        alternatives = (
            re.escape(old) + _BEFORE % ((len(old),) * 3) + (rb"(?<!\\.{%d})" % len(old)) for old, _, _ in self._rules
        )
        self._pattern = re.compile(b"(?:%s)%s" % (b"|".join(alternatives) or b"(?!)", _AFTER), re.DOTALL)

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

    def __call__(self, text: str) -> str:
        return os.fsdecode(self._pattern.sub(lambda match: self._rule(match)[1], os.fsencode(text)))

    def occurs_in(self, path: Path) -> bool:
        with path.open("rb") as file:
            return (
                bool(self.prefixes)
                and copying.is_text(path)
                and any(match for _, match in copying.split(file, self._pattern))
            )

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

    def _rule(self, match: re.Match[bytes]) -> tuple[bytes, bytes, str]:
        rule = self._rules[self._numbers[match[0]]]
        self.used[rule[2]] += 1
        return rule


def _as_in_json(path: str) -> str:
    return json.dumps(path)[1:-1]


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
