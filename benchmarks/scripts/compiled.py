"""A plain loop on one device as one would tune it by hand, which notes when each update ends: OUT SETTINGS."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers

os.environ.pop("TORCHDYNAMO_DISABLE", None)
out, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.AutoConfig.from_pretrained(settings["model"])
model = transformers.AutoModelForCausalLM.from_config(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
shape = settings["updates"], settings["accumulation"], settings["micro"], settings["context"] + 1
data = torch.randint(256, shape, pin_memory=device == "cuda")


@torch.compile
def loss_of(rows: torch.Tensor) -> torch.Tensor:
    with torch.autocast(device, torch.bfloat16):
        logits = model(rows[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


ticks = []
for update in data:
    total = torch.zeros((), device=device)
    for rows in update:
        loss = loss_of(rows.to(device, non_blocking=True)) / len(update)
        loss.backward()
        total += loss.detach()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(total.item())
    ticks.append(time.perf_counter())
out.write_text(json.dumps(ticks))
