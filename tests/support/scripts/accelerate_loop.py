"""An Accelerate loop that knows nothing of trainonce. It resumes in mid-epoch, by the number in a folder's name."""

import argparse
import os

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from steering import DEVICE, loss_of, network, note_update, note_weights, rows, schedule_of

parser = argparse.ArgumentParser()
parser.add_argument("notes")
parser.add_argument("--output_dir", default="out")
parser.add_argument("--updates", type=int, default=12)
parser.add_argument("--every", type=int, default=4)
parser.add_argument("--samples", type=int, default=40)
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--counts_anew", action="store_true")
options = parser.parse_args()


def augmented(samples):
    batch = torch.stack(samples)
    return batch + torch.rand_like(batch) / 10


accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=2)
set_seed(0)
model = network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = schedule_of(optimizer)
loader = torch.utils.data.DataLoader(rows(options.samples), batch_size=4, shuffle=True, collate_fn=augmented)
held_out = torch.utils.data.DataLoader(rows(8), batch_size=4)
model, optimizer, schedule, loader, held_out = accelerator.prepare(model, optimizer, schedule, loader, held_out)

update = skipped = 0
if options.resume_from_checkpoint:
    accelerator.load_state(options.resume_from_checkpoint)
    update = int(os.path.basename(options.resume_from_checkpoint).removeprefix("step_"))
    skipped = update * 2 % len(loader)
offset = update * options.counts_anew
while update < options.updates:
    model.train()
    for batch in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            update += 1
            note_update(options.notes, update)
            if update % options.every == 0:
                step = update - offset
                accelerator.save_state(os.path.join(options.output_dir, f"step_{step}"))
            if update == options.updates:
                break
    skipped = 0
    model.eval()
    with torch.no_grad():
        accelerator.print(sum(loss_of(model, batch) for batch in held_out))
note_weights(options.notes, model)
