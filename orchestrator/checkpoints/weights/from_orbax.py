"""Orbax's weights: a copy of the item that holds them, and safetensors where TensorStore is installed."""

import importlib.util
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.layouts import ocdbt, orbax
from orchestrator.checkpoints.layouts.pickles import dig
from orchestrator.checkpoints.layouts.spans import ByteSpan
from orchestrator.checkpoints.layouts.survey import Survey, read_json
from orchestrator.checkpoints.weights.items import (
    Tree,
    ambiguous,
    choose,
    flatten,
    is_training_state,
    names_weights,
    nest,
    unknown_item,
)
from orchestrator.checkpoints.weights.tensors import DTYPES, Output, Tensor, WeightsError, in_order, refusal

_INSTALL = "pip install 'trainonce[orbax]'"
_SLAB = 256 << 20


def write(survey: Survey, item: str | None, output: Output) -> str:
    name, inner = _choose_item([tree[:-1] for tree in orbax.trees(survey)], item)
    folder, prefix = survey.folder / name, f"{name}/" if name else ""
    if prefix + orbax.TREE_METADATA not in survey.files:
        raise refusal(f"{prefix}{orbax.TREE_METADATA} is missing, as in early releases of Orbax")
    metadata = read_json(ByteSpan.whole(folder / orbax.TREE_METADATA))
    tree: Tree = nest((path, ".".join(path)) for path in orbax.arrays(metadata))
    path, chosen = choose(tree, inner, output.notes, is_model=names_weights(name), modules_nest=True)

    # Arrays cannot be taken out of an item, so one that holds more than weights is not copied.
    copied = len(chosen) == len(flatten(tree))
    if copied:
        for file in survey.under(prefix):
            output.copy(folder / file, f"{name or 'params'}/{file}")
        output.notes.append(f"Orbax can restore {name or 'params'}/ on its own.")
    if importlib.util.find_spec("tensorstore"):
        store = "ocdbt" if prefix + ocdbt.MANIFEST in survey.files else "file"
        driver = "zarr3" if dig(metadata, "use_zarr3") else "zarr"
        output.write({key: _tensor(folder, array, store, driver) for key, array in chosen.items()}, framework="flax")
    elif copied:
        output.notes.append(f"No safetensors were written, which takes TensorStore: {_INSTALL}")
    else:
        raise WeightsError(
            f"its weights share an item with other state, and parting them takes TensorStore: {_INSTALL}"
        )
    return "the item " + ".".join(filter(None, (name, path))) if name or path else "the whole tree"


def _choose_item(names: list[str], item: str | None) -> tuple[str, str | None]:
    """The item's folder, and what is asked for inside it."""
    if "" in names:
        return "", item
    if item:
        for name in sorted(names, key=len, reverse=True):
            if item == name or item.startswith((f"{name}.", f"{name}/")):
                return name, item[len(name) + 1 :] or None
        raise unknown_item(item, names)
    candidates = [name for name in names if not is_training_state(name)]
    usual = list(filter(names_weights, candidates)) or candidates
    if len(usual) > 1:
        raise ambiguous(usual)
    if not usual:
        raise WeightsError("it has no item with model weights. Export a checkpoint that has them.")
    return usual[0], None


def _tensor(folder: Path, array: str, store: str, driver: str) -> Tensor:
    import tensorstore

    files = {"driver": "file", "path": f"{folder.absolute()}/"}
    place = {"driver": "ocdbt", "base": files, "path": f"{array}/"}
    if store == "file":
        place = {"driver": "file", "path": f"{folder.absolute()}/{array}/"}
    try:
        opened = tensorstore.open({"driver": driver, "kvstore": place}, read=True, open=True).result()
    except ValueError as error:
        raise _unreadable(array, error) from None
    if opened.dtype.name not in DTYPES:
        raise refusal(f"{array} is of type {opened.dtype.name}, which safetensors does not have")
    dtype, width = DTYPES[opened.dtype.name]
    return in_order(dtype, tuple(opened.shape), partial(_slabs, array, opened, width))


def _slabs(array: str, opened: Any, width: int) -> Iterator[bytes]:
    shape = opened.shape
    if math.prod(shape) * width > _SLAB:
        rows = _SLAB // (math.prod(shape[1:]) * width)
        for row in range(0, shape[0], rows or 1):
            yield from _slabs(array, opened[row : min(row + rows, shape[0])] if rows else opened[row], width)
        return
    try:
        yield opened.read().result().tobytes()
    except ValueError as error:
        raise _unreadable(array, error) from None


def _unreadable(array: str, error: ValueError) -> WeightsError:
    return WeightsError(
        f"TensorStore cannot read {array}: {str(error).partition(' [')[0]}. Run `trainonce verify` on it."
    )
