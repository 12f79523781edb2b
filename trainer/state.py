"""Saving and restoring all that the next update depends on, and writing the final weights."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import trainonce
from trainer.task import Task
from trainonce.hooks.schedules import OwnSchedule
from trainonce.patches.cpu_adam import replay_cpu_adam
from trainonce.storage import sync


def save(run: trainonce.Run, engine: Any, task: Task, folder: Path) -> None:
    engine.checkpoint_engine.save = lambda state_dict, path: run.write(path, state_dict)
    engine.save_checkpoint(str(folder))
    # DeepSpeed saves only rank 0's persistent buffers, and such as BatchNorm's differ between the ranks.
    run.write(_buffers_file(folder, run.rank), dict(task.model.named_buffers()))
    if run.rank == 0 and hasattr(task.model, "save_pretrained"):  # so that an export of it loads too
        for part in filter(None, (task.model.config, task.tokenizer)):
            part.save_pretrained(folder)
        if generation := getattr(task.model, "generation_config", None):
            generation.to_json_file(folder / "generation_config.json")


def restore(run: trainonce.Run, engine: Any, folder: Path) -> None:
    """Of much that is missing DeepSpeed only warns, and would go on cold."""
    own = OwnSchedule([engine.optimizer], [])
    loaded, _ = engine.load_checkpoint(str(folder))
    if run.branched:
        own.put_back([], run.warn)
    if loaded is None or engine.global_steps != run.update:
        run.refuse(f"DeepSpeed is at step {engine.global_steps} after loading {folder}, not at {run.update}.")
    optimizer = engine.optimizer.optimizer
    for group in optimizer.param_groups:
        state = optimizer.state.get(group["params"][0], {})
        steps = run.update - engine.skipped_steps  # in bf16, DeepSpeed skips a step whose gradient is not finite
        whole = "momentum_buffer" in state if group.get("use_muon") else int(state.get("step", 0)) == steps
        if not whole:
            run.refuse(f"The optimizer's state of update {run.update} was not loaded from {folder}.")
    replay_cpu_adam(engine.optimizer)
    present = dict(engine.module.named_buffers())
    source = run.rank % (run.checkpoint_world_size or run.world_size)  # further ranks begin again at rank 0's
    for name, saved in torch.load(_buffers_file(folder, source), engine.device, weights_only=True).items():
        if name in present and (present[name].shape, present[name].dtype) == (saved.shape, saved.dtype):
            present[name].copy_(saved)
        else:  # made or grown while training
            owner, _, attribute = name.rpartition(".")
            engine.module.get_submodule(owner).register_buffer(attribute, saved, name in engine.module.state_dict())


def write_final(task: Task, folder: Path) -> None:
    draft, old = folder.with_name(f".{folder.name}-new"), folder.with_name(f".{folder.name}-old")
    for path in (draft, old):
        shutil.rmtree(path, ignore_errors=True)
    draft.mkdir()
    if hasattr(task.model, "save_pretrained"):
        # ZeRO keeps all parameters in one buffer, which would look like tied weights.
        task.model.save_pretrained(draft, state_dict=_copies(task.model.state_dict(), keep_ties=True))
    else:
        safetensors.torch.save_file(_copies(task.model.state_dict()), draft / "model.safetensors", {"format": "pt"})
    if task.tokenizer is not None:
        task.tokenizer.save_pretrained(draft)
    for path in draft.rglob("*"):
        path.chmod(draft.stat().st_mode & (0o777 if path.is_dir() else 0o666))  # safetensors makes its files private
        sync(path)
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def _copies(tensors: dict[str, torch.Tensor], *, keep_ties: bool = False) -> dict[str, torch.Tensor]:
    made: dict[object, torch.Tensor] = {}
    keys = {name: (tensor.data_ptr(), tensor.shape) if keep_ties else name for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        made.setdefault(keys[name], tensor.detach().to("cpu", copy=True).contiguous())
    return {name: made[key] for name, key in keys.items()}


def _buffers_file(folder: Path, rank: int) -> Path:
    return folder / f"buffers_{rank}.state"
