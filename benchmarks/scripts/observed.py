"""A hand-written torch loop whose updates take a fixed time, and that notes when each ends: OUT SECONDS UPDATES."""

import json
import sys
import time
from pathlib import Path

import torch

out, length, updates = Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
model = torch.nn.Linear(16, 16)
optimizer, ticks = torch.optim.AdamW(model.parameters()), []
for _ in range(updates):
    began = time.perf_counter()
    loss = model(torch.randn(4, 16)).square().mean()
    while time.perf_counter() < began + length:  # the observer is outside this
        pass
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    ticks.append(time.perf_counter())
out.write_text(json.dumps(ticks))
