"""A small loop that logs each update to W&B, TensorBoard and MLflow, as scripts do: NOTES OUT [W&B's id]."""

import argparse
import os
import time
from pathlib import Path

import mlflow
import torch
import wandb
from steering import note_update
from torch.utils.tensorboard import SummaryWriter

parser = argparse.ArgumentParser()
parser.add_argument("notes")
parser.add_argument("out", type=Path)
parser.add_argument("--id")
parser.add_argument("--resume")
options = parser.parse_args()

job = os.environ.get("SLURM_JOB_ID") or os.environ["TRAINONCE_LOCAL_JOB_ID"]
job += time.strftime("-%Y%m%d-%H%M%S")  # a start after a crash has the same job
wandb.init(id=options.id, dir=options.out, config={"job": job})
board = SummaryWriter(options.out / f"board-{job}")
mlflow.set_tracking_uri((options.out / "mlruns").as_uri())
mlflow.start_run()
mlflow.log_param("job", job)

model = torch.nn.Linear(1, 1)
optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
if options.resume:
    state = torch.load(options.resume)
    model.load_state_dict(state["model"])
    first = state["step"]
for update in range(first + 1, 9):
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    wandb.log({"seen": update})
    board.add_scalar("seen", update, update)
    mlflow.log_metric("seen", update, step=update)
    if Path(options.notes, f"fail-{update}").exists():
        Path(options.notes, f"fail-{update}").unlink()
        board.flush()
        raise RuntimeError("planted")
    note_update(options.notes, update)
    if update % 4 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": update}
        torch.save(state, options.out / "ckpt.pt")
board.close()
