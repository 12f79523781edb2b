"""A Lightning script that knows nothing of trainonce. Its one argument is the folder for its logs and checkpoints."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.net(batch)[:, 0] - batch.sum(1)).square().mean()

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


lightning.seed_everything(0)
rows = torch.randn(1408, 8)
best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")
trainer = lightning.Trainer(max_epochs=5, devices=1, default_root_dir=sys.argv[1], callbacks=[best])
trainer.fit(Regression(), DataLoader(rows[:1280], batch_size=32, shuffle=True), DataLoader(rows[1280:], batch_size=32))
print(f"final loss {trainer.callback_metrics['val_loss'].item()!r}")
