"""A Trainer or Lightning script that saves every third update, and notes how long each gap between two updates is.

FRAMEWORK OUT ROUNDS. An update waits for the save before it, since a real one would outlast that.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import torch

framework, out, rounds = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
output, updates = os.environ.get("TRAINONCE_OUTPUT", str(out.with_name("output"))), 3 * rounds + 4
network = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(24)))
rows, gaps, ended = torch.randn(updates, 2048), [], [0.0]


def forward(batch: torch.Tensor) -> torch.Tensor:
    gaps.append(time.perf_counter() - ended[0])
    for thread in threading.enumerate():
        if thread.name == "trainonce-save":
            thread.join()
    os.sync()  # so that no save pays for the one before
    return network(batch).square().mean()


def end(*_: object) -> None:
    ended[0] = time.perf_counter()


optimizer = torch.optim.AdamW(network.parameters())
optimizer.register_step_post_hook(end)
if framework == "transformers":
    import transformers

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": forward(x)}

    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "per_device_train_batch_size": 1}
    arguments = transformers.TrainingArguments(output, max_steps=updates, save_steps=3, save_total_limit=1, **quiet)
    data = [{"x": row} for row in rows]
    transformers.Trainer(Model(), arguments, train_dataset=data, optimizers=(optimizer, None)).train()
else:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            return forward(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

    saves = lightning.pytorch.callbacks.ModelCheckpoint(output, every_n_train_steps=3)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=updates, callbacks=[saves], logger=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(rows))
out.write_text(json.dumps(gaps[1:]))
