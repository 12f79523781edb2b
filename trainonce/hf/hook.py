"""Follows one Trainer through its loop: reports each update, saves when told to, and has each save sealed.

It wraps methods of the instance instead of adding a callback, so that it acts after all of the script's own
callbacks and overrides.
"""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trainonce.hf import terms
from trainonce.link import Link, to_wire
from trainonce.replay import replay_cpu_adam

Call = Callable[[], Any]
_BAD_LOSSES = 5  # in a row; under fp16, or on a batch with no labels, one is no fault


class NothingLeftError(Exception):
    """The checkpoint is already at the last update."""


class Hook:
    def __init__(self, trainer: Any, link: Link) -> None:
        self._trainer = trainer
        self._link = link
        self._loss: Any = None
        self._rate: float | None = None
        self._bad_losses = 0
        self._due = False  # the current update must be saved
        self._written = False  # it has been, and is not sealed yet
        self._sealed = link.resumed_from
        self._own_save = 0  # the last update that the script has saved by itself
        self._forcing = False
        self._last = False  # the supervisor knows that it is the last
        self._cut_short = False  # by `until`, in the middle of an epoch
        self._epoch_over = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, events = self._trainer, self._trainer.callback_handler
        with ExitStack() as stack:
            for owner, name, wrapper in (
                (events, "on_train_begin", self._on_train_begin),
                (trainer, "training_step", self._training_step),
                (events, "on_step_end", self._on_step_end),
                (events, "on_log", self._on_log),
                (events, "on_save", self._on_save),
                (events, "on_epoch_end", self._on_epoch_end),
                (trainer, "_maybe_log_save_evaluate", self._log_evaluate_save),
            ):
                stack.enter_context(_wrapped(owner, name, wrapper))
            yield

    def _on_train_begin(self, call: Call) -> Any:
        control, trainer, link = call(), self._trainer, self._link
        if trainer.state.global_step != link.resumed_from:
            link.ask(
                "refuse",
                reason=f"The script resumed from something else: its Trainer is at step {trainer.state.global_step}, "
                f"and the checkpoint that was chosen is update {link.resumed_from}.",
            )
        if link.rank == 0:  # each rank may have a share of its own
            link.ask("declare", terms=terms.of_run(trainer))
        replay_cpu_adam(trainer.optimizer)
        if link.begin(trainer.state.max_steps):
            raise NothingLeftError
        return control

    def _training_step(self, call: Call) -> Any:
        if self._loss is None:  # DeepSpeed steps its scheduler inside the update, so afterwards it is too late
            rate = self._trainer.optimizer.param_groups[0].get("lr")
            self._rate = None if rate is None else float(rate)
        loss = call()
        self._loss = loss.detach() if self._loss is None else self._loss.float() + loss.detach()
        return loss

    def _on_step_end(self, call: Call) -> Any:
        control, state = call(), self._trainer.state
        verdict = self._link.ask("decide", update=state.global_step, metrics=self._metrics())
        self._due, self._last, self._epoch_over = verdict["save"], verdict["last"], False
        self._cut_short = self._last and not control.should_training_stop and not float(state.epoch).is_integer()
        control.should_training_stop |= self._last
        return control

    def _metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {"lr": self._rate and to_wire(self._rate), "epoch": self._trainer.state.epoch}
        if self._loss is not None:
            total, self._loss = self._loss.mean() if self._loss.ndim else self._loss, None
            if self._link.world_size > 1 and (distributed := sys.modules["torch.distributed"]).is_initialized():
                distributed.all_reduce(total := total.float().clone())
                total /= distributed.get_world_size()
            loss = float(total)
            self._bad_losses = 0 if math.isfinite(loss) else self._bad_losses + 1
            metrics["skipped_loss" if 0 < self._bad_losses < _BAD_LOSSES else "loss"] = to_wire(loss)
        return metrics

    def _on_log(self, call: functools.partial[Any]) -> Any:
        logs = call.keywords.get("logs") or call.args[-1]
        update = self._trainer.state.global_step
        if self._link.rank == 0 and update > self._link.resumed_from and "train_runtime" not in logs:
            numbers = {name: to_wire(value) for name, value in logs.items() if isinstance(value, int | float)}
            if more := {name: numbers[name] for name in numbers.keys() - {"loss", "lr", "learning_rate", "epoch"}}:
                self._link.ask("report", update=update, metrics=more)
        return call()

    def _on_save(self, call: Call) -> Any:
        self._written = True
        if not self._forcing:
            self._own_save = self._trainer.state.global_step
        return call()

    def _on_epoch_end(self, call: Call) -> Any:
        self._epoch_over = True
        return call()

    def _log_evaluate_save(self, call: Call) -> None:
        """The Trainer calls this after every update, and again after an epoch's last one."""
        trainer, began = self._trainer, time.monotonic()
        update = trainer.state.global_step
        if self._epoch_over and self._cut_short:
            return  # the epoch is not really over, and the checkpoint must stay as it is
        # A resume skips the end of a finished epoch, whose evaluation draws random numbers. So save after that.
        ends = float(trainer.state.epoch or 0).is_integer() or (
            trainer.control.should_training_stop and not self._cut_short
        )
        if ends and not self._epoch_over:
            call()
            return
        if self._written and trainer.control.should_evaluate:
            self._written, self._due = False, True
        call()
        if trainer.control.should_training_stop and not self._last:  # the script's own decision, such as early stopping
            self._due = self._last = True
            self._link.ask("conclude")
        if self._due and not self._written and update != self._sealed:
            trainer.control.should_save, trainer.control.should_evaluate = True, False
            self._forcing = True
            call()
            self._forcing = False
        if self._written:
            self._written, self._sealed = False, update
            folder = Path(trainer.args.output_dir, f"checkpoint-{update}")
            self._link.commit(update, folder, began, asked=update != self._own_save, in_place=True)


@contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> Iterator[None]:
    """`wrapper` gets the original method with its arguments bound."""
    original, own = getattr(owner, name), name in vars(owner)

    @functools.wraps(original)  # the Trainer reads some of these signatures
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(functools.partial(original, *arguments, **options))

    setattr(owner, name, method)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
