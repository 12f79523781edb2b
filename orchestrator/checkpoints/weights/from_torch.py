"""The tensors of a torch.save file, and those of a distributed checkpoint, put together from the ranks' boxes."""

import itertools
import math
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.layouts import dcp
from orchestrator.checkpoints.layouts.pickles import Call, count, dig, fields
from orchestrator.checkpoints.layouts.spans import ByteSpan, DamageError
from orchestrator.checkpoints.layouts.tensor_files import (
    STORAGES,
    ZIP_MAGIC,
    TorchFile,
    looks_like_safetensors,
    read_torch_file,
)
from orchestrator.checkpoints.weights.items import Tree, choose, nest
from orchestrator.checkpoints.weights.tensors import DTYPES, WIDTHS, Tensor, View, refusal

_DEEPEST = 64


def load(span: ByteSpan) -> TorchFile:
    name, head = span.path.name, span.head(4)
    if head.startswith(b"\x80"):
        raise refusal(f"{name} is a plain pickle or in torch's legacy format, which cannot be read safely")
    try:
        if head != ZIP_MAGIC:
            raise DamageError("does not begin as a torch.save file does")
        file = read_torch_file(span)
    except DamageError as error:
        raise DamageError(f"{name} {error}") from None
    if file.caveat:
        raise refusal(f"{name} {file.caveat}")
    if any(record.compress_type != zipfile.ZIP_STORED for record in file.records.values()):
        raise refusal(f"{name} has been compressed since torch wrote it")
    if "byteorder" in file.records and file.locate("byteorder").head(3) == b"big":
        raise refusal(f"{name} was written on a big-endian machine")
    return file


