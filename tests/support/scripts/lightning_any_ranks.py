"""A Lightning script that knows nothing of the number of ranks. Its options come as JSON, and it notes what it does."""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
from torch.utils import data

from trainonce.hooks.lightning import adapter

if "TRAINONCE_HOOK" not in os.environ:  # no job has installed it
    adapter.patch(sys.modules[lightning.Trainer.__module__])
options = json.loads(sys.argv[1])
output, rank = Path(options["output"]), int(os.environ.get("LOCAL_RANK", 0))


def note(name, *values):
    with (output / name).open("a") as file:
        file.write(json.dumps(values) + "\n")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        middle = {"dropout": torch.nn.Dropout(0.1), "norm": torch.nn.BatchNorm1d(8)}.get(options.get("layer"))
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 8), middle or torch.nn.Tanh(), torch.nn.Linear(8, 1))
        self.seen = torchmetrics.SumMetric()

    def training_step(self, batch, _):
        places, rows = batch
        losses = (self.net(rows)[:, 0] - rows.sin().sum(1)).square()
        if self.training:
            note("drawn", self.global_step, places.tolist())
        self.seen.update(len(places))
        self.log("count", float(len(places)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        return losses.sum() if options.get("summed") else losses.mean()

    def validation_step(self, *_):
        pass

    def on_validation_start(self):
        if rank == 0 and not self.trainer.sanity_checking:
            note("validated", self.global_step)

    def on_train_epoch_end(self):
        counts = float(self.seen.compute()), float(self.trainer.callback_metrics["count"])
        self.seen.reset()
        if rank == 0:
            note("counted", *counts)

    def on_load_checkpoint(self, checkpoint):
        if options.get("tampers"):
            checkpoint["optimizer_states"][0]["state"][0]["exp_avg"][0, 0] += 1e-6

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


lightning.seed_everything(3 + rank * options.get("own_seeds", 0))
count, model = options.get("samples", 32), Model()
rows = data.TensorDataset(torch.arange(count), torch.randn(count, 3))
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ["RANKS_TO_USE"]),  # as "auto" would on GPUs
    default_root_dir=output,
    **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False),
    **{"max_epochs": 3, "accumulate_grad_batches": 2, **options.get("trainer", {})},
)
loader = data.DataLoader(rows, **{"batch_size": 2, "shuffle": True, **options.get("loader", {})})
trainer.fit(model, loader, data.DataLoader(rows, batch_size=16))
if rank == 0:
    from safetensors.torch import save_file

    save_file(dict(model.named_parameters()), output / "final.safetensors")
