"""The ways to be quicker that also change an update's last bits. They are chosen once, and the contract holds them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed

import trainonce
from trainer import compiling
from trainer.data import rows
from trainer.data.batches import Batches
from trainer.data.sources import Windows
from trainer.distributed import reduced
from trainer.losses import NextTokenLoss, plain_head
from trainer.task import Task
from trainer.tensors import to_device
from trainonce.saving.seal import read_seal
from trainonce.saving.writing import free_memory

_USABLE = 0.8  # of the free memory. The rest is for what lives only briefly, and for fragments.
_STATE = 16  # bytes for each of a rank's parameters, still to come: two moments, and the gradient in two precisions


class Method(NamedTuple):
    """None is a choice that is still open."""

    tuned: bool  # the loss in pieces, and reductions beside the backward pass
    coalesce: bool | None
    compile: bool | None


def given(run: trainonce.Run, settings: dict[str, Any]) -> Method:
    """For `auto` the checkpoint decides. One that says nothing was trained with none of this."""
    if run.checkpoint:
        sealed = read_seal(run.checkpoint).contract
        before = Method(*(sealed.get(name, False) for name in Method._fields))
    else:
        before = Method(True, None, None) if settings["tuned"] else Method(False, False, False)
    keys = {"coalesce": settings["batch"]["coalesce"], "compile": settings["compile"]}
    return before._replace(**{name: value for name, value in keys.items() if value != "auto"})


def adopt(
    run: trainonce.Run, method: Method, engine: Any, task: Task, batches: Batches, settings: dict[str, Any]
) -> Method:
    """Make the open choices, alike on all ranks, and fit the model, the loss and the batches to the result."""
    device, ours = engine.device, not settings["model"]["factory"]
    if settings["batch"]["pack"]:
        with _trial(task.model, training=False):
            apart = rows.keeps_records_apart(task.model, device)
        if not apart:
            run.refuse(
                f"{type(task.model).__name__} lets the records of a packed row see each other. Leave batch.pack out."
            )
    if method.tuned and isinstance(task.loss, NextTokenLoss):
        with _trial(task.model, training=False):
            task.loss.use_pieces(plain_head(task.model, device) if ours else None)
    if method.coalesce is None:
        # Gradients that wait on their parameters are summed in the model's precision, whatever `data_types` says.
        gains = settings["batch"]["accumulation"] > 1 and "data_types" not in settings["deepspeed"]
        room = gains and _everywhere(_has_room(engine, task, batches, settings["optimizer"]["offload"]), device)
        method = method._replace(coalesce=room)
    if method.compile is None:
        one_shape = settings["batch"]["pack"] or all(isinstance(data, Windows) for data in task.data)
        gains = ours and one_shape and compiles_unasked(device) and compiling.is_possible()
        method = method._replace(compile=gains and _compiles(run, task, batches, device, settings))
    elif method.compile:
        if not compiling.is_possible():
            run.refuse(f"This arm is compiled, which needs torch 2.10 or newer. It found {torch.__version__}.")
        _compile(run, task, settings)
    batches.few_shapes = bool(method.compile) and isinstance(task.loss, NextTokenLoss)
    return method


def compiles_unasked(device: torch.device) -> bool:
    return device.type == "cuda"


def _compile(run: trainonce.Run, task: Task, settings: dict[str, Any]) -> Callable[[], None]:
    compiling.KernelCache(run.output, run.rank).load()
    return compiling.compile_task(
        task, deterministic=settings["deterministic"], whole_graphs=not settings["model"]["factory"]
    )


def _compiles(run: trainonce.Run, task: Task, batches: Batches, device: torch.device, settings: dict[str, Any]) -> bool:
    """A node may lack a C compiler, and a model may have code that torch cannot follow."""
    undo = _compile(run, task, settings)
    try:
        batch = to_device(batches.largest(), device)
        with _trial(task.model, training=True):  # the first weight's gradient passes through every block
            torch.autograd.grad(task.loss(task.model, batch), task.model.get_input_embeddings().weight)
        if settings["validation"]:
            with _trial(task.model, training=False), torch.no_grad():
                task.loss(task.model, batch)
        worked = True
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        run.warn(f"The model could not be compiled, so it trains without: {type(error).__name__}: {cause}")
        worked = False
    if not (worked := _everywhere(worked, device)):
        undo()
    return worked


def _has_room(engine: Any, task: Task, batches: Batches, offload: bool) -> bool:
    """For every gradient at once, beside all else that an update will hold."""
    trained, device = [each for each in task.model.parameters() if each.requires_grad], engine.device
    try:
        needed = _activations(task, batches, device) + sum(each.nbytes for each in trained)
    except torch.OutOfMemoryError:
        return False
    needed += 2 * engine.zero_reduce_bucket_size() * trained[0].element_size()
    if not (offload and device.type == "cuda"):
        needed += _STATE * sum(each.numel() for each in trained) // torch.distributed.get_world_size()
    return bool(needed <= _USABLE * _free_on(device))


def _free_on(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return free_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _activations(task: Task, batches: Batches, device: torch.device) -> int:
    """The bytes that the largest batch keeps for its backward pass. They are counted, and not kept."""
    weights = [each.untyped_storage() for each in task.model.parameters()]
    seen, sizes = weakref.WeakSet(weights), []

    def count(tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())

    with _trial(task.model, training=True), torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
        task.loss(task.model, to_device(batches.largest(), device))
    return sum(sizes)


@contextmanager
def _trial(model: torch.nn.Module, *, training: bool) -> Iterator[None]:
    """Leaves no trace in the model's buffers and attributes, such as BatchNorm's."""
    before = {module: dict(vars(module)) for module in model.modules()}
    for module in before:
        module._buffers = {name: each if each is None else each.clone() for name, each in module._buffers.items()}
        module.training &= training
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


def _everywhere(true_here: bool, device: torch.device) -> bool:
    return bool(reduced(torch.tensor(int(true_here), device=device), torch.distributed.ReduceOp.MIN))
