"""A rank of the built-in trainer's engine, which saves in turn as DeepSpeed does and in the background."""

import json
import shutil
import sys
import threading
import time
from pathlib import Path

import torch

import trainonce
from trainer import distributed, state
from trainer.engine import build_engine
from trainer.task import build_task
from trainer.tensors import to_device
from trainonce.storage import sync

settings, rounds = json.loads(Path(sys.argv[1]).read_text()), int(sys.argv[2])
run = trainonce.attach()
distributed.start(run.rank, run.world_size, True)
task = build_task(run, settings)
engine = build_engine(task.model, settings)
updates, plain_save = run.updates(), engine.checkpoint_engine.save
times: dict[str, list[float]] = {name: [] for name in ("alone", "plain", "stall", "overlapped", "whole")}


def timed(name: str, action: object) -> None:
    torch.distributed.barrier()
    began = time.monotonic()
    action()
    if engine.device.type == "cuda":
        torch.cuda.synchronize()
    torch.distributed.barrier()
    times[name].append(time.monotonic() - began)


def update() -> None:
    next(updates)
    engine.backward(task.loss(engine, to_device(task.collate([task.data[0][0]]), engine.device)))
    engine.step()


def save_plainly() -> None:
    engine.checkpoint_engine.save = lambda state_dict, path: (plain_save(state_dict, path), sync(Path(path)))
    engine.save_checkpoint(str(run.output / "plain"))


def save_in_the_background() -> None:
    with run.saving(background=True) as folder:
        state.save(run, engine, task, folder)


def in_flight() -> bool:
    flag = torch.tensor(
        int(any(thread.name == "trainonce-save" for thread in threading.enumerate())), device=engine.device
    )
    torch.distributed.all_reduce(flag)
    return bool(flag)


update()
for _ in range(rounds + 1):  # the first makes the buffers
    timed("alone", update)
    timed("alone", update)
    timed("plain", save_plainly)
    if run.rank == 0:
        shutil.rmtree(run.output / "plain")
    timed("stall", save_in_the_background)
    began, before = time.monotonic(), len(times["overlapped"])
    while in_flight():
        timed("overlapped", update)
    times["whole"].append(time.monotonic() - began)
if run.rank == 0:
    (run.output / "times").write_text(
        json.dumps({**times, "parameters": sum(p.numel() for p in task.model.parameters())})
    )
save_in_the_background()
