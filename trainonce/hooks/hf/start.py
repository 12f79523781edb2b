"""What happens when a script calls `train()`: attach, check the arguments, and start from our checkpoint."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from trainonce.hooks.hf import callbacks, refusals, terms
from trainonce.hooks.hf.hook import Hook, NothingLeftError
from trainonce.hooks.hf.wrapping import Call, wrapped
from trainonce.link import Link, connect


def train_hooked(trainer: Any, wanted: Any, train: Callable[[Any], Any]) -> Any:
    """`wanted` is the script's own `resume_from_checkpoint`."""
    link = connect(trainer.args.process_index, trainer.args.world_size)
    if link.begun:
        return _train_later_stage(link, trainer, lambda: train(wanted))
    link.ask("declare", terms=terms.of_arguments(trainer))
    _check_output(link, trainer.args)
    _check_resume(link, wanted)
    if link.rank == 0:
        print(f"trainonce: attached to {type(trainer).__name__}, after update {link.resumed_from}.", file=sys.stderr)
    with _overridden(link, trainer), Hook(trainer, link).installed():
        try:
            return train(str(link.checkpoint) if link.checkpoint else None)
        except NothingLeftError:
            return _end_untrained(link, trainer)


def refuse_search(trainer: Any) -> NoReturn:
    refusals.search(connect(trainer.args.process_index, trainer.args.world_size))


def _train_later_stage(link: Link, trainer: Any, train: Call) -> Any:
    """It is part of the script's ending, and runs as it would by itself, so long as it keeps off our checkpoints."""

    def save(call: Call) -> Any:
        if _locate(link, trainer.args)["known"]:
            refusals.second_loop(link, trainer)
        return call()

    def on_step_end(call: Call) -> Any:
        if link.rank == 0:
            link.ask("later_update")
        return call()

    if trainer.args.save_strategy != "no":
        save(lambda: None)  # rather than after the updates that lead up to its first save
    _warn(
        link,
        "train() was called again. The arm's updates and checkpoints are those of the first loop, and a later one "
        "runs as it would by itself. Give it an arm of its own to have it saved, stopped and resumed.",
    )
    with wrapped(trainer, "_save_checkpoint", save), wrapped(trainer.callback_handler, "on_step_end", on_step_end):
        return train()


def _locate(link: Link, args: Any) -> dict[str, Any]:
    return link.ask("locate", folder=os.path.abspath(os.path.join(args.output_dir, "checkpoint-1")))


def _check_output(link: Link, args: Any) -> None:
    reply = _locate(link, args)
    if not reply["known"]:
        link.refuse(
            f"The Trainer saves in {args.output_dir}, and checkpoints are looked for at "
            f"{link.output / reply['pattern']}. Pass it {{{{output}}}} as its output_dir, lead its folder there with "
            "`links`, or name a folder below that in checkpoints.path.",
        )


def _check_resume(link: Link, wanted: Any) -> None:
    if not wanted or wanted is True:
        return
    if link.checkpoint is None and os.path.isdir(wanted):
        link.refuse(
            f"The script wants to resume from {wanted}, which is not a checkpoint of this arm. "
            "To continue that run, submit it with --from.",
        )
    elif link.checkpoint is None or os.path.realpath(wanted) != os.path.realpath(link.checkpoint):
        instead = f"resumes from {link.checkpoint.name}" if link.checkpoint else "starts from update 1"
        _warn(link, f"The script asked to resume from {wanted}. It {instead} instead.")


@contextmanager
def _overridden(link: Link, trainer: Any) -> Iterator[None]:
    """The arguments are put back, as a later stage may share them."""
    args = trainer.args
    names = ("save_total_limit", "save_only_model", "restore_callback_states_from_checkpoint")
    own = {name: getattr(args, name) for name in names if hasattr(args, name)}
    if own.get("restore_callback_states_from_checkpoint") and not callbacks.can_be_rebuilt(trainer):
        args.restore_callback_states_from_checkpoint = False  # the hook restores them without that
    if link.checkpoint and trainer.train_dataset is not None and not hasattr(trainer.train_dataset, "__len__"):
        _warn(link, "The dataset has no length. If it has run out before, the Trainer resumes at another place in it.")
    # The Trainer's rotation goes by modification time, and counts torn folders and our saves. So we apply it.
    link.ask("rotate", limit=args.save_total_limit if (args.save_total_limit or 0) > 0 else None)
    args.save_total_limit = None
    if getattr(args, "save_only_model", False):
        args.save_only_model = False
        _warn(link, "save_only_model was turned off: a checkpoint without the optimizer's state cannot be resumed.")
    if args.ignore_data_skip:
        _warn(link, "With ignore_data_skip, each resume starts its epoch's data again.")
    try:
        yield
    finally:
        for name, value in own.items():
            setattr(args, name, value)


def _warn(link: Link, message: str) -> None:
    if link.rank == 0:
        print(f"trainonce: WARNING: {message}", file=sys.stderr)
        link.ask("warn", message=message)


def _end_untrained(link: Link, trainer: Any) -> Any:
    """Resumed at its last update, the Trainer would train one more. The script still has its ending to write."""
    if link.checkpoint:
        trainer._load_rng_state(str(link.checkpoint))  # for an ending that samples, or trains a later stage
    if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
        trainer._load_best_model()
    trainer.control = trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    trainer.is_in_train = False
    output = sys.modules["transformers.trainer_utils"].TrainOutput
    return output(trainer.state.global_step, 0.0, {"train_runtime": 0.0, "train_loss": 0.0})
