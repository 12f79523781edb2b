"""The training loop."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed

import trainonce
from trainer import distributed, state
from trainer.data import TextSamples
from trainer.engine import build
from trainer.schedule import cosine


def train(run: trainonce.Run, settings: dict[str, Any]) -> None:
    micro, accumulation = settings["batch"]["micro"], settings["batch"]["accumulation"]
    schedule = {key: value for key, value in settings["schedule"].items() if key != "kind"}
    samples = TextSamples(settings["data"][0]["path"], settings["model"]["gpt"]["context"], settings["seed"])
    global_batch = micro * accumulation * run.world_size

    device = distributed.start(run.rank, run.world_size)
    run.declare(
        batch=micro,
        accumulation=accumulation,
        schedule=settings["schedule"],
        data_order={"seed": settings["seed"], "samples": samples.count},
        precision=settings["precision"],
        device=device.type,
    )
    engine = build(settings, run.rank)
    if run.checkpoint:
        state.restore(engine, run.checkpoint, run.rank, run.update)

    for update in run.updates(schedule["updates"]):
        lr = cosine(update, settings["optimizer"]["lr"], **schedule)
        for group in engine.optimizer.param_groups:
            group["lr"] = lr

        total = torch.zeros((), device=device)
        for step in range(accumulation):
            position = (update - 1) * global_batch + (step * run.world_size + run.rank) * micro
            loss = engine(samples.batch(position, micro).to(device))
            total += loss.detach()
            engine.backward(loss)
            engine.step()
        torch.distributed.all_reduce(total)

        mean = total.item() / (accumulation * run.world_size)
        run.report(update, loss=mean, lr=lr, epoch=update * global_batch / samples.count)
        if run.rank == 0:
            print(f"update {update}  loss {mean:.4f}  lr {lr:.3e}")
        if run.should_save():
            with run.saving() as folder:
                state.save(engine, folder, run.rank)

    if run.rank == 0:
        state.write_final(engine, run.output / "final")
