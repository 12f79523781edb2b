"""The arithmetic that a language model's samples call for, and how much of it a card can do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# Dense bf16 TFLOP/s by the makers' data sheets. The first whose words are all in the card's name counts.
_PEAKS = {
    "A100": 312,
    "A800": 312,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "L40S": 362,
    "MI300X": 1307,
}


def peak_of(card: str) -> float | None:
    words = set(card.upper().replace("-", " ").split())
    return next((peak * 1e12 for name, peak in _PEAKS.items() if words >= set(name.split())), None)


def counter_for(model: Any) -> Callable[[int], float]:
    """From a sample's length to the FLOPs of its forward and backward pass, by the usual 6N + 12LDT for each token.

    Recomputing and padding do not count. Of a factory's model without a `config`, neither does attention.
    """
    config = getattr(model, "config", None)
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables -= {module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)}  # a tied head
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    active = getattr(config, "num_experts_per_tok", experts) / experts if experts else 1
    weights = sum(
        (6 if each.requires_grad else 4) * each.numel() * (active if ".experts." in name else 1)
        for name, each in model.named_parameters()
        if each not in tables
    )
    attention = 12 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
    return lambda length: float(length * (weights + attention * length))
