"""Why a `fit` would not be the same on another number of ranks. Each check gives the reason, or None."""

from __future__ import annotations

import copy
import re
import sys
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainonce.hooks import randomness
from trainonce.hooks.datasets import length_of
from trainonce.hooks.lightning.dealing import Layout
from trainonce.hooks.randomness import Randomness
from trainonce.hooks.wrapping import names_in, written_by_the_user

DDP, SINGLE = "DDPStrategy", "SingleDeviceStrategy"
_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_fabric")
_SET_THE_BATCH = ("GradientAccumulationScheduler", "StochasticWeightAveraging", "BatchSizeFinder")
_BETWEEN_RANKS = re.compile(r"all_gather\w*|all_reduce")
_NO_TRAINING = re.compile(r"valid|test|predict|eval|epoch_end")


def of_the_trainer(trainer: Any) -> str | None:
    module, strategy = trainer.lightning_module, type(trainer.strategy).__name__
    if strategy not in (DDP, SINGLE):
        return f"under Lightning only DDP and a single device can, and this is {strategy}"
    if not module.automatic_optimization:
        return "with manual optimization the script decides what an update is"
    if trainer.reload_dataloaders_every_n_epochs or trainer.overfit_batches:
        return "reload_dataloaders_every_n_epochs or overfit_batches chooses other data as training goes on"
    if not trainer._accelerator_connector.use_distributed_sampler:
        return "with use_distributed_sampler=False the script deals out the samples by itself"
    for kind in (kind for callback in trainer.callbacks for kind in type(callback).__mro__):
        if kind.__name__ in _SET_THE_BATCH:
            return f"{kind.__name__} sets the batch or the accumulation by itself"
    for kind in (each for one in {*map(type, module.modules())} for each in written_by_the_user(one, _LIBRARIES)):
        training = {name: each for name, each in vars(kind).items() if callable(each) and not _NO_TRAINING.search(name)}
        if any(map(_BETWEEN_RANKS.fullmatch, names_in(type(kind.__name__, (), training)))):
            return f"{kind.__name__} gathers from the other ranks, so its loss may depend on their number"
    return None


def of_the_loader(loader: Any) -> str | None:
    data = sys.modules["torch"].utils.data
    if not isinstance(loader, data.DataLoader) or type(loader).__iter__ is not data.DataLoader.__iter__:
        return f"{type(loader).__name__} makes its batches by itself"
    if isinstance(loader.dataset, data.IterableDataset) or not length_of(loader.dataset):
        return "an iterable dataset does not tell which samples an update gets"
    if type(loader.batch_sampler) is not data.BatchSampler or hasattr(loader, "load_state_dict"):
        return "the script makes its batches by itself"
    sampler = loader.batch_sampler.sampler
    usual = type(sampler) in (data.RandomSampler, data.SequentialSampler) and not getattr(sampler, "replacement", False)
    if not usual or len(sampler) != len(loader.dataset):
        return f"the order of the script's own {type(sampler).__name__} may depend on the number of ranks"
    return None


def of_the_steps(trainer: Any, first: Layout, now: Layout) -> str | None:
    """For when the model and its schedulers are set up."""
    norms = sys.modules["torch"].nn.modules.batchnorm
    if any(each.interval == "step" and each.frequency != 1 for each in trainer.lr_scheduler_configs):
        return "a scheduler's `frequency` counts batches, of which an epoch would have another number"
    for name, part in trainer.lightning_module.named_modules():
        together = isinstance(part, norms.SyncBatchNorm) or trainer._accelerator_connector._layer_sync is not None
        before, after = (each.micro * (each.ranks if together else 1) for each in (first, now))
        if isinstance(part, norms._BatchNorm) and part.training and before != after:
            return f"the batch norm {name} would take its statistics from {after} samples in place of {before}"
    return None


def of_the_loss(trainer: Any, loader: Any, first: Layout, now: Layout) -> str | None:
    """A micro-batch of another size keeps each sample's weight only if the loss is a mean over the samples."""
    if first.micro == now.micro:
        return None
    data, (small, large) = loader.dataset, sorted((first.micro, now.micro))
    problem, state = f"the micro-batch would have {now.micro} samples in place of {first.micro}, and", Randomness()
    weights = [each._version for each in trainer.lightning_module.parameters()]
    try:
        samples = [data[n * len(data) // large] for n in range(large)]
        parts = [samples[start : start + small] for start in range(0, large, small)]
        whole, *losses = _losses(trainer, loader, [samples, *parts])
    except Exception as error:  # the step is the user's, and anything may keep it from running on a copy
        return f"{problem} training_step could not be tried on both sizes ({type(error).__name__}: {error})"
    finally:
        randomness.restore(state.plain())
    if weights != [each._version for each in trainer.lightning_module.parameters()]:
        return f"{problem} training_step changes weights by itself"
    mean = sum(loss * len(part) for loss, part in zip(losses, parts, strict=True)) / large
    if not abs(whole - mean) <= abs(whole) * (1e-3 if str(trainer.precision)[:2] in ("32", "64") else 2e-2):
        return (
            f"{problem} the loss is no mean over samples: it is {whole:.4g} for a batch, and {mean:.4g} for its parts"
        )
    return None


def _losses(trainer: Any, loader: Any, batches: list[list[Any]]) -> Iterator[float]:
    """From a copy of the module that shares its weights, so that what the step notes down is lost with that."""
    torch, module = sys.modules["torch"], trainer.lightning_module
    shared = (*module.parameters(), trainer, trainer.datamodule, loader.dataset)
    trial = copy.deepcopy(module, {id(each): each for each in shared}).eval()
    trial._trainer = trainer
    trial.log = trial.log_dict = lambda *_, **__: None
    for samples in batches:
        batch = trainer.precision_plugin.convert_input(loader.collate_fn(samples))
        batch = trainer.strategy.batch_to_device(module._on_before_batch_transfer(batch))
        arguments = trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, 0)
        with torch.no_grad(), trainer.precision_plugin.train_step_context():
            result = trial.training_step(*arguments.values())
        yield float(result["loss"] if isinstance(result, dict) else result)


def of_the_state(trainer: Any, file: Path) -> str | None:
    """Reads the checkpoint anew, since the script's hooks may have changed the copy that Lightning loaded."""
    source, module = sys.modules["torch"].load(file, "cpu", mmap=True, weights_only=False), trainer.lightning_module
    live, saved = module.state_dict(), source["state_dict"]
    for name in (name for name in saved if name in live and not _equal(saved[name], live[name])):
        return f"after the load, {name} differs from the checkpoint's"
    for name, weight in module.named_parameters():
        if weight.requires_grad and name in live and name not in saved:
            return f"the checkpoint has no {name} to compare with"
    if not _equal(
        [each["state"] for each in source["optimizer_states"]],
        [each.state_dict()["state"] for each in trainer.optimizers],
    ):
        return "after the load, the optimizer's state differs from the checkpoint's"
    return None


def _equal(saved: Any, live: Any) -> bool:
    torch = sys.modules["torch"]
    if isinstance(saved, dict) and isinstance(live, dict):
        return saved.keys() == live.keys() and all(_equal(saved[key], live[key]) for key in saved)
    if isinstance(saved, list | tuple) and isinstance(live, list | tuple):
        return len(saved) == len(live) and all(map(_equal, saved, live))
    if torch.is_tensor(saved) and torch.is_tensor(live):
        return saved.shape == live.shape and bool(torch.isclose(saved.to(live), live, 0, 0, equal_nan=True).all())
    return type(saved) is type(live) and (not isinstance(saved, int | float | str) or saved == live)
