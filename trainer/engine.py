"""Builds the model, the optimizer and the ZeRO-2 engine."""

from __future__ import annotations

import hashlib
import os
from typing import Any

import deepspeed
import torch
import torch.distributed
from deepspeed.ops.adam import DeepSpeedCPUAdam

from trainer import cpu_adam
from trainer.gpt import Gpt

_LARGEST_BUCKET = 200_000_000


def build(settings: dict[str, Any], rank: int) -> Any:
    torch.manual_seed(settings["seed"])
    model = Gpt(**settings["model"]["gpt"])
    offload = settings["optimizer"]["offload"]
    # DeepSpeed allocates a whole bucket however small the model is, and its default is 2 GB.
    bucket = min(_LARGEST_BUCKET, 2 * sum(parameter.numel() for parameter in model.parameters()))
    zero: dict[str, Any] = {"stage": 2, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    config = {
        "train_micro_batch_size_per_gpu": settings["batch"]["micro"],
        "gradient_accumulation_steps": settings["batch"]["accumulation"],
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "bf16": {"enabled": settings["precision"] == "bf16"},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=_optimizer(model, settings["optimizer"]), config=config)
    # The weights are the same everywhere. From here on, each rank draws its own dropout masks.
    torch.manual_seed(int.from_bytes(hashlib.sha256(f"{settings['seed']}/{rank}".encode()).digest()[:7], "big"))
    return engine


def _optimizer(model: torch.nn.Module, settings: dict[str, Any]) -> Any:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": settings["weight_decay"]},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    options = {"lr": settings["lr"], "betas": tuple(settings["betas"]), "eps": settings["eps"]}
    if not settings["offload"]:
        return torch.optim.AdamW(groups, **options)
    for my_turn in (os.environ["LOCAL_RANK"] == "0", os.environ["LOCAL_RANK"] != "0"):  # one build for each node
        if my_turn:
            cpu_adam.load()
        torch.distributed.barrier()
    return DeepSpeedCPUAdam(groups, adamw_mode=True, **options)
