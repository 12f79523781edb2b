"""An allocation's append-only record of what it did: one JSON object a line, from a single writer."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from trainonce.entries import Entry, TrainingEntry, UnknownEntry
from trainonce.errors import DamagedRecordError, TrainonceError
from trainonce.protocol import Metrics
from trainonce.storage import FORMAT, FULL, Appender, check_format

log = logging.getLogger(__name__)
MAX_LINE = 1 << 20
_RESERVE_BYTES = 256 * 1024
_LARGEST = 2**53  # that a browser can count to
_NEWLINE, _BACKSLASH = ord("\n"), ord("\\")
_NOT_STORABLE = re.compile("[\0\ud800-\udfff]")
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def is_full(error: OSError) -> bool:
    return error.errno in FULL


class Journal:
    """A full disk raises nothing here. It shows in `disk_full`, so that the job can still stop in order."""

    def __init__(self, path: Path, patience: float = 0.0) -> None:
        self.disk_full: str | None = None
        self._file = Appender(path, patience)
        self._reserve, self._probe = path.with_name(".reserve"), path.with_name(".probe")

    @property
    def size(self) -> int:
        """Of what other hosts will come to see."""
        return self._file.synced

    def write(self, entry: Entry) -> None:
        """An entry with a message goes to the supervisor's log as well, and is durable at once."""
        line = _line_of(entry)
        if entry.message:
            log.info("%s", entry.message)
        try:
            self._file.write(line)
        except OSError as error:
            self.note(error)
        if entry.message:
            self.sync()

    def sync(self) -> None:
        try:
            self._file.sync()
        except OSError as error:
            self.note(error)

    def close(self) -> None:
        self._file.close()

    def note(self, error: OSError) -> None:
        if not is_full(error):
            raise error
        self.disk_full = error.strerror

    def reserve_room(self) -> None:
        """Set aside enough for the outcome and the request that stop the arm."""
        with suppress(OSError):
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # a file system may compress zeros away

    def release_room(self) -> None:
        with suppress(OSError):
            self._reserve.unlink()

    def probe(self) -> None:
        """When torch cannot write a checkpoint it often does not say why, so try a write of our own."""
        try:
            with self._probe.open("wb", buffering=0) as file:
                for _ in range(2):  # a write that only partly fits is no error
                    file.write(os.urandom(_RESERVE_BYTES))
                os.fsync(file.fileno())
        except OSError as error:
            self.disk_full = error.strerror if is_full(error) else self.disk_full
        with suppress(OSError):
            self._probe.unlink()


def _line_of(entry: Entry) -> bytes:
    defaults = type(entry)
    said = {
        name: value
        for name, value in vars(entry).items()
        if not (value is None or value is False) or value is not getattr(defaults, name)
    }
    said["time"] = round(time.time(), 3)
    line = _encode(said).encode() + b"\n"
    if len(line) > MAX_LINE:
        raise TrainonceError(f"One {entry.kind} may take {MAX_LINE >> 20} MB of the journal. Report fewer values.")
    return line


def read_journal(path: Path, offset: int = 0) -> Iterator[tuple[Entry, int]]:
    """Yield each whole entry from a byte offset on, with the offset that follows it.

    Damaged lines are passed over, and what is yielded fits both databases, so that no journal can stop a pass.
    """
    try:
        file = path.open("rb", buffering=1 << 16)
    except FileNotFoundError:
        return
    with file:
        file.seek(offset)
        if not file.read(1):  # as for most arms that are shown, which spares building the validators
            return
        file.seek(offset)
        parse = _validators()[0].validate_json
        for line in iter(partial(file.readline, MAX_LINE), b""):
            offset += len(line)
            if line[-1] != _NEWLINE:
                if len(line) < MAX_LINE:
                    return  # still being written, or torn by a kill
                continue  # such as the zeros that a crashed host leaves
            try:
                entry = None if _BACKSLASH in line and b"\\u" in line else parse(line)
            except ValidationError:
                entry = None
            if entry is None or type(entry) is TrainingEntry:  # whose contract may hold anything
                entry = _parse_with_care(line, path)
            if entry is not None:
                yield entry, offset


def _parse_with_care(line: bytes, path: Path) -> Any:
    """For what the quick way does not see: a later format or kind, and values that no database takes."""
    known, unknown, kinds = _validators()
    try:
        record = _storable(json.loads(line))
        if record["format"] >= _LARGEST:  # damage, and no release
            return None
        record = {**check_format(record, path), "format": FORMAT}
        _encode(record)
        return (known if record.get("kind") in kinds else unknown).validate_python(record)
    except (ValueError, KeyError, TypeError, RecursionError, DamagedRecordError):
        return None


def _storable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_storable, value)]
    return _NOT_STORABLE.sub("?", value) if isinstance(value, str) else value


@cache
def _validators() -> tuple[SchemaValidator, SchemaValidator, frozenset[str]]:
    by_kind = {
        kind: _schema_of_entry(each) for each in get_args(Entry) for kind in get_args(get_type_hints(each)["kind"])
    }
    known = core_schema.tagged_union_schema(by_kind, "kind")
    return SchemaValidator(known), SchemaValidator(_schema_of_entry(UnknownEntry)), frozenset(by_kind)


def _schema_of_entry(entry: type[Entry]) -> CoreSchema:
    hints, parts = get_type_hints(entry), []
    for field in fields(entry):
        schema = core_schema.literal_schema([FORMAT]) if field.name == "format" else _schema_of(hints[field.name])
        if field.default is not MISSING and field.name not in ("format", "time"):
            schema = core_schema.with_default_schema(schema, default=field.default)
        parts.append(core_schema.dataclass_field(field.name, schema, kw_only=True))
    return core_schema.dataclass_schema(entry, core_schema.dataclass_args_schema(entry.__name__, parts), [*hints])


@cache
def _schema_of(hint: Any) -> CoreSchema:
    text, flag = core_schema.str_schema(strict=True), core_schema.bool_schema(strict=True)
    if get_origin(hint) is Literal:
        return text
    if type(None) in get_args(hint):
        return core_schema.nullable_schema(_schema_of(get_args(hint)[0]))
    metric: list[Any] = [
        core_schema.float_schema(allow_inf_nan=False, strict=True),
        core_schema.int_schema(gt=-(10**300), lt=10**300, strict=True),
        flag,
        core_schema.literal_schema([None, "NaN", "Infinity", "-Infinity"]),
    ]
    by_hint: dict[Any, CoreSchema] = {
        int: core_schema.int_schema(ge=0, lt=_LARGEST, strict=True),
        float: core_schema.float_schema(ge=0, lt=1e11, strict=True),  # all are seconds
        str: text,
        bool: flag,
        list[str]: core_schema.list_schema(text),
        dict[str, str]: core_schema.dict_schema(text, text),
        dict[str, Any]: core_schema.dict_schema(text),
        Metrics: core_schema.dict_schema(text, core_schema.union_schema(metric)),
    }
    return by_hint[hint]
