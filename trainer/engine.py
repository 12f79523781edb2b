"""Builds the optimizer and the ZeRO-2 engine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed
from deepspeed.ops.adam import DeepSpeedCPUAdam

from trainer import cpu_adam

_LARGEST_BUCKET = 200_000_000
_OVERLAPPED_BUCKET = 25_000_000  # small, so that the first is on its way early in the backward pass


def build_engine(model: torch.nn.Module, settings: dict[str, Any], *, overlap: bool = False) -> Any:
    """With `overlap`, several GPUs reduce gradients on a stream of their own."""
    # DeepSpeed allocates a whole bucket however small the model is, and its default is 2 GB.
    bucket = min(_LARGEST_BUCKET, 2 * sum(parameter.numel() for parameter in model.parameters()))
    own = _without_auto(settings["deepspeed"])
    overlap = overlap and torch.cuda.is_available() and torch.distributed.get_world_size() > 1
    zero = {
        "overlap_comm": overlap,
        "reduce_bucket_size": min(bucket, _OVERLAPPED_BUCKET) if overlap else bucket,
        "allgather_bucket_size": bucket,
        **own.get("zero_optimization", {}),
        "stage": 2,
    }
    if settings["optimizer"]["offload"]:
        zero["offload_optimizer"] = {
            "pin_memory": torch.cuda.is_available(),
            **zero.get("offload_optimizer", {}),
            "device": "cpu",
        }
    config = {
        "timers": {"throughput": {"enabled": False}},  # which would wait for the device twice in each micro-batch
        **own,
        "train_micro_batch_size_per_gpu": settings["batch"]["micro"],
        "gradient_accumulation_steps": settings["batch"]["accumulation"],
        "gradient_clipping": settings["optimizer"]["clip"],
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # Muon has it inside
        "zero_allow_untested_optimizer": True,
        "bf16": {**own.get("bf16", {}), "enabled": settings["precision"] == "bf16"},
    }
    return deepspeed.initialize(model=model, optimizer=_optimizer(model, settings["optimizer"]), config=config)[0]


@contextmanager
def coalescing(engine: Any) -> Iterator[None]:
    """DeepSpeed would reduce after an error too, and the mismatch with the other ranks would hide that error."""
    with engine.coalesce_grad_reduction():
        try:
            yield
        except BaseException:
            engine._flush_coalesced_reduction_zero12 = lambda _: None
            raise


def _optimizer(model: torch.nn.Module, settings: dict[str, Any]) -> Any:
    muon, offload = settings["name"] == "muon", settings["offload"]
    hidden = _hidden_matrices(model) if muon else set()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rest = [parameter for parameter in trained if parameter not in hidden]
    adam = {
        "lr": (muon and settings["adamw_lr"]) or settings["lr"],
        "betas": tuple(settings["betas"]),
        "eps": settings["eps"],
    }
    groups = [
        {**adam, "params": [p for p in rest if p.ndim >= 2], "weight_decay": settings["weight_decay"]},
        {**adam, "params": [p for p in rest if p.ndim < 2], "weight_decay": 0.0},
        {
            "params": [p for p in trained if p in hidden],
            **{key: settings[key] for key in ("lr", "momentum", "weight_decay")},
        },
    ]
    groups = [group for group in groups if group["params"]]
    kind: Any
    kind, options = (DeepSpeedCPUAdam, {"adamw_mode": True}) if offload else (torch.optim.AdamW, {"fused": True})
    for my_turn in (os.environ["LOCAL_RANK"] == "0", os.environ["LOCAL_RANK"] != "0") if offload else ():
        if my_turn:  # one build for each node
            cpu_adam.load()
        torch.distributed.barrier()
    if not muon:
        return kind(groups, **adam, **options)
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    for parameter in model.parameters():
        vars(parameter)["use_muon"] = parameter in hidden  # ZeRO orthogonalizes these while it reduces them
    tagged = [{**group, "use_muon": "momentum" in group} for group in groups]
    return MuonWithAuxAdam(tagged, adam_optimizer=kind, adam_optimizer_kwargs={**adam, **options})


def _hidden_matrices(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """DeepSpeed would go by names alone, and take GPT-2's `wte` for one."""
    ends = (
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) or name.endswith(("head", "embed_out"))
    )
    return {p for p in model.parameters() if p.ndim == 2} - {p for module in ends for p in module.parameters()}


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """The HF Trainer's word for "take it from the other settings"."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != "auto"
    }
