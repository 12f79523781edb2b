"""A LightningCLI script that knows nothing of trainonce."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from steering import DEVICE, loss_of, network, note_update, note_weights, rows, schedule_of


class Model(LightningModule):
    def __init__(self, notes: str):
        super().__init__()
        self.notes, self.net = notes, network()

    def training_step(self, batch, _):
        return loss_of(self.net, batch)

    def on_train_batch_end(self, *_):
        note_update(self.notes, self.global_step)

    def validation_step(self, batch, _):
        self.log("val", loss_of(self.net, batch), sync_dist=True)

    def on_train_end(self):
        note_weights(self.notes, self)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": schedule_of(optimizer), "interval": "step"}]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(rows(20 * self.trainer.world_size), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(rows(8), batch_size=4)


usual = {
    "accelerator": DEVICE,
    "devices": 1,
    "max_steps": 12,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
LightningCLI(Model, trainer_defaults=usual, seed_everything_default=0)
