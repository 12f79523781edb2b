"""A hand-written loop that knows nothing of trainonce. It overwrites one checkpoint, and saves no random state."""

import argparse
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, default="out")
parser.add_argument("--resume")
options = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer, done = torch.optim.AdamW(model.parameters(), lr=3e-3), 0
if options.resume:
    state = torch.load(options.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]

options.out.mkdir(exist_ok=True)
for step in range(done + 1, 201):
    batch = torch.randn(32, 8)
    loss = (model(batch)[:, 0] - batch.square().sum(1)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, options.out / "ckpt.pt")
print(f"final loss {loss.item()!r}")
