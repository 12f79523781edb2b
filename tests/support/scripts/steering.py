"""What the framework scripts share: a record of their updates, the faults that a test plants, and their ending."""

import json
import os
import signal
import time
from pathlib import Path

import torch

DEVICE = os.environ.get("DEVICE", "cpu")


def planted(notes, name):
    """True once."""
    try:
        Path(notes, name).unlink()
    except FileNotFoundError:
        return False
    return True


def note_update(notes, update, **facts):
    """Waits for as long as the file pause-N exists, and dies of the file crash-N."""
    rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
    with Path(notes, "record.jsonl").open("a") as record:
        record.write(
            json.dumps({"update": update, "rank": rank, "job": os.environ.get("SLURM_JOB_ID"), **facts}) + "\n"
        )
    while Path(notes, f"pause-{update}").exists():
        Path(notes, f"reached-pause-{update}").touch()
        time.sleep(0.02)
    if planted(notes, f"crash-{update}"):
        os.kill(os.getpid(), signal.SIGKILL)


def note_weights(notes, model):
    parts = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    values = torch.cat([each.detach().flatten() for each in parts]).tolist()
    if not int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0):
        Path(notes, "weights").write_text(json.dumps(values))


def network():
    return torch.nn.Sequential(torch.nn.Linear(8, 160), torch.nn.Dropout(0.2), torch.nn.Linear(160, 160)).to(DEVICE)


def schedule_of(optimizer):
    """Where the rate drops is in the scheduler's state, and so in each checkpoint."""
    if drop := os.environ.get("RATE_DROPS_AT"):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [int(drop)])
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def rows(count):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(count)).to(DEVICE)


def loss_of(model, batch):
    return (model(batch).mean(1) - batch.sum(1)).square().mean()
