"""The input files, and their documents as a stream of fragments, because one may be larger than memory."""

import gzip
import hashlib
import io
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from orchestrator.corpus.recipe import Recipe, Split
from orchestrator.errors import BadInputError, Problem
from trainonce.hashing import files_under

log = logging.getLogger(__name__)

_RECORDS = (".jsonl", ".ndjson", ".json")
# In a folder, a plain .json is usually metadata, and a .json.gz a shard of records.
_IN_FOLDERS = (".txt", ".txt.gz", ".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz", ".json.gz")
_UNREAD = (".arrow", ".bz2", ".parquet", ".tar", ".tgz", ".xz", ".zip", ".zst")


@dataclass(frozen=True)
class CorpusFile:
    path: Path
    size: int

    @property
    def gzipped(self) -> bool:
        return self.path.name.lower().endswith(".gz")

    @property
    def format(self) -> str:
        return "jsonl" if _plain_name(self.path).endswith(_RECORDS) else "text"


class HashingReader(io.RawIOBase):
    """Counts and hashes what is read, so that the manifest describes the very bytes that were tokenized."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.count = 0
        self.digest = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        self.digest.update(data)
        return len(data)


def find_sources(paths: Sequence[Path]) -> list[CorpusFile]:
    """In the order given, and by name within a folder. A file that is reached twice is read once."""
    found: dict[Path, CorpusFile] = {}
    for path in paths:
        for file in _in_folder(path) if path.is_dir() else [_named(path)]:
            found.setdefault(file.resolve(), CorpusFile(file, file.stat().st_size))
    return list(found.values())


@contextmanager
def opened(source: CorpusFile) -> Iterator[tuple[TextIO, HashingReader]]:
    with source.path.open("rb") as file:
        meter = HashingReader(file)
        data = gzip.GzipFile(fileobj=meter, mode="rb") if source.gzipped else io.BufferedReader(meter)
        # Bad bytes pass as surrogates, because only the reader of lines can say which line has them.
        with io.TextIOWrapper(data, encoding="utf-8-sig", errors="surrogateescape") as text:
            yield text, meter


def _named(path: Path) -> Path:
    if not path.exists():
        raise BadInputError(f"{path} does not exist. Name a text or JSONL file, or a folder of them.")
    if not path.is_file():
        raise BadInputError(f"{path} is not a plain file, so its size cannot be known. Save it to a file first.")
    if _plain_name(path).endswith(_UNREAD):
        raise BadInputError(f"{path} is in a format that is not read. Convert it to text or JSONL, plain or gzipped.")
    return path


def _in_folder(folder: Path) -> list[Path]:
    names = [name for name in files_under(folder) if "/." not in f"/{name}"]
    taken = [folder / name for name in names if name.lower().endswith(_IN_FOLDERS)]
    if not taken:
        raise BadInputError(f"{folder} has no file that ends in {', '.join(_IN_FOLDERS)}. Name the files themselves.")
    if others := [name for name in names if not name.lower().endswith(_IN_FOLDERS)]:
        log.warning(
            "Left out %d of the files in %r for their endings, such as %r. To read one, name it.",
            len(others),
            str(folder),
            others[0],
        )
    return taken


def _plain_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


FRAGMENT = 1 << 16
LONGEST_RECORD = 64_000_000
_BYTE_ORDER_MARK = "\ufeff"
_JSON_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


def fragments(source: CorpusFile, file: TextIO, recipe: Recipe) -> Iterator[str | None]:
    """Runs of text, with None after the last of each document."""
    if source.format == "jsonl":
        return _records(source, file, recipe.field)
    return _text(source, file, recipe.split)


def _text(source: CorpusFile, file: TextIO, split: Split) -> Iterator[str | None]:
    held = ""  # line ends and blank lines, which belong to the document only if more of it follows
    inside, line_start = False, True
    for number, part in _lines(source, file, FRAGMENT):
        if "\0" in part:
            raise _bad(source, number, "this line has a NUL byte, so the file is not UTF-8 text. Convert it to that.")
        line_end = part.endswith("\n")
        if not (line_start and part.isspace() and (line_end or len(part) < FRAGMENT)):
            yield held + part.removesuffix("\n")
            held, inside = "\n" * line_end, True
            finished = line_end and split is Split.LINE
        else:
            finished = inside and split is not Split.FILE
            held += part if inside else ""
            if len(held) > FRAGMENT and not finished:
                yield held
                held = ""
        if finished:
            yield None
            held, inside = "", False
        line_start = line_end
    if inside:
        yield None


def _records(source: CorpusFile, file: TextIO, field: str) -> Iterator[str | None]:
    for number, line in _lines(source, file, LONGEST_RECORD + 1):
        if len(line) > LONGEST_RECORD and not line.endswith("\n"):
            raise _bad(source, number, f"this record has over {LONGEST_RECORD:,} characters. Make it a text file.")
        if line.isspace():
            continue
        try:
            text = _field(line, field)
        except ValueError as error:
            raise _bad(source, number, str(error)) from None
        if text and not text.isspace():
            yield from (text[start : start + FRAGMENT] for start in range(0, len(text), FRAGMENT))
            yield None


def _field(line: str, field: str) -> str:
    try:
        record = json.loads(line.removesuffix("\n"))
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"this is not JSON ({cause} at column {error.colno}). Put one object on each line.") from None
    except RecursionError:
        raise ValueError("this record is nested too deeply to read. Remove it.") from None
    if not isinstance(record, dict):
        raise ValueError(f"this is {_kind(record)}. Put one object on each line.")
    if field not in record:
        has = ", ".join(repr(name[:40]) for name in list(record)[:10]) or "none"
        raise ValueError(f"this record has no field {field!r}. Name the one with the text in --field. It has {has}.")
    text = record[field]
    if not isinstance(text, str):
        raise ValueError(f"the field {field!r} is {_kind(text)}, not a string. Fix the record, or change --field.")
    if not _is_unicode(text):
        raise ValueError(f"the field {field!r} has half of a surrogate pair, which is no character. Remove it.")
    return text


def _lines(source: CorpusFile, file: TextIO, longest: int) -> Iterator[tuple[int, str]]:
    """Numbered lines. A longer one comes in parts."""
    number, line_start = 1, True
    try:
        while part := file.readline(longest):
            if number == 1 and part.startswith("\x1f\udc8b"):
                raise _bad(source, number, "this is gzip data. End the file's name in .gz.")
            if not _is_unicode(part):
                raise _bad(source, number, "this line is not UTF-8. Convert the file: `iconv -f ENCODING -t UTF-8`.")
            # Files that were joined with `cat` keep their marks.
            if text := part.removeprefix(_BYTE_ORDER_MARK) if line_start else part:
                yield number, text
            line_start = part.endswith("\n")
            number += line_start
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise _bad(source, number, f"the gzip data is damaged here or soon after ({error}). Copy it again.") from None


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _kind(value: object) -> str:
    return _JSON_KINDS.get(type(value), "a number")


def _bad(source: CorpusFile, number: int, message: str) -> BadInputError:
    return BadInputError(str(Problem(str(source.path), number, message)))
