"""Moving and casting the tensors in a batch of any shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch


def to_device(batch: Any, device: torch.device) -> Any:
    return _changed(batch, lambda tensor: tensor.to(device, non_blocking=True))


def pinned(batch: Any, device: torch.device) -> Any:
    """In memory from which a GPU can fetch it while the host goes on."""

    def pin(tensor: torch.Tensor) -> torch.Tensor:
        plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.requires_grad)
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor) if plain else tensor

    return _changed(batch, pin) if device.type == "cuda" else batch


def cast_inputs(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Only what is passed to the model, so that a loss sees its targets unrounded."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    model.register_forward_pre_hook(lambda _, *given: _changed(given, cast), with_kwargs=True)


def _changed(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: _changed(value, change) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [_changed(value, change) for value in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