def file_weights(file: TorchFile, item: str | None, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
    path, chosen = choose(tree(file.value), item, notes, is_model=_is_module(file.value))
    return path, {name: view(file, name, call).tensor() for name, call in chosen.items()}


def tree(value: Any) -> Tree:
    """The parts of a saved value that hold tensors, without any optimizer."""
    seen: dict[int, Tree] = {}

    def visit(node: Any, depth: int) -> Tree:
        if id(node) not in seen:
            seen[id(node)] = {}  # what a cycle finds
            children = _children(node) if depth < _DEEPEST else {}
            found = {str(key): each if is_tensor(each) else visit(each, depth + 1) for key, each in children.items()}
            seen[id(node)] = {key: each for key, each in found.items() if each}
        return seen[id(node)]

    return visit(value, 0)


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    members = fields(node)
    if _is_module(node):
        return {
            key: each
            for kind in ("_parameters", "_buffers", "_modules")
            for key, each in fields(members.get(kind)).items()
        }
    is_mapping = isinstance(node, dict) or (isinstance(node, Call) and node.items)
    return members if is_mapping and "param_groups" not in members else {}


def _is_module(value: Any) -> bool:
    return {"_parameters", "_modules"} <= fields(value).keys()


def is_tensor(value: Any) -> bool:
    return (
        isinstance(value, Call)
        and value.name.startswith("torch.")
        and ("._rebuild_" in value.name or value.name.endswith("Tensor"))
    )


def shape_of(size: Any) -> tuple[int, ...]:
    """From a torch.Size or a plain sequence."""
    numbers = size.arguments[0] if isinstance(size, Call) and size.arguments else size
    if not isinstance(numbers, list | tuple) or any(count(number) is None for number in numbers):
        raise DamageError("the shape of a tensor is garbled")
    return tuple(numbers)


def dtype_of(name: str, dtype: Any) -> str:
    kind = getattr(dtype, "name", "unknown").removeprefix("torch.")
    if kind not in DTYPES:
        raise refusal(f"{name} is of type {kind}, which safetensors does not have")
    return DTYPES[kind][0]


def view(file: TorchFile, name: str, call: Any) -> View:
    match getattr(call, "name", "").rpartition(".")[2], getattr(call, "arguments", ()):
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", (inner, *_):
            return view(file, name, inner)
        case "_rebuild_from_type_v2", (Call(name=function), Call(name="torch.Tensor"), tuple(arguments), _):
            return view(file, name, Call(function, arguments))
        case "_rebuild_tensor_v2", (storage, int(offset), size, strides, _, _, *flags) if not any(flags):
            dtype = None
        case "_rebuild_tensor_v3", (storage, int(offset), size, strides, _, _, given, *flags) if not any(flags):
            dtype = dtype_of(name, given)
        case _:
            raise refusal(f"{name} is not a plain tensor: it is sharded, sparse, quantized or of a class of its own")
    match storage:
        case Call(arguments=(("storage", Call(name=kind), str(key), _, _),)):
            kind = kind.rpartition(".")[2]
        case _:
            raise DamageError(f"the storage of {name} is garbled")
    if dtype is None and kind not in STORAGES:
        raise refusal(f"{name} is in a {kind}, whose type safetensors does not have")
    dtype, shape, steps = dtype or STORAGES[kind][0], shape_of(size), shape_of(strides)
    if len(shape) != len(steps):
        raise DamageError(f"the shape of {name} is garbled")
    reach = 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    record = file.locate(f"data/{key}")
    return View(dtype, shape, steps, record.part(offset * WIDTHS[dtype] if reach else 0, reach * WIDTHS[dtype]))


Dimensions = tuple[int, ...]


def dcp_weights(folder: Path, item: str | None, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
    described: dict[str, Any] = {}
    paths: dict[str, Any] = {}
    places: dict[str, dict[Dimensions, Any]] = defaultdict(dict)
    listings = dcp.metadata_files([path.name for path in folder.iterdir()])
    if not listings:
        raise DamageError(".metadata is missing")
    for listing in listings:
        metadata = dcp.read_metadata(ByteSpan.whole(folder / listing))
        described |= fields(dig(metadata, "state_dict_metadata"))
        paths |= fields(dig(metadata, "planner_data"))  # how the keys were nested, which their dots do not tell
        for index, place in fields(dig(metadata, "storage_data")).items():
            if dig(index, "offset") is not None:
                places[dig(index, "fqn")][shape_of(dig(index, "offset"))] = place
    keys = [key for key, each in described.items() if dig(each, "size") is not None]
    nested = nest((paths[key] if isinstance(paths.get(key), tuple) else [key], key) for key in keys)
    path, chosen = choose(nested, item, notes)
    return path, {name: _assembled(folder, key, described[key], places[key]) for name, key in chosen.items()}


def _assembled(folder: Path, key: str, described: Any, places: dict[Dimensions, Any]) -> Tensor:
    match getattr(dig(described, "properties"), "state", None):
        case (given, *_) | {"dtype": given}:
            dtype = dtype_of(key, given)
        case _:
            raise DamageError(f".metadata does not give the type of {key}")
    shape = shape_of(dig(described, "size"))
    return Tensor(dtype, shape, math.prod(shape) * WIDTHS[dtype], partial(_pieces, folder, key, dtype, shape, places))


def _pieces(
    folder: Path, key: str, dtype: str, shape: Dimensions, places: dict[Dimensions, Any]
) -> Iterator[tuple[int, bytes]]:
    for corner, place in sorted(places.items()):
        span = ByteSpan.whole(folder / dig(place, "relative_path"))
        if dig(place, "transform_descriptors") or looks_like_safetensors(span.head(16)):
            raise refusal(f"{span.path.name} is compressed, or not in DCP's default format")
        file = load(span.part(dig(place, "offset"), dig(place, "length")))
        box = view(file, key, file.value)
        if box.elements:
            yield from _place(key, box, corner, dtype, shape)


def _place(key: str, box: View, corner: Dimensions, dtype: str, shape: Dimensions) -> Iterator[tuple[int, bytes]]:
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
