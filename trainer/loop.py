"""The training loop. All that an update depends on is the checkpoint before it, the seed, and its own number."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed

import trainonce
from trainer import distributed, method, state
from trainer.compiling import KernelCache
from trainer.data.batches import Batches, Feed, Micro
from trainer.engine import build_engine, coalescing
from trainer.reporting import Reporter, peak_memory_gb, speed
from trainer.schedule import rate_factor
from trainer.seeding import seed_all
from trainer.task import Task, build_task
from trainer.tensors import pinned, to_device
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
    given = method.given(run, settings)
    engine = build_engine(task.model, settings, overlap=given.tuned)
    chosen = method.adopt(run, given, engine, task, batches, settings)
    run.declare(**chosen._asdict())
    peaks = [group["lr"] for group in engine.optimizer.param_groups]
    if run.checkpoint:
        with zero.converting(engine, session):
            state.restore(run, engine, run.checkpoint)
    reporter = Reporter(run, settings["tensorboard"])
    reporter.describe(batches.stages, until)
    reporter.say(f"batch.coalesce: {chosen.coalesce}; compile: {chosen.compile}".lower())
    if validation and not run.checkpoint:
        reporter.say(f"before training: val_loss {_validate(engine, task, batches, settings):.5g}")

    # DeepSpeed orthogonalizes Muon's gradients as it reduces them, before it takes any norm.
    norm_name = "update_norm" if settings["optimizer"]["name"] == "muon" else "grad_norm"
    feed, kernels = Feed(batches.after(run.update), device), KernelCache(run.output, run.rank)
    unit = "tokens" if task.reads_files else "samples"
    for update in run.updates(schedule["updates"]):
        began, stage, factor = time.monotonic(), batches.stage_of(update), rate_factor(update, **schedule)
        for group, peak in zip(engine.optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * factor
        micro_batches = feed.take()
        if batch["pack"] and not chosen.coalesce:
            micro_batches = _as_many_as_any_rank(micro_batches, device)
        seed_all(seed, update, run.rank)
        meanwhile = feed.load_ahead if update < until else lambda: None
        loss, weight, work = _update(engine, task, micro_batches, bool(chosen.coalesce), meanwhile).tolist()

        metrics = {
            **({"loss": loss} if weight else {}),
            "lr": settings["optimizer"]["lr"] * factor,
            norm_name: float(engine.get_global_grad_norm()),
            "epoch": stage.used(update) / stage.samples,
            **({"stage": stage.number} if len(batches.stages) > 1 else {}),
            **speed(unit, weight, work / run.world_size, time.monotonic() - began, device),
            "peak_memory_gb": peak_memory_gb(device),
        }
        if validation and (update % validation["every"] == 0 or update == until):
            metrics["val_loss"] = _validate(engine, task, batches, settings)
        reporter.report(update, metrics)
        if chosen.compile:
            kernels.keep()
        if run.should_save():
            reporter.flush()
            with run.saving(background=settings["background_saves"]) as folder:
                state.save(run, engine, task, folder)

    if run.rank == 0:
        state.write_final(task, run.output / "final")


def _update(
    engine: Any, task: Task, micro_batches: list[Micro], coalesce: bool, meanwhile: Callable[[], None]
) -> torch.Tensor:
    """Return the mean loss over the whole global batch, however unevenly that is spread, its weight and its FLOPs.

    Nothing here waits for the device before DeepSpeed's step, so `meanwhile` runs while that has work queued.
    """
    device, last = engine.device, len(micro_batches) - 1
    counts = torch.tensor([(each.weight, each.flops) for each in micro_batches], dtype=torch.float64)
    counts = to_device(pinned(counts, device), device)
    whole = distributed.reduced(counts.sum(0))
    shares = (counts[:, 0] / whole[0].clamp(min=1)).float()
    divisor = engine.gradient_accumulation_steps() * torch.distributed.get_world_size()  # DeepSpeed's
    total = torch.zeros((), device=device)
    with coalescing(engine) if coalesce else nullcontext():
        for step, micro in enumerate(micro_batches):
            engine.set_gradient_accumulation_boundary(step == last)
            share = _loss(engine, task, micro.batch) * shares[step]
            total += share.detach()
            engine.backward(share * divisor)
            if not coalesce and step < last:
                engine.step()
    meanwhile()
    engine.set_gradient_accumulation_boundary(True)
    engine.step()
    return torch.cat([distributed.reduced(total.double()[None]), whole])


def _as_many_as_any_rank(micro_batches: list[Micro], device: torch.device) -> list[Micro]:
    """The ranks reduce after each, and their records may have packed unevenly."""
    most = distributed.reduced(torch.tensor(len(micro_batches), device=device), torch.distributed.ReduceOp.MAX)
    return [*micro_batches, *[Micro(micro_batches[-1].batch, 0)] * (int(most) - len(micro_batches))]


def _validate(engine: Any, task: Task, batches: Batches, settings: dict[str, Any]) -> float:
    """Whatever it draws does not matter: the next update is seeded anew."""
    seed_all(settings["seed"], "validation")
    engine.eval()
    with torch.no_grad():
        parts = [
            (_loss(engine, task, batch) * weight, weight)
            for batch, weight, _ in batches.for_validation(settings["validation"]["samples"])
        ]
    engine.train()
    sums = [float(sum(part)) for part in zip(*parts, strict=True)]
    total, weight = distributed.reduced(torch.tensor(sums, dtype=torch.float64, device=engine.device)).tolist()
    return float(total / max(weight, 1))


def _loss(engine: Any, task: Task, batch: Any) -> torch.Tensor:
    return task.loss(engine, to_device(batch, engine.device)).float()
