"""Follows one Trainer through its loop: reports each update, saves when told to, and has each save sealed.

It wraps methods of the instance instead of adding a callback, so that it acts after all of the script's own
callbacks and overrides.
"""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from trainonce.hooks.hf import generation, readers, refusals, resuming, terms
from trainonce.hooks.schedules import OwnSchedule, steps_of
from trainonce.hooks.session import Session
from trainonce.hooks.wrapping import Call, after, wrapped
from trainonce.patches.cpu_adam import replay_cpu_adam

# Of a Trainer.
NEEDS = (
    "_save_checkpoint",
    "_maybe_log_save_evaluate",
    "_load_best_model",
    "_load_rng_state",
    "_load_optimizer_and_scheduler",
    "_train_batch_size",
    "callback_handler.on_step_end",
    "state.stateful_callbacks",
)


class NothingLeftError(Exception):
    """The checkpoint is already at the last update."""


class TrainerLoop:
    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer = trainer
        self._session = session
        self._batch: int | None = None  # of the loop that has begun
        self._sealed = session.resumed_from
        self._asked: dict[str, bool] = {}  # of this job's checkpoints, by name: whether only we wanted it
        self._schedule: OwnSchedule | None = None
        self._reset()

    def _reset(self) -> None:
        self._loss: Any = None
        self._rate: float | None = None
        self._last_update = 0
        self._due = False  # the current update must be saved
        self._written = False  # it has been, and is not sealed yet
        self._own_save = 0  # the last update that the script has saved by itself
        self._forcing = False
        self._last = False  # the supervisor knows that it is the last
        self._concluded = False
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
                (trainer, "_save_checkpoint", self._save_checkpoint),
                (events, "on_save", self._on_save),
                (events, "on_epoch_end", self._on_epoch_end),
                (trainer, "_maybe_log_save_evaluate", self._log_evaluate_save),
                (trainer, "_load_best_model", after(self._session.background.wait)),
                (events, "on_train_end", after(self._session.background.wait)),
            ):
                stack.enter_context(wrapped(owner, name, wrapper))
            if hasattr(module := sys.modules["transformers.trainer"], "skip_first_batches"):
                stack.enter_context(wrapped(module, "skip_first_batches", resuming.skip_within_the_epoch))
            loaders = (module, "deepspeed_load_checkpoint"), (trainer, "_load_optimizer_and_scheduler")
            for owner, name in loaders if self._session.turns else ():
                stack.enter_context(wrapped(owner, name, self._note_the_schedule))
            yield
        self._session.background.wait()

    def _note_the_schedule(self, load: Call) -> Any:
        self._schedule = self._schedule or OwnSchedule([self._trainer.optimizer], [self._trainer.lr_scheduler])
        return load()

    def _on_train_begin(self, call: Call) -> Any:
        trainer, session = self._trainer, self._session
        if trainer.args.auto_find_batch_size:
            self._follow_the_batch()
        if trainer.state.global_step != session.resumed_from:
            session.refuse(
                f"The script resumed from something else: its Trainer is at step {trainer.state.global_step}, "
                f"and the checkpoint that was chosen is update {session.resumed_from}."
            )
        if session.checkpoint:
            resuming.restore_callbacks(trainer)
        control = call()
        of_run = terms.of_run(trainer) if session.rank == 0 else {}
        if session.checkpoint:
            resuming.restore_callbacks(trainer)  # again, for those that reset themselves when training begins
            generation.restore(trainer, session.checkpoint)
            resuming.find_the_best(trainer, turns=session.turns)
            if self._schedule:
                self._schedule.put_back([steps_of(trainer.lr_scheduler, session.resumed_from)], session.warn)
                resuming.follow_new_intervals(trainer)
            else:
                resuming.follow_new_total(trainer, session.checkpoint)
        if self._batch is None:
            replay_cpu_adam(trainer.optimizer)
        self._batch = trainer._train_batch_size
        if session.begin(trainer.state.max_steps, of_run, generation.block(trainer)):
            raise NothingLeftError
        return control

    def _follow_the_batch(self) -> None:
        """Out of memory, the Trainer begins its loop again with a smaller batch, however far it had come."""
        trainer, session = self._trainer, self._session
        was = self._batch or trainer.state.train_batch_size
        if was in (None, trainer._train_batch_size):
            return
        if self._sealed:
            refusals.smaller_batch(session, trainer, was, self._sealed)
        session.start_over()
        if self._last_update:
            session.warn(
                f"A batch of {was} ran out of memory after update {self._last_update}. As it would by itself, "
                f"the Trainer counts from update 1 again, with a batch of {trainer._train_batch_size} and the weights "
                "as they are.",
            )
        self._reset()

    def _training_step(self, call: Call) -> Any:
        if self._loss is None:  # DeepSpeed steps its scheduler inside the update, so afterwards it is too late
            rate = self._trainer.optimizer.param_groups[0].get("lr")
            self._rate = None if rate is None else float(rate)
        loss = call()
        self._loss = loss.detach() if self._loss is None else self._loss.float() + loss.detach()
        return loss

    def _on_step_end(self, call: Call) -> Any:
        control, state = call(), self._trainer.state
        verdict = self._session.update(state.global_step, self._metrics())
        self._due, self._last, self._epoch_over = verdict.save, verdict.last, False
        self._cut_short = self._last and not control.should_training_stop and not float(state.epoch).is_integer()
        self._last_update = state.global_step
        return control

    def _metrics(self) -> dict[str, float | None]:
        metrics = {"lr": self._rate, "epoch": self._trainer.state.epoch}
        if self._loss is not None:
            total, self._loss = self._loss.mean() if self._loss.ndim else self._loss, None
            if self._session.world_size > 1 and (distributed := sys.modules["torch.distributed"]).is_initialized():
                distributed.all_reduce(total := total.float().clone())
                total /= distributed.get_world_size()
            metrics["loss"] = float(total)
        return metrics

    def _on_log(self, call: functools.partial[Any]) -> Any:
        logs = call.keywords.get("logs") or call.args[-1]
        if "train_runtime" not in logs:
            others = logs.keys() - {"loss", "lr", "learning_rate", "epoch"}
            numbers = {name: logs[name] for name in others if isinstance(logs[name], int | float)}
            self._session.report(self._trainer.state.global_step, numbers)
        return call()

    def _save_checkpoint(self, call: Call) -> Any:
        """The Trainer takes any folder at its best step for its best checkpoint, and would end with those weights.

        By itself it would have had none where only we asked for one, and kept to the best of its own saves.
        """
        state = self._trainer.state
        best = state.best_model_checkpoint
        self._asked[f"checkpoint-{state.global_step}"] = self._forcing and state.global_step != self._own_save

        def keep_to_its_own(then: Call = lambda: None) -> Any:
            now = state.best_model_checkpoint
            if now not in (None, best) and self._was_asked_for(Path(now)):
                state.best_model_checkpoint = best
            return then()

        folder, background = (
            Path(self._trainer.args.output_dir, f"checkpoint-{state.global_step}"),
            self._session.background,
        )
        reader = readers.of_the_saves(self._trainer)
        _, later = self._session.stage(state.global_step, background=reader is None)
        if reader:
            self._session.remark(f"Training waits for each save, since {reader} may read the files.")
        with wrapped(state, "save_to_json", keep_to_its_own), background.diverting(folder) if later else nullcontext():
            result = call()
        keep_to_its_own()  # on the ranks that do not write the state
        return result

    def _was_asked_for(self, checkpoint: Path) -> bool:
        known = self._asked.get(checkpoint.name)
        return self._session.was_asked_for(checkpoint) if known is None else known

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
        if not self._concluded and self._stops_by_itself():
            self._due = self._last = self._concluded = True
            self._cut_short = False
            self._session.finish()
        if self._due and not self._written and update != self._sealed:
            trainer.control.should_save, trainer.control.should_evaluate = True, False
            self._forcing = True
            call()
            self._forcing = False
        if self._written:
            self._written, self._sealed = False, update
            folder = Path(trainer.args.output_dir, f"checkpoint-{update}")
            generation.save(trainer, folder)
            self._session.save(update, folder, began, asked=update != self._own_save)
        trainer.control.should_training_stop |= self._last  # only now, so that the script's own decision shows

    def _stops_by_itself(self) -> bool:
        """Short of its total: by early stopping, or as its data or its epochs have run out."""
        state = self._trainer.state
        no_epoch_left = self._epoch_over and 0 < state.num_train_epochs <= math.ceil(state.epoch or 0)
        return bool(
            state.global_step < state.max_steps and (self._trainer.control.should_training_stop or no_epoch_left)
        )
