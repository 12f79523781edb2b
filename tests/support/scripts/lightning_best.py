"""A Lightning script that keeps its best three checkpoints. The second epoch is the best of all."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, _):
        self.log("val_loss", [0.9, 0.1, 0.8, 0.5, 0.4][self.current_epoch], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


batches = [torch.ones(1, 2)] * 2
best = ModelCheckpoint(sys.argv[1], monitor="val_loss", save_top_k=3)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=5, callbacks=[best], logger=False, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(batches, batch_size=None), torch.utils.data.DataLoader(batches))
