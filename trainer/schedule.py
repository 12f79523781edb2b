"""The learning rate as a pure function of the update, so that there is no scheduler state to lose."""

from __future__ import annotations

import math


def cosine(update: int, peak: float, updates: int, warmup: int, min_ratio: float) -> float:
    """Linear warm-up to the peak at update `warmup`, then a cosine to the floor at update `updates`."""
    if update <= warmup:
        return peak * update / warmup
    progress = (update - warmup) / (updates - warmup)
    return peak * (min_ratio + (1 - min_ratio) * (1 + math.cos(math.pi * progress)) / 2)
