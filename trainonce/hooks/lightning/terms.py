"""A Lightning Trainer's part of the contract."""

from __future__ import annotations

import math
from typing import Any

from trainonce.hooks.datasets import length_of, rows_of


def of_arguments(trainer: Any) -> dict[str, Any]:
    """Known before the checkpoint is loaded, which a change in these could make fail in obscure ways."""
    return {
        "accumulation": trainer.accumulate_grad_batches,
        "precision": str(trainer.precision),
        "strategy": type(trainer.strategy).__name__,
    }


def of_optimizers(trainer: Any) -> dict[str, Any]:
    """For before their state is restored."""
    groups = [optimizer.param_groups[0] for optimizer in trainer.optimizers if optimizer.param_groups]
    rates = (group.get("initial_lr", group.get("lr")) for group in groups)
    kinds = {"optimizer": [type(optimizer).__name__ for optimizer in trainer.optimizers]}
    if averagers(trainer):
        return kinds
    return {
        **kinds,
        "learning_rate": [None if rate is None else float(rate) for rate in rates],
        "schedule": [type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs],
    }


def averagers(trainer: Any) -> list[Any]:
    """The StochasticWeightAveraging that has put its schedule in the script's place, and does so again at a resume."""
    return [each for each in trainer.callbacks if getattr(each, "_scheduler_state", None) is not None]


def of_data(trainer: Any, loaders: list[Any]) -> dict[str, Any]:
    scheduled = any(not config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
    terms: dict[str, Any] = {"max_steps": total(trainer)} if scheduled else {}
    if trainer.reload_dataloaders_every_n_epochs:  # each epoch may have other data
        return terms
    data = [getattr(loader, "dataset", None) for loader in loaders]
    return {
        **terms,
        "batch": [getattr(getattr(loader, "batch_sampler", None), "batch_size", None) for loader in loaders],
        "data_length": [length_of(each) for each in data],
        "data_rows": [rows_of(each) for each in data],
    }


def total(trainer: Any) -> int | None:
    """As far as can be told beforehand."""
    steps, epochs, batches = trainer.max_steps, trainer.max_epochs, trainer.num_training_batches
    ends = [steps] if steps > 0 else []
    steady = trainer.lightning_module.automatic_optimization and not trainer.reload_dataloaders_every_n_epochs
    steady &= not any(hasattr(callback, "get_accumulate_grad_batches") for callback in trainer.callbacks)
    if steady and epochs is not None and epochs >= 0 and math.isfinite(batches):
        ends.append(epochs * math.ceil(batches / trainer.accumulate_grad_batches))
    return min(ends, default=None)
