"""The torch.save format: a zip that holds one pickle and a record for each storage."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.checkpoints.layouts.pickles import Call, count, read_pickle
from orchestrator.checkpoints.layouts.spans import BLOCK, DamageError, Scan, Span, UncheckedError, Window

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
    span: Span
    records: dict[str, zipfile.ZipInfo]  # by their names below the archive's one top folder
    value: Any = None
    caveat: str | None = None  # why `value` is not known

    def locate(self, name: str) -> Span:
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


def read_torch_file(span: Span) -> TorchFile:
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
                with io.BufferedReader(Window(TorchFile(span, records).locate("data.pkl"))) as stream:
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
def _archive(span: Span) -> Iterator[zipfile.ZipFile]:
    with Window(span) as window:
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
