"""Makes DeepSpeed's CPU Adam resume exactly."""

from __future__ import annotations

import sys
from typing import Any


def replay_cpu_adam(optimizer: Any) -> None:
    """Bring a freshly loaded CPU Adam to the state of one that never stopped. Other optimizers are left alone.

    It keeps beta**step as a running product of floats, which is not saved. After a restart it would use
    pow(), which differs in the last bits at most steps. Stepping a dummy rebuilds the product.
    """
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    optimizer = getattr(optimizer, "aux_optimizer", None) or optimizer  # DeepSpeed's Muon keeps its Adam there
    if not hasattr(optimizer, "ds_opt_adam"):
        return
    steps = max((int(entry["step"]) for entry in optimizer.state.values() if "step" in entry), default=0)
    group = optimizer.param_groups[0]
    dummies = [sys.modules["torch"].zeros(1, device="cpu") for _ in range(4)]
    for step in range(1, steps + 1):
        optimizer.ds_opt_adam.adam_update(
            optimizer.opt_id, step, 0.0, *group["betas"], group["eps"], 0.0, True, *dummies
        )
