"""Lightning's way into training: attach once the ranks know each other, and start from our checkpoint."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainonce.hooks import fallback
from trainonce.hooks.briefing import briefing
from trainonce.hooks.lightning import needs, rank_files, terms
from trainonce.hooks.lightning.loop import FitLoop, StoppedForNow
from trainonce.hooks.lightning.ranks import OtherRanks, is_a_change, note_the_choice
from trainonce.hooks.observer import adapter as observer
from trainonce.hooks.randomness import Randomness
from trainonce.hooks.session import Session
from trainonce.hooks.wrapping import Call, after, wrap, wrapped


def patch(module: Any) -> None:
    if not ((brief := briefing()) and brief.follows):
        return
    package, kind = module.__name__.removesuffix(".trainer.trainer"), module.Trainer
    calls = sys.modules.get(f"{package}.trainer.call")
    wrap(kind, "fit", functools.partial(_fit, package))
    if hasattr(kind, "_run") and hasattr(calls, "_interrupt"):
        wrap(kind, "_run", functools.partial(_run, package))
        wrap(calls, "_interrupt", _interrupt)
    connector = sys.modules.get(f"{package}.trainer.connectors.accelerator_connector")
    _let_it_start_its_ranks(connector)
    if hasattr(connectors := getattr(connector, "_AcceleratorConnector", None), "_choose_strategy"):
        wrap(connectors, "_choose_strategy", note_the_choice)


def _let_it_start_its_ranks(connector: Any) -> None:
    """Under Slurm it expects a task for each GPU, and we start the command once on each node."""
    one_a_node = os.environ.get("SLURM_NTASKS", "") == os.environ.get("TRAINONCE_NODES") and "RANK" not in os.environ
    if one_a_node and hasattr(connector, "SLURMEnvironment"):
        connector.SLURMEnvironment.detect = staticmethod(lambda: False)
        os.environ.setdefault("NODE_RANK", os.environ["TRAINONCE_NODE_RANK"])


def _fit(package: str, call: functools.partial[Any]) -> Any:
    trainer = call.args[0]
    environment = getattr(getattr(trainer, "_accelerator_connector", None), "cluster_environment", None)
    if getattr(environment, "auto_requeue", False):
        environment.auto_requeue = False  # type: ignore[union-attr]
    if missing := needs.missing(trainer, package):
        start = fallback.step_back(package.partition(".")[0], missing)
        return call(ckpt_path=start) if start and len(call.args) < 6 else call()
    return call()


def _interrupt(call: functools.partial[Any]) -> None:
    """The end of a job is no failure, to be saved after or reported to a tracker."""
    trainer, error = call.args
    if not isinstance(error, StoppedForNow):
        return call()  # type: ignore[no-any-return]
    for logger in trainer.loggers:
        logger.finalize("finished")
    return None


def _run(package: str, call: functools.partial[Any]) -> Any:
    """In each rank's own process, whoever has started it."""
    trainer = call.args[0]
    if trainer.state.fn != "fit" or needs.missing(trainer, package):
        return call()
    observer.mute()
    if trainer.fast_dev_run or any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks):
        return call()  # a trial, such as the Tuner's
    with ExitStack() as stack:

        def attach(set_up: Call) -> None:
            outset = Randomness()
            set_up()
            _attach(trainer, stack, outset)

        stack.enter_context(wrapped(trainer.strategy, "setup_environment", attach))
        return call()


def _attach(trainer: Any, stack: ExitStack, before_the_set_up: Randomness) -> None:
    session = Session(trainer.global_rank, trainer.world_size, any_world_size=True)
    if session.later:
        session.warn(
            "fit() was called again. The arm's updates and checkpoints are those of the first loop, and a later one "
            "runs as it would by itself. Give it an arm of its own to have it saved, stopped and resumed."
        )
        stack.enter_context(wrapped(trainer.fit_loop.epoch_loop, "advance", after(session.show_life)))
        return
    saved = rank_files.read(session, trainer.strategy.root_device)
    other_ranks = OtherRanks(trainer, session, saved) if is_a_change(session, saved) else None
    if other_ranks is None:
        session.declare(terms.of_arguments(trainer))
    else:
        other_ranks.seed_as_the_first(before_the_set_up)
        stack.enter_context(other_ranks.installed())
    if session.rank == 0:
        print(f"trainonce: attached to Lightning, after update {session.resumed_from}.", file=sys.stderr)
    for callback in trainer.callbacks:  # LightningCLI's refuses to find the file that it wrote in an earlier job
        if hasattr(callback, "config_filename") and not _is_outside_the_arm(trainer.default_root_dir):
            callback.overwrite = True
    stack.enter_context(FitLoop(trainer, session, saved, other_ranks).installed())


def _is_outside_the_arm(path: str | Path) -> bool:
    return (brief := briefing()) is not None and brief.places.name_of(path).startswith("root/")
