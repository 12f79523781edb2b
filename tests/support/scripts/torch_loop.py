"""A hand-written loop that knows nothing of trainonce. It seeds at its start, and saves no random state.

With `--epochs` it goes through a loader, and saves after each pass. Otherwise it draws each batch at random.
"""

import argparse
import io
import os
import signal
import time
from pathlib import Path

import torch
from steering import DEVICE, loss_of, network, note_update, note_weights, planted, rows

parser = argparse.ArgumentParser()
parser.add_argument("notes")
parser.add_argument("--out", type=Path, default="out")
parser.add_argument("--updates", type=int, default=12)
parser.add_argument("--every", type=int, default=4)
parser.add_argument("--pace", type=float, default=0.0)
parser.add_argument("--epochs", action="store_true")
parser.add_argument(
    "--saves", default="overwriting", choices=["overwriting", "renaming", "numbered", "by-update", "folders"]
)
parser.add_argument("--resumes", default="by-flag", choices=["by-flag", "by-itself", "never"])
parser.add_argument("--own-generator", action="store_true")
parser.add_argument("--stairs", action="store_true")
parser.add_argument("--wrong-rate", action="store_true")
parser.add_argument("--scaler", action="store_true")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--resume", default="")
options = parser.parse_args()

rank = int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = trained = network()
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    trained = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(DEVICE, enabled=options.scaler)
data, generator = rows(8 * options.every), torch.Generator().manual_seed(1) if options.own_generator else None
loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)
options.out.mkdir(exist_ok=True)


def write(state, path):
    if planted(options.notes, f"tear-{update}"):
        torch.save(state, whole := io.BytesIO())
        path.write_bytes(whole.getvalue()[:2000])
        os.kill(os.getpid(), signal.SIGKILL)
    torch.save(state, path)


def save():
    weights, rest = {"model": model.state_dict()}, {"optimizer": optimizer.state_dict(), "step": update}
    rest["scaler"], number = scaler.state_dict(), update // options.every - 1
    if options.saves == "folders":
        (folder := options.out / f"epoch_{number}").mkdir(exist_ok=True)
        torch.save(weights, folder / "model.pt")
        write(rest, folder / "state.pt")
    else:
        names = {"numbered": f"model_{number}.pth", "by-update": f"model_{update}.pth", "renaming": "ckpt.tmp"}
        name = names.get(options.saves, "ckpt.pt")
        write(weights | rest, options.out / name)
        if options.saves == "renaming":
            os.replace(options.out / name, options.out / "ckpt.pt")


def load(path):
    state = {}
    for file in path.iterdir() if path.is_dir() else [path]:
        state |= torch.load(file) if file.suffix in (".pt", ".pth") else {}
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    scaler.load_state_dict(state["scaler"])
    return state["step"]


def train_on(batch):
    rate = 0.001 * 3 ** (update // options.every) if options.stairs else 0.01 * 0.99**update
    optimizer.param_groups[0]["lr"] = rate * (30 if start and options.wrong_rate else 1)
    losses = [loss_of(trained, half) / 2 for half in batch.chunk(2)[:1]]
    scaler.scale(losses[0]).backward()
    losses.append(loss_of(trained, batch.chunk(2)[1]) / 2)
    scaler.scale(losses[1]).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return sum(losses).detach()


step = torch.compile(train_on, backend="aot_eager") if options.compile else train_on
own = max((each for each in options.out.iterdir() if each.suffix != ".tmp"), default=None)
start = {"by-flag": options.resume, "by-itself": own, "never": None}[options.resumes]
update = load(Path(start)) if start else 0
while update < options.updates:
    drawn = (data[torch.randint(len(data), (8,), generator=generator)] for _ in range(options.every))
    for batch in loader if options.epochs else drawn:
        loss, update = float(step(batch)), update + 1
        time.sleep(options.pace)
        print(f"step {update} loss {loss:.4f}")
        note_update(options.notes, update, loss=loss, batch=batch.sum().item())
    if rank == 0:
        save()
    if options.epochs:  # an evaluation, which draws a seed
        next(iter(torch.utils.data.DataLoader(data[:4])))
note_weights(options.notes, model)
