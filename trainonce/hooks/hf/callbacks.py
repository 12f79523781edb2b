"""Gives the script's stateful callbacks, such as early stopping, what they knew at the checkpoint.

The Trainer's own way is to build new objects from the saved arguments, which a subclass's constructor may not take,
and which leaves the script holding the old ones.
"""

from __future__ import annotations

import copy
import inspect
import sys
from typing import Any


def restore(trainer: Any) -> None:
    """For when the Trainer has loaded its state."""
    saved = trainer.state.stateful_callbacks
    by_name: dict[str, list[Any]] = {}
    for callback in _stateful(trainer):
        by_name.setdefault(type(callback).__name__, []).append(callback)
    for name, callbacks in by_name.items():
        if name not in saved:  # added since, and the Trainer's save expects an entry
            saved[name] = [each.state() for each in callbacks] if callbacks[1:] else callbacks[0].state()
            continue
        # For several of one class, every save appends to the list.
        states = saved[name][-len(callbacks) :] if isinstance(saved[name], list) else [saved[name]]
        for callback, state in zip(callbacks, states, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, copy.deepcopy(value))


def can_be_rebuilt(trainer: Any) -> bool:
    """Whether `restore_callback_states_from_checkpoint` would get past their constructors."""
    try:
        for callback in _stateful(trainer):
            inspect.signature(type(callback)).bind(**callback.state().get("args", {}))
    except TypeError:
        return False
    return True


def _stateful(trainer: Any) -> list[Any]:
    kind = getattr(sys.modules["transformers.trainer_callback"], "ExportableState", ())
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, kind)]
