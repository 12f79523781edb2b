"""The training loop. All that an update depends on is the checkpoint before it, the seed, and its own number."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed

import trainonce
from trainer import distributed, state
from trainer.batches import Batches, Micro
from trainer.engine import build_engine
from trainer.reporting import Reporter, peak_memory_gb
from trainer.schedule import rate_factor
from trainer.seeding import seed_all
from trainer.task import Task, build_task
from trainer.tensors import to_device
from trainonce.hooks import zero
from trainonce.hooks.session import Session


def train(run: trainonce.Run, settings: dict[str, Any]) -> None:
    seed, schedule, validation, until = (settings[key] for key in ("seed", "schedule", "validation", "until"))
    if 0 < (gpus := torch.cuda.device_count()) < (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        run.refuse(f"A node has {ranks} ranks, and its GPUs number {gpus}. Make resources.gpus and ranks agree.")
    session = Session(run.rank, run.world_size)
    fit = session.fit(settings["batch"]["micro"], settings["batch"]["accumulation"], built_in=True)
    batch = {**settings["batch"], "micro": fit.micro, "accumulation": fit.accumulation, "global": fit.global_batch}
    settings = {**settings, "batch": batch}
    device = distributed.start(run.rank, run.world_size, settings["deterministic"])
    task = build_task(run, settings)
    batches = Batches(task, settings, run.rank, run.world_size)
    for shortage in filter(None, (stage.shortage(until) for stage in batches.stages)):
        run.refuse(shortage)
    run.declare(
        batch=settings["batch"]["micro"],
        accumulation=settings["batch"]["accumulation"],
        schedule=schedule,
        data_order={"seed": seed, "samples": [stage.samples for stage in batches.stages]},
        precision=settings["precision"],
        device=device.type,
        **task.terms,
    )
    engine = build_engine(task.model, settings)
    peaks = [group["lr"] for group in engine.optimizer.param_groups]
    if run.checkpoint:
        with zero.converting(engine, session):
            state.restore(run, engine, run.checkpoint)
    reporter = Reporter(run, settings["tensorboard"])
    reporter.describe(batches.stages, until)
    if validation and not run.checkpoint:
        reporter.say(f"before training: val_loss {_validate(engine, task, batches, settings):.5g}")

    # DeepSpeed orthogonalizes Muon's gradients as it reduces them, before it takes any norm.
    norm_name = "update_norm" if settings["optimizer"]["name"] == "muon" else "grad_norm"
    upcoming = batches.after(run.update)
    for update in run.updates(schedule["updates"]):
        began, stage, factor = time.monotonic(), batches.stage_of(update), rate_factor(update, **schedule)
        for group, peak in zip(engine.optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * factor
        micro_batches = next(upcoming)
        seed_all(seed, update, run.rank)
        loss, weight = _update(engine, task, micro_batches, run.world_size, settings["batch"]["coalesce"])

        metrics = {
            **({"loss": loss} if weight else {}),
            "lr": settings["optimizer"]["lr"] * factor,
            norm_name: float(engine.get_global_grad_norm()),
            "epoch": stage.used(update) / stage.samples,
            **({"stage": stage.number} if len(batches.stages) > 1 else {}),
            f"{task.unit}_per_second": weight / (time.monotonic() - began),
            "peak_memory_gb": peak_memory_gb(device),
        }
        if validation and (update % validation["every"] == 0 or update == until):
            metrics["val_loss"] = _validate(engine, task, batches, settings)
        reporter.report(update, metrics)
        if run.should_save():
            reporter.flush()
            with run.saving(background=settings["background_saves"]) as folder:
                state.save(run, engine, task, folder)

    if run.rank == 0:
        state.write_final(task, run.output / "final")


def _update(
    engine: Any, task: Task, micro_batches: list[Micro], world_size: int, coalesce: bool
) -> tuple[float, float]:
    """Return the mean loss over the whole global batch, however unevenly that is spread, and its weight."""
    (whole,) = _summed([sum(weight for _, weight in micro_batches)], engine.device)
    total = torch.zeros((), device=engine.device)
    with engine.coalesce_grad_reduction() if coalesce else nullcontext():
        for batch, weight in micro_batches:
            share = _loss(engine, task, batch) * (weight / max(whole, 1))
            total += share.detach()
            engine.backward(share * (len(micro_batches) * world_size))  # DeepSpeed divides by both
            if not coalesce:
                engine.step()
    if coalesce:
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
    return _summed([total], engine.device)[0], whole


def _validate(engine: Any, task: Task, batches: Batches, settings: dict[str, Any]) -> float:
    """Whatever it draws does not matter: the next update is seeded anew."""
    seed_all(settings["seed"], "validation")
    engine.eval()
    with torch.no_grad():
        parts = [
            (_loss(engine, task, batch) * weight, weight)
            for batch, weight in batches.for_validation(settings["validation"]["samples"])
        ]
    engine.train()
    total, weight = _summed(map(sum, zip(*parts, strict=True)), engine.device)
    return total / max(weight, 1)


def _loss(engine: Any, task: Task, batch: Any) -> torch.Tensor:
    return task.loss(engine, to_device(batch, engine.device)).float()


def _summed(values: Iterable[Any], device: torch.device) -> list[float]:
    """Over the ranks."""
    tensor = torch.tensor([float(value) for value in values], dtype=torch.float64, device=device)
    torch.distributed.all_reduce(tensor)
    return tensor.tolist()
