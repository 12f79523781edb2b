"""Follows one `fit`: reports each update, saves when told to, and resumes as if it had never stopped.

It saves after an update's validation, or for an epoch's last update after the epoch's end. Lightning's own ways of
restarting are for checkpoints from other moments, so they are turned off.
"""

from __future__ import annotations

import copy
import functools
import itertools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from trainonce.hooks import randomness
from trainonce.hooks.briefing import briefing
from trainonce.hooks.lightning import rank_files, terms
from trainonce.hooks.lightning.memory import Memory
from trainonce.hooks.lightning.own_saves import OwnSaves
from trainonce.hooks.lightning.position import Position
from trainonce.hooks.lightning.ranks import SEED, OtherRanks
from trainonce.hooks.randomness import Randomness
from trainonce.hooks.schedules import OwnSchedule, reacts_to_a_plateau
from trainonce.hooks.session import LIGHTNING_NAME, Session
from trainonce.hooks.wrapping import Call, wrapped
from trainonce.patches.cpu_adam import replay_cpu_adam


class StoppedForNow(SystemExit):
    """The job's last save is made."""


class _UntilReachedError(Exception):
    pass


class FitLoop:
    def __init__(self, trainer: Any, session: Session, saved: dict[str, Any], other_ranks: OtherRanks | None) -> None:
        self._trainer = trainer
        self._session = session
        self._loop, self._epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._position, self._memory = Position(trainer, session.warn), Memory(trainer)
        self._own = OwnSaves(trainer, session)
        self._saved = saved  # until training has gone on from it
        self._other_ranks = other_ranks
        # A split of the data that the script does not seed must be the same in every job.
        self._outset = self._saved.get("outset") or {"randomness": Randomness().plain(), "seed": os.environ.get(SEED)}
        self._offset: int = self._saved.get("offset", 0)  # the step of a checkpoint of the script's own choice
        self._loaded: dict[str, Any] = {}
        self._terms: dict[str, Any] = {}
        self._total: int | None = None
        self._decided = self._sealed = session.resumed_from
        self._metrics: dict[str, Any] = {}
        self._new_epoch = False  # its first update is yet to be reported
        self._epoch_start: tuple[Randomness, float] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        if self._saved:
            randomness.restore(self._outset["randomness"])
            os.environ.update({SEED: self._outset["seed"]} if self._outset["seed"] else {})
            self._memory.continue_the_logs(self._saved["memory"])
        with (
            self._position.followed(type(self._loop).__module__.partition(".loops")[0]),
            wrapped(connector, "_restore_modules_and_callbacks", self._once(self._restore)),
            wrapped(connector, "restore_training_state", self._restore_training_state),
            wrapped(trainer, "_run_stage", self._run_stage),
        ):
            yield

    @staticmethod
    def _once(wrapper: Any) -> Any:
        first = [wrapper]
        return lambda call: first.pop()(call) if first else call()

    # Resuming

    def _restore(self, call: functools.partial[Any]) -> None:
        session, wanted = self._session, call.args[0]
        path = session.checkpoint and str(session.checkpoint / LIGHTNING_NAME if self._saved else session.checkpoint)
        outside = (brief := briefing()) and wanted and brief.places.name_of(wanted).startswith("root/")
        if path is None and wanted and (outside or not _was_written_by_a_job(wanted)):
            session.warn(
                f"The script starts from {wanted}, which is not a checkpoint of this arm. Updates count from there."
            )
            path = wanted
        elif path is None and wanted:
            session.warn(f"The script asked to resume from {wanted}. It starts from update 1 instead.")
        with ExitStack() as stack:
            if self._saved:  # it is sealed, and holds whatever the script has among its hyperparameters
                stack.enter_context(wrapped(sys.modules["torch"], "load", lambda load: load(weights_only=False)))
                stack.enter_context(self._own.restoring(self._saved["own"]))
            call.func(path, *call.args[1:], **call.keywords)

    def _restore_training_state(self, call: Call) -> None:
        self._terms = self._terms or terms.of_optimizers(self._trainer)
        if self._saved and self._saved["inside_an_epoch"]:
            loaded = self._trainer._checkpoint_connector._loaded_checkpoint
            self._loaded = {name: part for name, part in loaded.items() if name != "optimizer_states"}
        if not self._session.turns:
            call()
            return
        trainer, configs = self._trainer, self._trainer.lr_scheduler_configs
        own, saved = OwnSchedule(trainer.optimizers, (each.scheduler for each in configs)), self._loaded_schedules()
        call()
        steps = {"step": trainer.global_step // len(trainer.optimizers), "epoch": trainer.current_epoch}
        own.put_back((steps[each.interval] // each.frequency for each in configs), self._session.warn)
        saved[:] = [copy.deepcopy(each.scheduler.state_dict()) for each in configs]

    def _loaded_schedules(self) -> list[Any]:
        """The checkpoint's may be of another kind. Only one that reacts to a plateau has anything to hand on."""
        saved: list[Any] = self._trainer._checkpoint_connector._loaded_checkpoint.setdefault("lr_schedulers", [])
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        saved[:] = [
            old if "num_bad_epochs" in old and reacts_to_a_plateau(each) else each.state_dict()
            for each, old in zip(schedulers, itertools.chain(saved, itertools.repeat("")), strict=False)
        ]
        return saved

    def _reset(self, call: Call) -> None:
        if self._saved:
            for loop in (self._loop, self._epochs, self._epochs.val_loop):
                vars(loop).update(_restarting=False, _loaded_from_state_dict=False, _resuming_from_checkpoint=False)
        call()

    def _begin_epoch(self, call: Call) -> None:
        saved, loop = self._saved, self._loop
        if saved and not saved["inside_an_epoch"]:
            loop._last_train_dl_reload_epoch = saved["reloaded"]
            self._go_on()
        elif saved:
            state, loop._last_train_dl_reload_epoch = saved["epoch_start"]
            randomness.restore(state, self._position.loaders)
        self._epoch_start = Randomness(self._position.loaders), loop._last_train_dl_reload_epoch
        if self._saved:
            self._begin_epoch_again(call)
        else:
            self._new_epoch = True
            with self._keeping_the_rates() if saved and terms.averagers(self._trainer) else nullcontext():
                call()

    @contextmanager
    def _keeping_the_rates(self) -> Iterator[None]:
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        settings = [{name: value for name, value in group.items() if name != "params"} for group in groups]
        yield
        for group, setting in zip(groups, settings, strict=True):
            group.update(setting)

    def _begin_epoch_again(self, call: Call) -> None:
        """The hooks run, for what they set that no checkpoint holds. What one does hold is put back after them."""
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        for count in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
            count.ready, count.started = count.ready - 1, count.started - 1
        with self._keeping_the_rates(), ExitStack() as stack:
            stateful = (each for each in trainer.callbacks if each.state_dict())
            for callback in (each for each in stateful if each not in terms.averagers(trainer)):
                stack.enter_context(wrapped(callback, "on_train_epoch_start", lambda _: None))
            call()
        connector._loaded_checkpoint, self._loaded = self._loaded, {}
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_lr_schedulers()
        connector._loaded_checkpoint = {}

    def _enter_batches(self, call: functools.partial[Any]) -> None:
        if not self._saved:
            call()
            return
        stateful = all(hasattr(loader, "load_state_dict") for loader in self._position.loaders)
        with wrapped(type(call.args[0]), "__iter__", lambda entry: entry.args[0]):
            call()
        if not stateful:
            self._position.replay(self._saved["position"], call.args[0], self._epochs.batch_progress.current.completed)
        self._trainer._logger_connector._first_loop_iter = False
        self._go_on()

    def _go_on(self) -> None:
        saved, self._saved = self._saved, {}
        self._memory.give_back(saved["memory"], saved["shares"])
        randomness.restore(saved["randomness"], [*self._position.loaders, *self._memory.validation_loaders])

    # Training

    def _run_stage(self, call: Call) -> Any:
        trainer, loop, epochs = self._trainer, self._loop, self._epochs
        with ExitStack() as stack:
            stack.enter_context(self._memory.followed())
            for owner, name, wrapper in (
                (trainer, "_run_sanity_check", lambda check: None if self._saved else check()),
                (loop, "run", self._run),
                (loop, "reset", self._reset),
                (loop, "on_advance_start", self._begin_epoch),
                (epochs, "reset", lambda reset: None if self._saved else reset()),
                (epochs, "on_run_start", self._enter_batches),
                (trainer.strategy, "backward", self._backward),
                (trainer._logger_connector, "log_metrics", self._log),
                (epochs, "on_advance_end", self._after_batch),
                (loop, "on_advance_end", self._after_epoch),
            ):
                stack.enter_context(wrapped(owner, name, wrapper))
            return call()

    def _run(self, call: Call) -> None:
        trainer, session, loop = self._trainer, self._session, self._loop
        loop.setup_data()
        if session.checkpoint is None:
            self._offset = trainer.global_step
        if self._update != session.resumed_from:
            session.refuse(
                f"The script resumed from something else: its Trainer is at step {trainer.global_step}, "
                f"and the checkpoint that was chosen is update {session.resumed_from}."
            )
        if self._other_ranks:
            self._other_ranks.check()
        loaders = self._position.loaders
        if session.checkpoint and any(getattr(loader, "persistent_workers", False) for loader in loaders):
            session.remark(
                "The loader has persistent workers. What they draw at random differs from an unbroken run's."
            )
        for optimizer in trainer.optimizers:
            replay_cpu_adam(optimizer)
        self._total = (total := terms.total(trainer)) and total - self._offset
        of_run = {**self._terms, **terms.of_data(trainer, loaders)} if session.rank == 0 else {}
        nothing_left = session.begin(self._total, of_run)
        if not nothing_left and self._is_over():
            session.replan(self._update)
        if nothing_left or self._is_over():
            self._end_untrained()
            return
        with self._own.followed(), wrapped(loop, "on_run_end", lambda _: None):
            try:
                call()
            except _UntilReachedError:
                loop._restarting = False
        loop.on_run_end()

    def _end_untrained(self) -> None:
        """The script still has its ending to write."""
        if self._saved:
            self._loop.on_run_start()
            self._go_on()
            self._loop.on_run_end()

    @property
    def _update(self) -> int:
        return int(self._trainer.global_step - self._offset)

    def _is_over(self) -> bool:
        steps, epochs = self._trainer.max_steps, self._loop.max_epochs
        by_epochs = epochs is not None and 0 <= epochs <= self._loop.epoch_progress.current.processed
        return bool(by_epochs or 0 <= steps <= self._trainer.global_step or self._loop.max_batches == 0)

    def _backward(self, call: functools.partial[Any]) -> Any:
        if self._other_ranks:
            call = functools.partial(call.func, self._other_ranks.weigh(call.args[0]), *call.args[1:], **call.keywords)
        loss = call.args[0].detach()
        if "loss" in self._metrics:
            self._metrics["loss"] = self._metrics["loss"].float() + loss.mean()
        else:
            groups = self._trainer.optimizers[0].param_groups if self._trainer.optimizers else ()
            self._metrics.update(loss=loss.mean(), lr=groups[0].get("lr") if groups else None)
        return call()

    def _log(self, call: functools.partial[Any]) -> Any:
        per_batch = self._trainer.validating and (call.args[1:] or call.keywords.get("step") is not None)
        if not (self._trainer.sanity_checking or per_batch):
            self._metrics.update({name: each for name, each in call.args[0].items() if name not in ("loss", "lr")})
        return call()

    def _after_batch(self, call: Call) -> None:
        call()
        if self._update > self._decided and not self._epochs.done:
            self._decide(inside_an_epoch=True)

    def _after_epoch(self, call: Call) -> None:
        call()
        self._decide(inside_an_epoch=False)

    def _decide(self, *, inside_an_epoch: bool) -> None:
        session, update, began = self._session, self._update, time.monotonic()
        over = not inside_an_epoch and self._is_over()
        stops = not (inside_an_epoch or over) and self._trainer.should_stop and self._loop._can_stop_early
        if (over and update != self._total) or (not over and update >= (self._total or update + 1)):
            self._total = update if over else None
            session.replan(self._total)
        numbers = {name: float(each) for name, each in self._metrics.items() if _is_a_number(each)}
        save = last = over or stops
        if update > self._decided:
            epoch = {"epoch": self._trainer.current_epoch - (not inside_an_epoch)}
            said, planned, self._new_epoch = {**epoch, **numbers} if session.rank == 0 else {}, self._new_epoch, False
            verdict = session.update(update, said, saved=self._own.made, planned=planned)
            save, last, self._own.made = save or verdict.save, verdict.last, False
            self._decided, self._metrics = update, {}
        else:
            session.report(update, {name: each for name, each in numbers.items() if name not in ("loss", "lr")})
        if stops:
            session.finish()
        if save and update != self._sealed:
            self._save(began, inside_an_epoch=inside_an_epoch)
        if last and not (over or stops):
            raise _UntilReachedError

    def _save(self, began: float, *, inside_an_epoch: bool) -> None:
        session, update, start = self._session, self._update, self._epoch_start
        folder, later = session.stage(update, background=True)
        folder.mkdir(parents=True, exist_ok=True)
        loaders = [*self._position.loaders, *self._memory.validation_loaders]
        state = {
            "randomness": Randomness(loaders).plain(),
            "outset": self._outset,
            "offset": self._offset,
            "inside_an_epoch": inside_an_epoch,
            "reloaded": self._loop._last_train_dl_reload_epoch,
            "epoch_start": start and (start[0].plain(), start[1]),
            "position": self._position.plain(),
            "memory": self._memory.take(),
            "own": self._own.take(),
            "first": self._other_ranks and self._other_ranks.first,
        }
        sys.modules["torch"].save(state, rank_files.path(folder, session.rank))
        with self._own.saving_ours(background=later), session.background.diverting(folder) if later else nullcontext():
            self._trainer.save_checkpoint(folder / LIGHTNING_NAME)
        randomness.restore(state["randomness"], loaders)  # the script's own hooks may have drawn
        self._sealed = update
        try:
            session.save(update, folder, began, asked=True, in_place=False)
        except SystemExit as end:
            raise StoppedForNow(end.code) from None
        for remove in self._own.take_what_is_due():
            session.background.start(remove)


def _is_a_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (hasattr(value, "numel") and value.numel() == 1)


def _was_written_by_a_job(path: str | Path) -> bool:
    """Such as a last.ckpt or an hpc_ckpt_1.ckpt, from before the arm's first checkpoint."""
    brief = briefing()
    in_the_output = brief is not None and brief.places.name_of(path).startswith("output/")
    return in_the_output or Path(path).name.startswith(("last", "hpc_ckpt_"))
