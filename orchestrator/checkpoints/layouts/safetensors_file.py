"""The safetensors format: a JSON header, then the tensors end to end, with no checksum."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator.checkpoints.layouts.pickles import count
from orchestrator.checkpoints.layouts.spans import DamageError, Scan, Span

_LARGEST_HEADER = 100_000_000  # the format's own limit
_PAGE = bytes(4096)


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    data: Span


def looks_like_safetensors(head: bytes) -> bool:
    return int.from_bytes(head[:8], "little") <= _LARGEST_HEADER and head[8:10] in (b'{"', b"{}")


def read_safetensors(span: Span) -> dict[str, Entry]:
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


def scans(entries: dict[str, Entry]) -> Iterator[Scan]:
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
