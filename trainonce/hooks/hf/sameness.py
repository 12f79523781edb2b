"""Whether a Trainer's updates have the same samples, with the same weights in the loss, on another number of ranks."""

from __future__ import annotations

import re
import sys
from typing import Any, NamedTuple

from trainonce.hooks.datasets import length_of
from trainonce.hooks.hf.terms import borrowed_randomness
from trainonce.hooks.wrapping import mentions, written_by_the_user

_SAMPLERS = ("SeedableRandomSampler", "SequentialSampler")  # whose order follows from the seed and the epoch alone
_THE_STEP = ("training_step", "get_batch_samples", "_get_num_items_in_batch")
_BETWEEN_RANKS = re.compile(r"^(all_gather\w*|all_reduce)$")
Update = list[list[int]]  # the micro-batches of all ranks


class Sharding(NamedTuple):
    ranks: int
    micro: int
    accumulation: int

    def batches(self, sampler: Any, rank: int, loader: Any) -> Any:
        """The batch sampler that Accelerate would give that rank."""
        whole = sys.modules["torch"].utils.data.BatchSampler(sampler, self.micro, _unsharded(loader).drop_last)
        shard = sys.modules["accelerate.data_loader"].BatchSamplerShard
        return whole if self.ranks == 1 else shard(whole, self.ranks, rank)

    def updates(self, samples: int, loader: Any) -> list[Update]:
        """Of an epoch, by the samples' places in its order."""
        ranks = [list(self.batches(range(samples), rank, loader)) for rank in range(self.ranks)]
        starts = range(0, len(ranks[0]), self.accumulation)
        return [sorted(batch for each in ranks for batch in each[at : at + self.accumulation]) for at in starts]


def sampler_of(loader: Any) -> Any:
    return getattr(_unsharded(loader), "sampler", None)


def difference(trainer: Any, one: Sharding, other: Sharding, averaged: bool | None = None) -> str | None:
    """For when training is about to begin, with the `other` layout.

    `averaged` is `average_tokens_across_devices` as several ranks have had it, if that is not the Trainer's own.
    """
    loader = trainer.callback_handler.train_dataloader
    if obstacle := _of_the_loader(trainer, loader, other) or _of_the_loss(trainer, averaged):
        return obstacle
    samples, batch = len(sampler_of(loader)), one.ranks * one.micro * one.accumulation
    # All full updates are cut alike, so the first stands for them.
    short = min(samples, batch + samples % batch)
    then, now = (layout.updates(short, loader) for layout in (one, other))
    if trainer.state.max_steps <= samples // batch and (trainer.args.max_steps > 0 or len(then) == len(now)):
        then, now = then[:1], now[:1]  # it ends before its first epoch does
    if list(map(_samples, then)) != list(map(_samples, now)):
        counts = [sum(map(len, map(_samples, each))) - (short >= batch) * batch for each in (then, now)]
        return (
            f"{samples} samples leave {samples % batch} after an epoch's last full update, of which the Trainer makes "
            f"an update of {counts[0]} with {one.ranks} and of {counts[1]} with {other.ranks}, by padding or dropping. "
            f"A dataset whose length is a multiple of {batch} has no such update"
        )
    if then != now and not _is_a_mean_over_all_tokens(trainer, loader):
        return (
            f"the micro-batches would be others ({other.micro} samples in place of {one.micro}), and the loss is not "
            "known to be a mean over all tokens of the update, so samples could get other weights"
        )
    return None


def _samples(update: Update) -> list[int]:
    return sorted(place for batch in update for place in batch)


def _unsharded(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(batches, "batch_sampler", None) if type(batches).__name__ == "BatchSamplerShard" else batches


def _of_the_loader(trainer: Any, loader: Any, now: Sharding) -> str | None:
    data, accelerator, batches = getattr(loader, "dataset", None), trainer.accelerator, _unsharded(loader)
    if length_of(data) is None or isinstance(data, sys.modules["torch"].utils.data.IterableDataset):
        return "an iterable dataset does not tell which samples an update gets"
    if accelerator.split_batches or accelerator.dispatch_batches or not accelerator.even_batches:
        return "accelerator_config changes how the batches are dealt out to the ranks"
    usual = type(loader).__name__ == "DataLoaderShard" and type(batches).__name__ == "BatchSampler"
    if not usual or batches.batch_size != now.micro:
        return "the script makes its batches by itself"
    if (kind := type(batches.sampler).__name__) not in _SAMPLERS:
        return f"the order of {kind} may depend on the number of ranks"
    return None


def _of_the_loss(trainer: Any, averaged: bool | None) -> str | None:
    own = written_by_the_user(type(trainer), ("transformers",))
    overridden = {name: kind.__name__ for kind in own for name in vars(kind)}
    if name := next((name for name in _THE_STEP if name in overridden), None):
        return f"{overridden[name]} has a {name} of its own, which may weigh the samples by the accumulation"
    models = written_by_the_user(type(trainer.model), ("transformers", "peft"))
    if kind := mentions([*models, *(each for each in own if "compute_loss" in vars(each))], _BETWEEN_RANKS):
        return f"{kind} gathers from the other ranks, so its loss may depend on their number"
    if _is_summed(trainer) and "compute_loss" in overridden:
        return (
            f"{overridden['compute_loss']} has a compute_loss of its own, which the Trainer does not divide by the "
            "accumulation, since the model takes num_items_in_batch"
        )
    averaged = getattr(trainer.args, "average_tokens_across_devices", False) if averaged is None else averaged
    if _is_summed(trainer) and not averaged:
        return "without average_tokens_across_devices, each rank weighs its samples by its own count of tokens"
    return None


def _is_summed(trainer: Any) -> bool:
    """Whether the Trainer adds up the losses of the micro-batches, in place of taking their mean."""
    said = getattr(trainer, "loss_is_scaled_for_ga", None)
    counts = getattr(trainer, "model_accepts_loss_kwargs", False) or getattr(trainer, "compute_loss_func", None)
    return bool(said or counts)


def _is_a_mean_over_all_tokens(trainer: Any, loader: Any) -> bool:
    """Only a language model of the library is trusted to use the count that it is given."""
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    if not (type(model).__module__.startswith("transformers.") and model.can_generate() and _is_summed(trainer)):
        return False
    if getattr(trainer, "compute_loss_func", None) or getattr(model.config, "output_router_logits", False):
        return False
    with borrowed_randomness():
        return "labels" in loader.collate_fn([loader.dataset[0]])
