"""The two formats of a file of tensors.

torch.save    a zip that holds one pickle and a record for each storage
safetensors   a JSON header, then the tensors end to end, with no checksum
"""

import io
import itertools
import json
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.checkpoints.layouts.checksums import Checksum
from orchestrator.checkpoints.layouts.collector import collector_paused
from orchestrator.checkpoints.layouts.pickles import Call, count, read_pickle
from orchestrator.checkpoints.layouts.spans import (
    BLOCK,
    ByteSpan,
    DamageError,
    ReadSpan,
    Scan,
    SpanFile,
    UncheckedError,
)

ZIP_MAGIC = b"PK\x03\x04"
# The class of a storage -> the safetensors name of its elements, and their size.
STORAGES = {
    "DoubleStorage": ("F64", 8),
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "ShortStorage": ("I16", 2),
    "CharStorage": ("I8", 1),
    "ByteStorage": ("U8", 1),
    "BoolStorage": ("BOOL", 1),
    "ComplexFloatStorage": ("C64", 8),
}
_BOOKKEEPING = {"version", "byteorder", ".format_version", ".storage_alignment", ".data/serialization_id"}
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_BATCH_SIZE = 64 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, OSError, EOFError, ValueError, RuntimeError, OverflowError)


@dataclass(frozen=True)
class TorchFile:
    span: ByteSpan
    records: dict[str, zipfile.ZipInfo]  # by their names below the archive's one top folder
    value: Any = None
    caveat: str | None = None  # why `value` is not known

    def locate(self, name: str, read: ReadSpan = ByteSpan.blocks) -> ByteSpan:
        """The bytes of a record, as they are stored."""
        record = self.records[name]
        header = next(read(self.span.part(record.header_offset, _LOCAL_HEADER.size)))
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        if magic != ZIP_MAGIC:
            raise DamageError(f"is damaged: the header of its record {name} is overwritten")
        return self.span.part(record.header_offset + len(header) + name_size + extra_size, record.compress_size)

    def number(self, value: Any) -> float | None:
        """The value of a counter, be it a plain number or a float32 tensor with no dimensions."""
        match value:
            case int() | float():
                return value
            case Call(arguments=(Call(arguments=((_, Call(name="torch.FloatStorage"), key, *_),)), int(at), (), *_)):
                record = self.records.get(f"data/{key}")
                if record and record.compress_type == zipfile.ZIP_STORED:
                    return float(struct.unpack("<f", self.locate(f"data/{key}").part(4 * at, 4).read())[0])
        return None

    def scans(self) -> Iterator[Scan]:
        bare = replace(self, value=None)  # the scans of every file of a checkpoint are held at once
        return itertools.chain(bare._of_stored_records(), bare._of_packed_records())

    def _of_stored_records(self) -> Iterator[Scan]:
        for name, record in self.records.items():
            if record.compress_type == zipfile.ZIP_STORED:
                # Only its own header says how much padding it has, and that is read in its turn.
                size = _LOCAL_HEADER.size + record.compress_size
                about = ByteSpan(self.span.path, self.span.start + record.header_offset, size)
                yield Scan(about, partial(self._check_record, name), partial(self._split_record, name))

    def _check_record(self, name: str, read: ReadSpan) -> str | None:
        data = self.locate(name, read)
        return self._check_part(name, Checksum(data.size), 0, data, read)

    def _split_record(self, name: str, size: int) -> Iterator[Scan]:
        """One tensor can be most of a checkpoint, as ZeRO's flat state is."""
        data = self.locate(name)
        checksum = Checksum(data.size)
        for part in data.cut(size) if data.size else [data]:
            yield Scan(part, partial(self._check_part, name, checksum, part.start - data.start, part))

    def _check_part(self, name: str, checksum: Checksum, offset: int, part: ByteSpan, read: ReadSpan) -> str | None:
        stated = self.records[name].CRC
        if checksum.add(offset, read(part)) in (None, stated):
            return None
        if stated:
            raise DamageError(f"is damaged: its record {name} does not match its checksum")
        return "was written without checksums, so damage inside its tensors would go unseen"

    def _of_packed_records(self) -> Iterator[Scan]:
        """Another tool has repacked them, which torch accepts. zipfile reads those itself, a batch on each core."""
        packed = [record for record in self.records.values() if record.compress_type != zipfile.ZIP_STORED]
        for number, batch in itertools.groupby(packed, lambda record: record.header_offset // _BATCH_SIZE):
            place = ByteSpan(self.span.path, self.span.start + number * _BATCH_SIZE, 0)
            yield Scan(place, partial(self._unpack, [*batch]))

    def _unpack(self, records: list[zipfile.ZipInfo], _: ReadSpan) -> None:
        with _archive(self.span) as archive:
            for record in records:
                with archive.open(record) as stream:
                    while stream.read(BLOCK):
                        pass


@collector_paused()
def read_torch_file(span: ByteSpan) -> TorchFile:
    with _archive(span) as archive:
        records = {record.filename.split("/", 1)[-1]: record for record in archive.infolist() if not record.is_dir()}
        if "data.pkl" not in records:
            if records.keys() <= _BOOKKEEPING:
                raise DamageError("is a well-formed zip with nothing saved in it: the save was interrupted")
            foreign = {record.filename: record for record in archive.infolist()}
            return TorchFile(span, foreign, caveat="is a zip, but not one that torch.save wrote")
        index = records["data.pkl"]
        try:
            if index.compress_type == zipfile.ZIP_STORED:  # zipfile would refuse one written without a checksum
                with io.BufferedReader(SpanFile(TorchFile(span, records).locate("data.pkl"))) as stream:
                    pickle = read_pickle(stream)
            else:
                with archive.open(index) as packed:
                    pickle = read_pickle(packed)
        except UncheckedError as error:
            return TorchFile(span, records, caveat=str(error))
    needed = dict(filter(None, map(_storage, pickle.references)))
    if lacking := needed.keys() - records.keys():
        raise DamageError(f"lacks the data of {len(lacking)} of its {len(needed)} tensors: the save was interrupted")
    for name, size in needed.items():
        if records[name].file_size < size:
            raise DamageError(f"has {records[name].file_size} bytes in its record {name}, whose tensor needs {size}")
    return TorchFile(span, records, pickle.value)


def _storage(reference: Any) -> tuple[str, int] | None:
    match reference:
        case ("storage", Call(name=kind), str(key), _, elements):
            return f"data/{key}", (count(elements) or 0) * STORAGES.get(kind.rpartition(".")[2], ("", 1))[1]
    return None


@contextmanager
def _archive(span: ByteSpan) -> Iterator[zipfile.ZipFile]:
    with SpanFile(span) as window:
        opened = False
        try:
            with zipfile.ZipFile(window) as archive:
                opened = True
                yield archive
        except _ZIP_ERRORS as error:
            if window.failure:
                raise window.failure from None
            if isinstance(error, OSError) and error.filename:  # from another look at the same file
                raise
            cause = "a compressed record cannot be unpacked" if opened else "its zip directory is missing or garbled"
            raise DamageError(f"is cut short or damaged: {cause}") from None


_LARGEST_HEADER = 100_000_000  # the format's own limit
_PAGE = bytes(4096)


@dataclass(frozen=True, slots=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    data: ByteSpan


def looks_like_safetensors(head: bytes) -> bool:
    return int.from_bytes(head[:8], "little") <= _LARGEST_HEADER and head[8:10] in (b'{"', b"{}")


@collector_paused()
def read_safetensors(span: ByteSpan) -> dict[str, Entry]:
    length = int.from_bytes(span.part(0, 8).read(), "little")
    if not 0 < length <= _LARGEST_HEADER:
        raise DamageError("does not begin with a safetensors header")
    text, start = span.part(8, length).read(), 8 + length
    shared: dict[Any, Any] = {}  # most tensors are of a few kinds

    def entry(said: dict[str, Any]) -> Entry | dict[str, Any]:
        """As each is parsed: held all at once, their dicts and lists would take several times the memory."""
        if type(said.get("data_offsets")) is not list:
            return said
        kind, (begin, end) = (str(said["dtype"]), tuple(said["shape"])), said["data_offsets"]
        if None in map(count, (*kind[1], begin, end, end - begin)):
            raise ValueError
        dtype, shape = shared.setdefault(kind, kind)
        return Entry(dtype, shape, ByteSpan(span.path, span.start + start + begin, end - begin))

    try:
        entries: dict[str, Entry] = json.loads(text, object_hook=entry)
        entries.pop("__metadata__", None)
        size = max((each.data.end - span.start for each in entries.values()), default=start)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise DamageError("has a garbled header") from None
    if span.size != size:
        fault = "is cut short" if span.size < size else "is too long"
        raise DamageError(f"{fault}: it has {span.size} bytes, and its header describes {size}")
    return entries


def entry_scans(entries: dict[str, Entry]) -> Iterator[Scan]:
    for entry in entries.values():
        lead = -entry.data.start % len(_PAGE)
        if len(entry.shape) > 1 and entry.dtype.startswith(("F", "BF")) and entry.data.size >= lead + len(_PAGE):
            pages = entry.data.part(lead, entry.data.size - lead)
            yield Scan(pages, partial(_look_for_holes, pages), partial(_split_matrix, pages))


def _split_matrix(pages: ByteSpan, size: int) -> Iterator[Scan]:
    return (Scan(part, partial(_look_for_holes, part)) for part in pages.cut(size))


def _look_for_holes(pages: ByteSpan, read: ReadSpan) -> str | None:
    """A lost write reads as whole pages of zeros. So can a padding row or a pruned layer, hence only a warning."""
    for block in read(pages):
        firsts, page = bytes(block[:: len(_PAGE)]), -1
        while (page := firsts.find(0, page + 1)) >= 0:
            if block[page * len(_PAGE) : (page + 1) * len(_PAGE)] == _PAGE:
                return "has whole blocks of zeros in a matrix, and no checksum to tell whether they belong"
    return None
