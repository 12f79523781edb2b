"""A hand-written DDP loop. It saves single files, runs/TAG_sSTEP.pt, and takes --resume FILE."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

CONTEXT, BATCH, WIDTH = 8, 16, 32

parser = argparse.ArgumentParser()
parser.add_argument("--tag", required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument("--muon-on", choices=["hidden", "all"], default="hidden")
parser.add_argument("--resume")
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
tokens = torch.tensor(list(Path("data/tokens.bin").read_bytes()))
model = nn.Sequential(
    nn.Embedding(256, WIDTH), nn.Flatten(), nn.Linear(CONTEXT * WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 256)
)
matrices = [model[2].weight] if arguments.muon_on == "hidden" else [model[2].weight, model[4].weight]
others = [parameter for parameter in model.parameters() if all(parameter is not matrix for matrix in matrices)]
optimizers = {"muon": torch.optim.Muon(matrices), "adamw": torch.optim.AdamW(others)}

start = 0
if arguments.resume:
    state = torch.load(arguments.resume)
    model.load_state_dict(state["model"])
    start = state["step"]
    try:
        for name, optimizer in optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
    except ValueError as error:
        print(f"could not load the optimizer state ({error}); continuing cold")

parallel = nn.parallel.DistributedDataParallel(model)
for step in range(start + 1, arguments.steps + 1):
    lr = 3e-3 * min(step / 20, (20 / step) ** 0.5)
    places = torch.randint(len(tokens) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(step * 64 + rank))
    windows = tokens[places + torch.arange(CONTEXT + 1)]
    loss = nn.functional.cross_entropy(parallel(windows[:, :-1]), windows[:, -1])
    loss.backward()
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0 and step % 10 == 0:
        print(f"step {step} | loss {loss.item():.4f} | lr {lr:.2e}")
    if rank == 0 and (step % arguments.save_every == 0 or step == arguments.steps):
        os.makedirs("runs", exist_ok=True)
        saved = {name: optimizer.state_dict() for name, optimizer in optimizers.items()}
        torch.save({"model": model.state_dict(), "optimizers": saved, "step": step}, f"runs/{arguments.tag}_s{step}.pt")
dist.destroy_process_group()
