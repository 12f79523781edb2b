"""The two formats of a file of tensors.

torch.save    a zip that holds one pickle and a record for each storage
safetensors   a JSON header, then the tensors end to end, with no checksum
"""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.checkpoints.layouts.pickles import Call, count, read_pickle
from orchestrator.checkpoints.layouts.spans import BLOCK, ByteSpan, DamageError, Scan, SpanFile, UncheckedError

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
_SCAN_SIZE = 64 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, OSError, EOFError, ValueError, RuntimeError, OverflowError)


@dataclass(frozen=True)
class TorchFile:
    span: ByteSpan
    records: dict[str, zipfile.ZipInfo]  # by their names below the archive's one top folder
    value: Any = None
    caveat: str | None = None  # why `value` is not known

    def locate(self, name: str) -> ByteSpan:
        """The bytes of a record, as they are stored."""
        record = self.records[name]
        header = self.span.part(record.header_offset, _LOCAL_HEADER.size).read()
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
        """Checksums, in batches, so that one large file keeps several cores busy."""
        bare = replace(self, value=None)  # the scans of every file of a checkpoint are held at once
        batch, size = [], 0
        for index, (name, record) in enumerate(self.records.items(), 1):
            batch.append(name)
            size += record.compress_size
            if size >= _SCAN_SIZE or index == len(self.records):
                yield Scan(size, partial(bare._compare_checksums, batch))
                batch, size = [], 0

    def _compare_checksums(self, names: list[str], progress: Callable[[int], None]) -> str | None:
        warning = None
        for name in names:
            record, checksum = self.records[name], 0
            if record.compress_type != zipfile.ZIP_STORED:  # repacked by another tool, which torch accepts
                with _archive(self.span) as archive, archive.open(record) as stream:
                    while stream.read(BLOCK):
                        pass
                progress(record.compress_size)
                continue
            for block in self.locate(name).blocks(progress):
                checksum = zlib.crc32(block, checksum)
            if checksum != record.CRC:
                if record.CRC:
                    raise DamageError(f"is damaged: its record {name} does not match its checksum")
                warning = "was written without checksums, so damage inside its tensors would go unseen"
        return warning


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


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    data: ByteSpan


def looks_like_safetensors(head: bytes) -> bool:
    return int.from_bytes(head[:8], "little") <= _LARGEST_HEADER and head[8:10] in (b'{"', b"{}")


def read_safetensors(span: ByteSpan) -> dict[str, Entry]:
    length = int.from_bytes(span.part(0, 8).read(), "little")
    if not 0 < length <= _LARGEST_HEADER:
        raise DamageError("does not begin with a safetensors header")
    text = span.part(8, length).read()
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        listed: list[Any] = [(name, e["dtype"], tuple(e["shape"]), *e["data_offsets"]) for name, e in header.items()]
        if any(count(number) is None for _, _, shape, begin, end in listed for number in (*shape, begin, end)):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise DamageError("has a garbled header") from None
    start = 8 + length
    size = start + max((end for *_, end in listed), default=0)
    if span.size != size:
        fault = "is cut short" if span.size < size else "is too long"
        raise DamageError(f"{fault}: it has {span.size} bytes, and its header describes {size}")
    return {name: Entry(str(dtype), shape, span.part(start + a, b - a)) for name, dtype, shape, a, b in listed}


def entry_scans(entries: dict[str, Entry]) -> Iterator[Scan]:
    for entry in entries.values():
        yield Scan(entry.data.size, partial(_look_for_holes, entry))


def _look_for_holes(entry: Entry, progress: Callable[[int], None]) -> str | None:
    """A lost write reads as whole pages of zeros. So can a padding row or a pruned layer, hence only a warning."""
    suspect = len(entry.shape) > 1 and entry.dtype.startswith(("F", "BF"))
    lead = min(-entry.data.start % len(_PAGE), entry.data.size)
    progress(lead)
    found = False
    for block in entry.data.part(lead, entry.data.size - lead).blocks(progress):
        found = found or (suspect and any(block.startswith(_PAGE, at) for at in range(0, len(block), len(_PAGE))))
    return "has whole blocks of zeros in a matrix, and no checksum to tell whether they belong" if found else None
