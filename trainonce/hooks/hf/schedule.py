"""The learning rate of a run that has been lengthened."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def follow_new_total(trainer: Any, checkpoint: Path) -> None:
    """The checkpoint holds the old schedule's next rate, often 0, and the first update would be trained with that."""
    if json.loads((checkpoint / "trainer_state.json").read_bytes())["max_steps"] == trainer.state.max_steps:
        return
    scheduler = trainer.lr_scheduler
    while hasattr(scheduler, "scheduler"):  # Accelerate's wrapper
        scheduler = scheduler.scheduler
    if hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's
        scheduler.step(scheduler.last_batch_iteration)
    elif hasattr(scheduler, "lr_lambdas"):
        rates = [
            base * at(scheduler.last_epoch) for base, at in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        ]
        scheduler._last_lr = rates
        for optimizer in (scheduler.optimizer, trainer.optimizer):
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                group["lr"] = rate
