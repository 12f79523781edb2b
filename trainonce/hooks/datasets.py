"""What a contract says of a data set. Working it out loads no sample and spends no random number."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from trainonce.hashing import hash_json

_ROWS = 16
_VALUES = 256  # of each row
_DEPTH = 4


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def digest_of(value: Any) -> str | None:
    return hash_json(value)[:12] if value else None


def rows_of(data: Any) -> str | None:
    return digest_of(_rows(data, length_of(data), _DEPTH))


def _rows(data: Any, length: int | None, depth: int) -> Any:
    """A few rows from wherever a dataset keeps them. Its own `__getitem__` may augment, count or be slow."""
    if not length or not depth or isinstance(data, str) or not (isinstance(data, Mapping) or length_of(data) == length):
        return None
    places = sorted({n * (length - 1) // (_ROWS - 1) for n in range(_ROWS)})
    library = type(data).__module__.partition(".")[0]
    if library == "datasets" and hasattr(data, "with_format"):
        data = data.with_format(None)
        for name, feature in data.features.items():  # reading images and sound would decode them
            data = data.remove_columns(name) if hasattr(feature, "decode_example") else data
        return [_plain(data[place], _DEPTH) for place in places] if data.column_names else None
    if isinstance(data, list | tuple | range) or (library in ("torch", "numpy") and hasattr(data, "shape")):
        return [_plain(data[place], _DEPTH) for place in places]
    parts = dict(data) if isinstance(data, Mapping) else dict(getattr(data, "__dict__", {}))
    parts.update(enumerate(parts.pop("tensors")) if type(data).__name__ == "TensorDataset" else ())
    return sorted(filter(None, (digest_of(_rows(part, length, depth - 1)) for part in parts.values())))


def _plain(value: Any, depth: int) -> Any:
    """Whole numbers and text only: fractions differ between kinds of CPU, and folders between clusters."""
    if hasattr(value, "reshape") and hasattr(value, "tolist"):
        value = value.reshape(-1)[:_VALUES].tolist()
    if isinstance(value, str):
        return value.rpartition("/")[2][:_VALUES]
    if isinstance(value, Mapping) and depth:
        return {str(key): _plain(item, depth - 1) for key, item in itertools.islice(value.items(), _VALUES)}
    if isinstance(value, list | tuple) and depth:
        return [_plain(item, depth - 1) for item in value[:_VALUES]]
    return value if isinstance(value, int) else None
