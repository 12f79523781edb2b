"""The Trainer's ways into training: attach, check the arguments, and start from our checkpoint."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainonce.hooks import fallback
from trainonce.hooks.hf import ranks, refusals, resuming, terms
from trainonce.hooks.hf.loop import NEEDS, NothingLeftError, TrainerLoop
from trainonce.hooks.session import Session
from trainonce.hooks.wrapping import Call, wrapped


def patch(module: Any) -> None:
    original = module.Trainer.train

    @functools.wraps(module.Trainer.hyperparameter_search)
    def hyperparameter_search(self: Any, *arguments: Any, **options: Any) -> Any:
        refusals.search(Session(self.args.process_index, self.args.world_size, any_world_size=True))

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        return _train(self, resume_from_checkpoint, lambda start: original(self, start, *arguments, **options))

    module.Trainer.train, module.Trainer.hyperparameter_search = train, hyperparameter_search


def _train(trainer: Any, wanted: Any, train: Callable[[Any], Any]) -> Any:
    """`wanted` is the script's own `resume_from_checkpoint`."""
    if missing := fallback.missing_from(trainer, NEEDS):
        return train(fallback.step_back("transformers", f"Trainer.{missing}") or wanted)
    session = Session(trainer.args.process_index, trainer.args.world_size, any_world_size=ranks.can_change(trainer))
    if session.later:
        return _train_later_stage(session, trainer, lambda: train(wanted))
    with ranks.fitted(session, trainer):
        return _train_first_loop(session, trainer, wanted, train)


def _train_first_loop(session: Session, trainer: Any, wanted: Any, train: Callable[[Any], Any]) -> Any:
    session.declare(terms.of_arguments(trainer))
    _check_output(session, trainer.args)
    _check_resume(session, wanted)
    if session.rank == 0:
        print(f"trainonce: attached to {type(trainer).__name__}, after update {session.resumed_from}.", file=sys.stderr)
    with _overridden(session, trainer), TrainerLoop(trainer, session).installed():
        try:
            return train(str(session.checkpoint) if session.checkpoint else None)
        except NothingLeftError:
            return _end_untrained(session, trainer)


def _train_later_stage(session: Session, trainer: Any, train: Call) -> Any:
    """It is part of the script's ending, and runs as it would by itself, so long as it keeps off our checkpoints."""

    def save(call: Call) -> Any:
        if not session.would_miss(Path(trainer.args.output_dir, "checkpoint-1")):
            refusals.second_loop(session, trainer)
        return call()

    def on_step_end(call: Call) -> Any:
        session.show_life()
        return call()

    if trainer.args.save_strategy != "no":
        save(lambda: None)  # rather than after the updates that lead up to its first save
    session.warn(
        "train() was called again. The arm's updates and checkpoints are those of the first loop, and a later one "
        "runs as it would by itself. Give it an arm of its own to have it saved, stopped and resumed.",
    )
    with wrapped(trainer, "_save_checkpoint", save), wrapped(trainer.callback_handler, "on_step_end", on_step_end):
        return train()


def _check_output(session: Session, args: Any) -> None:
    if looked_for := session.would_miss(Path(args.output_dir, "checkpoint-1")):
        session.refuse(
            f"The Trainer saves in {args.output_dir}, and checkpoints are looked for at {looked_for}. "
            "Pass it {{output}} as its output_dir, lead its folder there with "
            "`links`, or name a folder below that in checkpoints.path.",
        )


def _check_resume(session: Session, wanted: Any) -> None:
    if not wanted or wanted is True:
        return
    if session.checkpoint is None and os.path.isdir(wanted):
        session.refuse(
            f"The script wants to resume from {wanted}, which is not a checkpoint of this arm. "
            "To continue that run, submit it with --from.",
        )
    elif session.checkpoint is None or os.path.realpath(wanted) != os.path.realpath(session.checkpoint):
        instead = f"resumes from {session.checkpoint.name}" if session.checkpoint else "starts from update 1"
        session.warn(f"The script asked to resume from {wanted}. It {instead} instead.")


@contextmanager
def _overridden(session: Session, trainer: Any) -> Iterator[None]:
    """The arguments are put back, as a later stage may share them."""
    args = trainer.args
    names = ("save_total_limit", "save_only_model", "restore_callback_states_from_checkpoint")
    own = {name: getattr(args, name) for name in names if hasattr(args, name)}
    if own.get("restore_callback_states_from_checkpoint") and not resuming.callbacks_can_be_rebuilt(trainer):
        args.restore_callback_states_from_checkpoint = False  # the hook restores them without that
    if session.checkpoint and trainer.train_dataset is not None and not hasattr(trainer.train_dataset, "__len__"):
        session.warn("The dataset has no length. If it has run out before, the Trainer resumes at another place in it.")
    # The Trainer's rotation goes by modification time, and counts torn folders and our saves. So we apply it.
    session.keep_own(args.save_total_limit if (args.save_total_limit or 0) > 0 else None)
    args.save_total_limit = None
    if getattr(args, "save_only_model", False):
        args.save_only_model = False
        session.warn("save_only_model was turned off: a checkpoint without the optimizer's state cannot be resumed.")
    if args.ignore_data_skip:
        session.warn("With ignore_data_skip, each resume starts its epoch's data again.")
    try:
        yield
    finally:
        for name, value in own.items():
            setattr(args, name, value)


def _end_untrained(session: Session, trainer: Any) -> Any:
    """Resumed at its last update, the Trainer would train one more. The script still has its ending to write."""
    if session.checkpoint:
        trainer._load_rng_state(str(session.checkpoint))  # for an ending that samples, or trains a later stage
    if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
        trainer._load_best_model()
    trainer.control = trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    trainer.is_in_train = False
    output = sys.modules["transformers.trainer_utils"].TrainOutput
    return output(trainer.state.global_step, 0.0, {"train_runtime": 0.0, "train_loss": 0.0})
