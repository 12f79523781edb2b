"""A loop with our calls whose state lies on a GPU."""

import argparse
import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch

import trainonce

parser = argparse.ArgumentParser()
parser.add_argument("--at-once", action="store_true")
parser.add_argument("--forget-the-generator", action="store_true")
parser.add_argument("--greedy-at", type=int)
arguments = parser.parse_args()

device = os.environ["DEVICE"]
generators = torch.cuda if device == "cuda" else torch
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
layers = [torch.nn.Linear(2048, 2048), torch.nn.BatchNorm1d(2048), torch.nn.Dropout(0.1), torch.nn.Linear(2048, 2048)]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
run = trainonce.attach()
if run.checkpoint:
    state = torch.load(run.checkpoint / "state.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    if not arguments.forget_the_generator:
        generators.set_rng_state(state["generator"])

for update in run.updates(24):
    if update == arguments.greedy_at:
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=device)
    rows = torch.randn(4096, 2048, device=device)
    with torch.autocast(device, torch.bfloat16):
        loss = (model(rows) - rows).float().square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.report(update, loss=loss, lr=1e-4)
    if run.should_save():
        with run.saving(background=not arguments.at_once):
            parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            run.write("state.pt", {**parts, "generator": generators.get_rng_state()})
