"""TRL's online trainers (GRPO, RLOO and their kin) generate completions once, and train on them for a block of updates.

They keep those in memory alone, and generate others after a resume. So we save at the end of a block where we can
choose, and add the completions to any checkpoint that falls inside one.
"""

from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import Any


def block(trainer: Any) -> int:
    """In updates. 1 for a trainer that carries nothing from one update to the next."""
    batches = _batches(trainer)
    return batches // math.gcd(batches, trainer.args.gradient_accumulation_steps)


def save(trainer: Any, checkpoint: Path) -> None:
    batches = _batches(trainer)
    # After an epoch that ends in a short update, the trainer's count of batches is not what a resume would work out.
    counts = (getattr(trainer, "_step", 0), trainer.state.global_step * trainer.args.gradient_accumulation_steps)
    if batches > 1 and any(count % batches for count in counts):
        checkpoint.mkdir(parents=True, exist_ok=True)  # this node may not see it yet
        state = {"_step": trainer._step, "_buffered_inputs": trainer._buffered_inputs}
        sys.modules["torch"].save(state, _file(trainer, checkpoint))


def restore(trainer: Any, checkpoint: Path) -> None:
    def place(storage: Any, where: str) -> Any:
        return storage if where == "cpu" else storage.to(device=trainer.args.device)

    _replay_shuffles(trainer)
    if _batches(trainer) > 1 and (file := _file(trainer, checkpoint)).exists():
        state = sys.modules["torch"].load(file, map_location=place, weights_only=True)
        trainer._step, trainer._buffered_inputs = state["_step"], state["_buffered_inputs"]


def _replay_shuffles(trainer: Any) -> None:
    """TRL's sampler draws each epoch's order from a generator of its own, and would give the first epoch's again."""
    sampler = trainer.callback_handler.train_dataloader
    for name in ("batch_sampler", "batch_sampler", "sampler"):  # Accelerate's share of the batches may lie between
        sampler = getattr(sampler, name, sampler)
    if hasattr(sampler, "repeat_count") and hasattr(sampler, "generator") and not hasattr(sampler, "set_epoch"):
        for _ in range(int(trainer.state.epoch or 0)):
            next(iter(sampler), None)


def generates(trainer: Any) -> bool:
    return hasattr(trainer, "_buffered_inputs") and hasattr(trainer, "_step")


def _batches(trainer: Any) -> int:
    """That are trained on between two generations."""
    if not generates(trainer):
        return 1
    return int(getattr(trainer.args, "steps_per_generation", None) or 1) * int(getattr(trainer, "num_iterations", 1))


def _file(trainer: Any, checkpoint: Path) -> Path:
    return checkpoint / f"trainonce-completions-{trainer.args.process_index}.pt"
