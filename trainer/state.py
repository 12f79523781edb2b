"""Saving and restoring all that the next update depends on, and writing the final weights."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainonce.replay import replay_cpu_adam


def save(engine: Any, folder: Path, rank: int) -> None:
    engine.save_checkpoint(str(folder))
    # DeepSpeed saves no random state, and its client state is rank 0's alone.
    random_state = {"cpu": torch.get_rng_state()}
    if engine.device.type == "cuda":
        random_state["cuda"] = torch.cuda.get_rng_state()
    safetensors.torch.save_file(random_state, _random_file(folder, rank))


def restore(engine: Any, folder: Path, rank: int, update: int) -> None:
    loaded, _ = engine.load_checkpoint(str(folder))
    if loaded is None or engine.global_steps != update:  # of a missing checkpoint, DeepSpeed only warns
        raise RuntimeError(f"DeepSpeed is at step {engine.global_steps} after loading {folder}, not at {update}.")
    replay_cpu_adam(engine.optimizer)
    random_state = safetensors.torch.load_file(_random_file(folder, rank))
    torch.set_rng_state(random_state["cpu"])
    if engine.device.type == "cuda":
        torch.cuda.set_rng_state(random_state["cuda"])


def write_final(engine: Any, folder: Path) -> None:
    weights = {name: tensor.detach().cpu().clone() for name, tensor in engine.module.state_dict().items()}
    folder.mkdir(exist_ok=True)
    draft = folder / ".model.safetensors"
    with draft.open("wb") as file:
        file.write(safetensors.torch.save(weights, metadata={"format": "pt"}))
        file.flush()
        os.fsync(file.fileno())
    draft.rename(folder / "model.safetensors")


def _random_file(folder: Path, rank: int) -> Path:
    return folder / f"random_state_{rank}.safetensors"
