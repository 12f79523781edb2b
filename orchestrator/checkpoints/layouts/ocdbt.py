"""TensorStore's OCDBT, where Orbax keeps arrays: a manifest, a tree of nodes, and values in data files."""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

from orchestrator.checkpoints.layouts.spans import BLOCK, ByteSpan, DamageError, ReadSpan, Scan, UncheckedError
from orchestrator.checkpoints.layouts.survey import Survey

MANIFEST = "manifest.ocdbt"
_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_HOLE = bytes(4096)
_LARGEST_NODE = 256 << 20
_NO_ROOT = 2**64 - 1


@dataclass(frozen=True)
class _Location:
    name: str
    base: str  # what the names inside a node are relative to
    offset: int
    size: int


class _IndexReader(io.BytesIO):
    def take(self, size: int) -> bytes:
        data = self.read(min(size, _LARGEST_NODE))
        if len(data) < size:
            raise DamageError("is garbled: its index ends too early")
        return data

    def number(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    def numbers(self, count: int) -> list[int]:
        return [self.number() for _ in range(count)]

    def files(self, base: str) -> list[tuple[str, str]]:
        count = self.number()
        shared = [0, *self.numbers(count - 1)][:count]
        rest, bases = self.numbers(count), self.numbers(count)
        found, path = [], b""
        for kept, added, base_size in zip(shared, rest, bases, strict=True):
            path = path[:kept] + self.take(added)
            found.append((base + path.decode(errors="replace"), base + path[:base_size].decode(errors="replace")))
        return found

    def places(self, files: list[tuple[str, str]], count: int, sizes: list[int] | None = None) -> list[_Location]:
        numbers, offsets = self.numbers(count), self.numbers(count)
        listed = zip(numbers, offsets, self.numbers(count) if sizes is None else sizes, strict=True)
        if any(number >= len(files) for number in numbers):
            raise DamageError("is garbled: its index refers to a file that it does not list")
        return [_Location(*files[number], offset, size) for number, offset, size in listed]


def check(survey: Survey, prefix: str) -> None:
    """Follow the newest version of the tree down to every value."""
    nodes: list[_Location] = []
    values: list[_Location] = []
    with survey.reading(prefix + MANIFEST):
        nodes += _root(_open(survey, prefix + MANIFEST, survey.span(prefix + MANIFEST), _MANIFEST_MAGIC), prefix)
    visited = set()
    while nodes:
        node = nodes.pop()
        if node not in visited and survey.require([node.name]):
            visited.add(node)
            with survey.reading(node.name):
                body = _open(survey, node.name, survey.span(node.name).part(node.offset, node.size), _NODE_MAGIC)
                is_leaf = body.take(1) == b"\x00"
                (values if is_leaf else nodes).extend(_entries(body, node.base, is_leaf))
    ends: dict[str, int] = {}
    for value in values:
        ends[value.name] = max(ends.get(value.name, 0), value.offset + value.size)
    survey.require(sorted(ends))
    for name in sorted(ends.keys() & survey.files.keys()):
        with survey.reading(name):
            survey.span(name).part(0, ends[name])
    for value in values:
        if survey.files.get(value.name, -1) >= ends[value.name]:
            survey.scan(value.name, [chunk_scan(survey.span(value.name).part(value.offset, value.size))])


def _open(survey: Survey, name: str, span: ByteSpan, magic: bytes) -> _IndexReader:
    head = span.part(0, 14).read()
    length = int.from_bytes(head[4:12], "little")
    if head[:4] != magic:
        raise DamageError("is damaged: the header of its index is overwritten")
    if length != span.size:
        raise DamageError(f"is cut short or garbled: its index has {span.size} bytes, and should have {length}")
    survey.scan(name, [Scan(span, partial(_compare_checksum, span))])
    version, compressed = head[12:]
    if version != 0 or compressed > 1:
        raise UncheckedError("is in a newer format, so the data files were not compared with it")
    body, blocks = _IndexReader(), span.part(14, span.size - 18).blocks()
    for block in _unpack(blocks) if compressed else blocks:
        if body.write(block) and body.tell() > _LARGEST_NODE:
            raise UncheckedError("holds an index too large to look into")
    body.seek(0)
    return body


def _root(body: _IndexReader, prefix: str) -> list[_Location]:
    body.take(16)  # the identity of the database
    kind, _, _ = body.numbers(3)
    if kind != 0:
        raise UncheckedError("keeps its versions in other files, so the data files were not compared with it")
    body.take(1)
    if body.number():
        body.take(4)  # the level of compression
    files = body.files(prefix)
    versions = body.number()
    body.numbers(versions)
    body.take(versions)
    return [place for place in body.places(files, versions)[-1:] if place.offset != _NO_ROOT]


def _entries(body: _IndexReader, base: str, is_leaf: bool) -> list[_Location]:
    files = body.files(base)
    count = body.number()
    body.numbers(count - 1)
    key_bytes = sum(body.numbers(count))
    body.numbers(0 if is_leaf else count)
    body.take(key_bytes)
    if not is_leaf:
        return body.places(files, count)
    sizes, kinds = body.numbers(count), body.numbers(count)
    elsewhere = [size for size, kind in zip(sizes, kinds, strict=True) if kind]  # small values lie in the node
    return body.places(files, len(elsewhere), elsewhere)


def _compare_checksum(span: ByteSpan, read: ReadSpan) -> None:
    import google_crc32c  # here, like zstd below, so that a job with another layout starts without it

    checksum = reduce(google_crc32c.extend, map(bytes, read(span.part(0, span.size - 4))), 0)
    if checksum != int.from_bytes(next(read(span.part(span.size - 4, 4))), "little"):
        raise DamageError("is damaged: its index does not match its checksum")


def _unpack(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The contents of the zstd frame that the blocks begin with, at most a block at a time."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    frame = zstd.ZstdDecompressor()
    try:
        for block in blocks:
            yield frame.decompress(block, BLOCK)
            while not (frame.eof or frame.needs_input):
                yield frame.decompress(b"", BLOCK)
            if frame.eof:
                return
    except zstd.ZstdError:
        raise DamageError("is damaged: its compressed data cannot be unpacked") from None
    raise DamageError("is cut short: its compressed data has no end")


def chunk_scan(chunk: ByteSpan) -> Scan:
    """A chunk of an array has no checksum, but damage usually breaks its compression, and zeros would compress."""

    def run(read: ReadSpan) -> str | None:
        head = chunk.head(16)
        compressed, suspect = head.startswith(_ZSTD_MAGIC), not any(head)

        def watched() -> Iterator[bytes]:
            nonlocal suspect
            for block in map(bytes, read(chunk)):
                suspect = suspect or (compressed and _HOLE in block)
                yield block

        blocks = watched()
        for _ in itertools.chain(_unpack(blocks) if compressed else (), blocks):
            pass
        return "has zeros where compressed data is expected, and no checksum to tell why" if suspect else None

    return Scan(chunk, run)
