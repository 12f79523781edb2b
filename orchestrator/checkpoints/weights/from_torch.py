"""The tensors of a torch.save file."""

import zipfile
from typing import Any

from orchestrator.checkpoints.layouts.pickles import Call, count, fields
from orchestrator.checkpoints.layouts.spans import DamageError, Span
from orchestrator.checkpoints.layouts.torch_file import STORAGES, ZIP_MAGIC, TorchFile, read_torch_file
from orchestrator.checkpoints.weights.choice import Tree, choose
from orchestrator.checkpoints.weights.tensors import DTYPES, WIDTHS, Tensor, View, refusal

_DEEPEST = 64


def load(span: Span) -> TorchFile:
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


def weights(file: TorchFile, item: str | None, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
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
