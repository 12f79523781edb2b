"""Puts a script's own optimizer settings and schedule in force again, where a branch or a rollback changes them.

A checkpoint holds the old ones, and loading it would silently bring those back.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import Any

_SETTINGS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "alpha")
_OF_ONE_CYCLE = ("max_lr", "min_lr", "max_momentum", "base_momentum")
_ON_A_PLATEAU = "The schedule reacts to a plateau, so the learning rate goes on from the checkpoint's."


class OwnSchedule:
    """Take it before the checkpoint is loaded."""

    def __init__(self, optimizers: Iterable[Any], schedulers: Iterable[Any]) -> None:
        self._optimizers = list(optimizers)
        self._groups = [
            {name: copy.deepcopy(group[name]) for name in (*_SETTINGS, *_OF_ONE_CYCLE) if name in group}
            for group in self._param_groups()
        ]
        self._schedulers = [innermost(each) for each in schedulers]
        self._states = [copy.deepcopy(each.state_dict()) for each in self._schedulers]

    def put_back(self, steps: Iterable[int], warn: Callable[[str], None]) -> None:
        """As they would be in an unbroken run, in which each scheduler has made so many steps."""
        plateau = any(map(reacts_to_a_plateau, self._schedulers))
        for group, settings in zip(self._param_groups(), self._groups, strict=False):
            group.update({name: value for name, value in settings.items() if not (plateau and name == "lr")})
        for scheduler, state, count in zip(self._schedulers, self._states, steps, strict=True):
            if reacts_to_a_plateau(scheduler):
                warn(_ON_A_PLATEAU)
                continue
            scheduler.load_state_dict(state)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that the optimizer has not stepped
                for _ in range(count):
                    scheduler.step()

    def _param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]


def innermost(scheduler: Any) -> Any:
    while hasattr(scheduler, "scheduler"):  # Accelerate's wrapper
        scheduler = scheduler.scheduler
    return scheduler


def reacts_to_a_plateau(scheduler: Any) -> bool:
    return hasattr(scheduler, "num_bad_epochs")


def steps_of(scheduler: Any, otherwise: int) -> int:
    """By what the checkpoint has put into it, which knows of updates that were skipped."""
    steps = getattr(innermost(scheduler), "last_epoch", None)
    return steps if isinstance(steps, int) and steps > 0 else otherwise
