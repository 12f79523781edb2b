"""A Trainer with another number of ranks than its settings were written for, or than saved its checkpoint."""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trainonce.hooks import zero
from trainonce.hooks.hf import generation, sameness, terms
from trainonce.hooks.hf.sameness import Sharding
from trainonce.hooks.session import Session
from trainonce.hooks.wrapping import Call, wrapped

_AVERAGED = "average_tokens_across_devices"
_IN_DEEPSPEED = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")


def can_change(trainer: Any) -> bool:
    """With DataParallel the batch grows with the GPUs, and the ranks stay one."""
    return bool(trainer.args.n_gpu <= 1)


@contextmanager
def fitted(session: Session, trainer: Any) -> Iterator[None]:
    """The Trainer has the settings that keep the global batch, and loads what any number of ranks has saved."""
    if not session.may_change:
        yield
        return
    args, module = trainer.args, sys.modules["transformers.trainer"]
    micro, accumulation = args.train_batch_size, args.gradient_accumulation_steps
    fit = session.fit(micro, accumulation)
    now = Sharding(session.world_size, fit.micro, fit.accumulation)
    written = Sharding(fit.global_batch // (micro * accumulation), micro, accumulation)
    before = Sharding(fit.ranks_before, fit.micro_before, fit.accumulation_before)

    def load_shards(call: functools.partial[Any]) -> Any:
        with zero.converting(call.args[0], session):
            return call()

    with ExitStack() as stack:
        stack.enter_context(wrapped(module, "deepspeed_load_checkpoint", load_shards))  # the best one too, at the end
        if {session.saved_by, written.ranks, before.ranks} != {now.ranks}:
            if obstacle := _obstacle(trainer):
                session.refuse_change(obstacle)
            stack.enter_context(_trained_as(trainer, now))
            check = functools.partial(_check, session, trainer, now, before, written)
            stack.enter_context(wrapped(trainer.callback_handler, "on_train_begin", check))
        if session.saved_by != now.ranks:
            stack.enter_context(wrapped(trainer, "_load_rng_state", functools.partial(_load_randomness, session, args)))
        yield


def _obstacle(trainer: Any) -> str | None:
    args, config = trainer.args, terms.deepspeed_config(trainer)
    stage = config.get("zero_optimization", {}).get("stage", 0)
    split = getattr(getattr(trainer.accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1
    if config and stage not in (1, 2):
        return f"under DeepSpeed only ZeRO-1 and ZeRO-2 can, and this is stage {stage}"
    if trainer.is_fsdp_enabled:
        return "the state of FSDP cannot be converted"
    if split or getattr(trainer.model, "tp_size", None) or config.get("tensor_parallel"):
        return "the model or its sequences are split between the ranks"
    if args.auto_find_batch_size:
        return "auto_find_batch_size chooses the batch by itself"
    if generation.generates(trainer):
        return f"{type(trainer).__name__} generates its own samples on each rank"
    return None


@contextmanager
def _trained_as(trainer: Any, now: Sharding) -> Iterator[None]:
    """The script's own settings are put back for its ending."""

    def settle(micro: int, accumulation: int) -> None:
        args.per_device_train_batch_size = trainer._train_batch_size = micro
        args.gradient_accumulation_steps = accumulation
        if plugin := getattr(trainer.accelerator.state, "deepspeed_plugin", None):
            values = micro, accumulation, micro * accumulation * now.ranks
            plugin.deepspeed_config.update(zip(_IN_DEEPSPEED, values, strict=True))
            # A configuration may spell out the global batch, which the script's settings did not come to here.
            noted = getattr(plugin.hf_ds_config, "mismatches", [])
            noted[:] = [each for each in noted if f" train_batch_size={values[2]} " not in each]

    def make_loader(call: Call) -> Any:
        trainer._train_batch_size = now.micro  # older releases have gone back to the checkpoint's
        return call()

    args = trainer.args
    own = args.per_device_train_batch_size, args.gradient_accumulation_steps
    settle(now.micro, now.accumulation)
    try:
        with wrapped(trainer, "get_train_dataloader", make_loader):
            yield
    finally:
        settle(*own)


def _check(session: Session, trainer: Any, now: Sharding, before: Sharding, written: Sharding, begin: Call) -> Any:
    """Also against the written settings in later jobs, since a run that is lengthened may come to an epoch's end."""
    for other in dict.fromkeys((before, written)):
        if other != now and (difference := sameness.difference(trainer, other, now, _averaged(session, trainer))):
            session.refuse_change(difference)
    if before != now and session.rank == 0:
        loader = trainer.callback_handler.train_dataloader
        order = terms.order_of(before.batches(sameness.sampler_of(loader), 0, loader), loader.dataset)
        session.compared("the samples of every update, and their weights in the loss", {"data_order": order})
    trainer.state.train_batch_size = now.micro
    return begin()


def _averaged(session: Session, trainer: Any) -> bool | None:
    """Some releases turn `average_tokens_across_devices` off on one rank, where it makes no difference."""
    if session.world_size > 1 or session.checkpoint is None or getattr(trainer.args, _AVERAGED, False):
        return None
    if session.saved_by == 1:
        return True
    saved = sys.modules["torch"].load(Path(session.checkpoint, "training_args.bin"), "cpu", weights_only=False)
    return bool(getattr(saved, _AVERAGED, False))


def _load_randomness(session: Session, args: Any, load: functools.partial[Any]) -> Any:
    """The Trainer would find no file by its own name, and go on without a word. Further ranks begin again at 0."""
    torch, module = sys.modules["torch"], sys.modules["transformers.trainer"]

    def name(rank: int, ranks: int) -> str:
        return f"rng_state_{rank % ranks}.pth" if ranks > 1 else "rng_state.pth"

    if not (load.args and load.args[0]):
        return load()
    with module.safe_globals():
        state = torch.load(Path(load.args[0], name(session.rank, session.saved_by)), weights_only=True)
    if "cuda" in state:  # under a launcher there is one for each of the node's GPUs
        saved = state["cuda"] if isinstance(state["cuda"], list) else [state["cuda"]]
        each = [saved[device % len(saved)] for device in range(torch.cuda.device_count())]
        state["cuda"] = each if args.parallel_mode.value == "distributed" else saved[0]
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, Path(folder, name(session.rank, session.world_size)))
        return load.func(folder)
