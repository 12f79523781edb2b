"""What the Trainer's own resume leaves out: its callbacks' state, its epoch's order, and a lengthened run's rate."""

from __future__ import annotations

import copy
import functools
import inspect
import json
import math
import sys
from pathlib import Path
from typing import Any

from trainonce.hooks.schedules import innermost


def restore_callbacks(trainer: Any) -> None:
    """For when the Trainer has loaded its state.

    Its own way is to build new objects from the saved arguments, which a subclass's constructor may not take, and
    which leaves the script holding the old ones.
    """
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


def callbacks_can_be_rebuilt(trainer: Any) -> bool:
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


def follow_new_total(trainer: Any, checkpoint: Path) -> None:
    """The checkpoint holds the old schedule's next rate, often 0, and the first update would be trained with that."""
    if json.loads((checkpoint / "trainer_state.json").read_bytes())["max_steps"] == trainer.state.max_steps:
        return
    scheduler = innermost(trainer.lr_scheduler)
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


def follow_new_intervals(trainer: Any) -> None:
    """For a branch. The Trainer would log, evaluate and save as its parent did."""
    state = trainer.state
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if steps := getattr(trainer.args, name):
            setattr(state, name, math.ceil(steps * state.max_steps) if steps < 1 else steps)


def find_the_best(trainer: Any, *, turns: bool) -> None:
    """Its path is absolute, and the arm may have been renamed. A branch must not end with its parent's best."""
    state, output = trainer.state, Path(trainer.args.output_dir)
    if (best := state.best_model_checkpoint) and Path(best).parent.resolve() != output.resolve():
        if (own := output / Path(best).name).is_dir():
            state.best_model_checkpoint = str(own)
        elif turns:
            state.best_model_checkpoint = state.best_metric = state.best_global_step = None


def skip_within_the_epoch(call: functools.partial[Any]) -> Any:
    """Older releases of Accelerate give the rest of the first epoch's order, whatever the epoch."""
    rest = call()
    if call.args and hasattr(rest, "iteration"):
        rest.iteration = getattr(call.args[0], "iteration", rest.iteration)
    return rest
