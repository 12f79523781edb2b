"""The tensors of a distributed checkpoint, each put together from the boxes that the ranks saved."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.layouts import dcp
from orchestrator.checkpoints.layouts.pickles import dig, fields
from orchestrator.checkpoints.layouts.safetensors_file import looks_like_safetensors
from orchestrator.checkpoints.layouts.spans import DamageError, Span
from orchestrator.checkpoints.weights import from_torch
from orchestrator.checkpoints.weights.choice import choose, nest
from orchestrator.checkpoints.weights.tensors import WIDTHS, Tensor, View, refusal

Shape = tuple[int, ...]


def weights(folder: Path, item: str | None, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
    described: dict[str, Any] = {}
    paths: dict[str, Any] = {}
    places: dict[str, dict[Shape, Any]] = defaultdict(dict)
    listings = dcp.metadata_files([path.name for path in folder.iterdir()])
    if not listings:
        raise DamageError(".metadata is missing")
    for listing in listings:
        metadata = dcp.read_metadata(Span.whole(folder / listing))
        described |= fields(dig(metadata, "state_dict_metadata"))
        paths |= fields(dig(metadata, "planner_data"))  # how the keys were nested, which their dots do not tell
        for index, place in fields(dig(metadata, "storage_data")).items():
            if dig(index, "offset") is not None:
                places[dig(index, "fqn")][from_torch.shape_of(dig(index, "offset"))] = place
    keys = [key for key, each in described.items() if dig(each, "size") is not None]
    nested = nest((paths[key] if isinstance(paths.get(key), tuple) else [key], key) for key in keys)
    path, chosen = choose(nested, item, notes)
    return path, {name: _tensor(folder, key, described[key], places[key]) for name, key in chosen.items()}


def _tensor(folder: Path, key: str, described: Any, places: dict[Shape, Any]) -> Tensor:
    match getattr(dig(described, "properties"), "state", None):
        case (given, *_) | {"dtype": given}:
            dtype = from_torch.dtype_of(key, given)
        case _:
            raise DamageError(f".metadata does not give the type of {key}")
    shape = from_torch.shape_of(dig(described, "size"))
    return Tensor(dtype, shape, math.prod(shape) * WIDTHS[dtype], partial(_pieces, folder, key, dtype, shape, places))


def _pieces(folder: Path, key: str, dtype: str, shape: Shape, places: dict[Shape, Any]) -> Iterator[tuple[int, bytes]]:
    for corner, place in sorted(places.items()):
        span = Span.whole(folder / dig(place, "relative_path"))
        if dig(place, "transform_descriptors") or looks_like_safetensors(span.head(16)):
            raise refusal(f"{span.path.name} is compressed, or not in DCP's default format")
        file = from_torch.load(span.part(dig(place, "offset"), dig(place, "length")))
        box = from_torch.view(file, key, file.value)
        if box.elements:
            yield from _place(key, box, corner, dtype, shape)


def _place(key: str, box: View, corner: Shape, dtype: str, shape: Shape) -> Iterator[tuple[int, bytes]]:
    sizes = (1,) * (len(shape) - len(box.shape)) + box.shape  # Megatron stacks its layers along axes of their own
    fits = len(corner) == len(sizes) == len(shape) and all(
        a + n <= m for a, n, m in zip(corner, sizes, shape, strict=True)
    )
    if box.dtype != dtype or not fits:
        raise refusal(f"a part of {key} does not fit the whole that .metadata describes")
    strides = [math.prod(shape[axis + 1 :]) * WIDTHS[dtype] for axis in range(len(shape))]
    # From the last axis that is cut, the box's bytes are adjacent in the whole too.
    cut = max((axis for axis in range(len(shape)) if sizes[axis] != shape[axis]), default=0)
    run = math.prod(sizes[cut:]) * WIDTHS[dtype]
    origin = sum(at * stride for at, stride in zip(corner, strides, strict=True))
    rows = itertools.product(*map(range, sizes[:cut]))
    position = left = 0
    for block in box.blocks():
        used = 0
        while used < len(block):
            if not left:
                position, left = origin + sum(at * stride for at, stride in zip(next(rows), strides, strict=False)), run
            piece = block[used : used + left]
            yield position, piece
            position, left, used = position + len(piece), left - len(piece), used + len(piece)
