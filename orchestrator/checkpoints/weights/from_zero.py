"""DeepSpeed's weights: whole in one file up to ZeRO-2, and spread over every rank's files in ZeRO-3."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.layouts import deepspeed
from orchestrator.checkpoints.layouts.pickles import dig, fields
from orchestrator.checkpoints.layouts.spans import ByteSpan, DamageError
from orchestrator.checkpoints.layouts.survey import ranks
from orchestrator.checkpoints.layouts.tensor_files import TorchFile
from orchestrator.checkpoints.weights import from_torch
from orchestrator.checkpoints.weights.items import flatten
from orchestrator.checkpoints.weights.tensors import WIDTHS, Tensor, View, in_order, refusal

_WHOLE = "mp_rank_00_model_states.pt"


def weights(tag: Path, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
    names = [path.name for path in tag.iterdir()]
    if any(name.startswith(("layer_", "expert_", "expp_rank_")) for name in names):
        raise refusal("its model is split into pipeline stages or experts")
    if any(match and int(match[2]) for match in map(deepspeed.MODEL.fullmatch, names)):
        raise refusal("its model is split over tensor-parallel ranks, and the files do not say along which axes")
    first = _load(tag, _WHOLE if _WHOLE in names else f"zero_pp_rank_0_{_WHOLE}")
    if any("autoep_layers" in str(key) and value for key, value in fields(first.value).items()):
        raise refusal("its model is split into experts")
    if _WHOLE in names:
        module = flatten(from_torch.tree(dig(first.value, "module")))
        return _WHOLE, {name: from_torch.view(first, name, call).tensor() for name, call in module.items()}

    bf16 = "bf16_" if any(name.startswith("bf16_zero_pp_rank_") for name in names) else ""
    shard = f"{bf16}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt"
    recorded = dig(_load(tag, shard.format(0)).value, "optimizer_state_dict", "partition_count")
    world_size = ranks(max(recorded, default=None) if isinstance(recorded, list) else recorded)
    if world_size is None:
        raise DamageError(f"{shard.format(0)} does not say how many ranks share the weights")
    masters = [_masters(_load(tag, shard.format(rank))) for rank in range(world_size)]
    tensors = {**_buffers(first), **_frozen(tag, first, world_size), **_trained(first, masters)}
    for alias, name in fields(dig(first.value, "shared_params")).items():
        if name in tensors:
            tensors[alias] = tensors[name]
    if lacking := [name for name in flatten(from_torch.tree(dig(first.value, "module"))) if name not in tensors]:
        notes.append(f"The shards do not hold {len(lacking)} of the model's tensors, such as {lacking[0]}.")
    notes.append("The trained weights are the optimizer's fp32 master copy.")
    return f"the ZeRO-3 shards of {world_size} ranks", tensors


def _load(tag: Path, name: str) -> TorchFile:
    return from_torch.load(ByteSpan.whole(tag / name))


def _masters(file: TorchFile) -> list[View]:
    groups = dig(file.value, "optimizer_state_dict", "fp32_flat_groups")
    if not isinstance(groups, list) or not groups or not all(map(from_torch.is_tensor, groups)):
        raise refusal(f"{file.span.path.name} holds no master weights, as with NVMe offload")
    return [from_torch.view(file, "fp32_flat_groups", group) for group in groups]


def _buffers(file: TorchFile) -> dict[str, Tensor]:
    module = fields(dig(file.value, "module"))
    names = [name for name in dig(file.value, "buffer_names") or () if name in module]
    return {name: from_torch.view(file, name, module[name]).tensor() for name in names}


def _frozen(tag: Path, first: TorchFile, world_size: int) -> dict[str, Tensor]:
    """The optimizer has no copy of these. Each rank saves its slice beside the model's buffers."""
    shapes = fields(dig(first.value, "frozen_param_shapes"))
    slices: dict[str, list[list[View]]] = {name: [] for name in shapes}
    for rank in range(world_size if shapes else 0):
        file = _load(tag, f"zero_pp_rank_{rank}_{_WHOLE}")
        for name in shapes:
            slices[name].append([from_torch.view(file, name, dig(file.value, "frozen_param_fragments", name))])
    return {name: _joined(size, slices[name], 0) for name, size in shapes.items()}


def _trained(first: TorchFile, masters: list[list[View]]) -> dict[str, Tensor]:
    """A rank's masters are its slices of the parameters, end to end, in the order of `param_shapes`."""
    groups = dig(first.value, "param_shapes")
    tensors, offset = {}, 0
    for group in groups if isinstance(groups, list) else [groups]:
        for name, size in fields(group).items():
            tensors[name] = _joined(size, masters, offset)
            offset += _share(math.prod(tensors[name].shape), len(masters))
    for rank, views in enumerate(masters):
        if (held := sum(view.elements for view in views)) != offset:
            raise refusal(f"rank {rank} holds {held} master weights, and the model's shapes call for {offset}")
    return tensors


def _share(elements: int, world_size: int) -> int:
    """Every rank gets as many, and the last ones are padded."""
    return -(-elements // world_size)


def _joined(size: Any, by_rank: Sequence[Sequence[View]], offset: int) -> Tensor:
    shape, dtype = from_torch.shape_of(size), by_rank[0][0].dtype
    return in_order(dtype, shape, partial(_gather, by_rank, offset, math.prod(shape), dtype))


def _gather(by_rank: Sequence[Sequence[View]], offset: int, elements: int, dtype: str) -> Iterator[bytes]:
    share, width = _share(elements, len(by_rank)), WIDTHS[dtype]
    for rank, views in enumerate(by_rank):
        begin, end = offset, offset + min(share, elements - rank * share)
        for view in views:
            low, high = max(begin, 0), min(end, view.elements)
            if low < high:
                if view.dtype != dtype or not view.is_contiguous():
                    raise refusal(f"the slices of rank {rank} are not laid out as ZeRO-3 does it")
                yield from view.storage.part(low * width, (high - low) * width).blocks()
            begin, end = begin - view.elements, end - view.elements
