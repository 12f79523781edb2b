"""What differs between two saves of one state, beyond times and paths."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FLEETING = re.compile(r"time|date|stamp|second|elapsed|duration|speed|path|dir|host|job|pid|random|rng", re.IGNORECASE)
_LARGEST_JSON = 1 << 26


def lost_state(one: Path, other: Path) -> str | None:
    """For files whose bytes differ. None unless tensors or numbers do. Random states are judged by their effect."""
    if re.search("random|rng|trainer_state", one.name):
        return None
    if zipfile.is_zipfile(one) and zipfile.is_zipfile(other):
        count = (_tensors(one) - _tensors(other)).total()
        return f"{count} of the tensors in {one.name}" if count else None
    if one.suffix == ".safetensors":
        return f"the tensors in {one.name}"
    try:
        values = [json.loads(path.read_bytes()) for path in (one, other) if path.stat().st_size < _LARGEST_JSON]
    except ValueError:
        return None
    keys = list(dict.fromkeys(_differing_numbers(values[0], values[1], ""))) if len(values) == 2 else []
    return f"{', '.join(keys[:5])} in {one.name}" if keys else None


def _tensors(path: Path) -> Counter[tuple[int, int]]:
    with zipfile.ZipFile(path) as archive:
        return Counter(
            (each.file_size, each.CRC) for each in archive.infolist() if re.search(r"/data/\d+$|\.npy$", each.filename)
        )


def _differing_numbers(one: Any, other: Any, key: str) -> Iterator[str]:
    if isinstance(one, dict) and isinstance(other, dict):
        for name in (name for name in one if name in other and not _FLEETING.search(name)):
            yield from _differing_numbers(one[name], other[name], f"{key}.{name}".lstrip("."))
    elif isinstance(one, list) and isinstance(other, list):
        for pair in zip(one, other, strict=False):
            yield from _differing_numbers(*pair, key)
    elif isinstance(one, int | float) and one != other:
        yield key or "the numbers"
