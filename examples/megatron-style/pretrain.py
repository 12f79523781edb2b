"""A trainer with Megatron's habits. Each start writes into a new folder, and the last rank does the logging.

Without --recompute it pretends to run out of GPU memory at --long-from, where the sequences would grow.
"""

import argparse
import json
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

parser = argparse.ArgumentParser()
parser.add_argument("--save", type=Path, required=True)
parser.add_argument("--load", type=Path)
parser.add_argument("--train-iters", type=int, required=True)
parser.add_argument("--save-interval", type=int, default=20)
parser.add_argument("--long-from", type=int, default=50)
parser.add_argument("--recompute", action="store_true")
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank, last_rank = dist.get_rank(), dist.get_world_size() - 1
folder = [arguments.save / f"v{len(list(arguments.save.glob('v*')))}-{time.strftime('%Y%m%d-%H%M%S')}"]
dist.broadcast_object_list(folder)
state = {"model": {"weight": torch.zeros(8)}, "optimizer": {"momentum": torch.zeros(8)}}
weight, momentum = state["model"]["weight"], state["optimizer"]["momentum"]

start = 0
if arguments.load:
    start = int((arguments.load / "latest_checkpointed_iteration.txt").read_text())
    dcp.load(state, checkpoint_id=arguments.load / f"iter_{start:07d}")


def save(step: int) -> None:
    root = folder[0] / f"checkpoint-{step}"
    dcp.save(state, checkpoint_id=root / f"iter_{step:07d}")
    if rank == 0:
        (root / f"iter_{step:07d}" / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
        (root / "latest_checkpointed_iteration.txt").write_text(str(step))


told_to_stop = torch.zeros(1)
signal.signal(signal.SIGTERM, lambda *_: told_to_stop.fill_(1))
for step in range(start + 1, arguments.train_iters + 1):
    if step >= arguments.long_from and not arguments.recompute:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.50 GiB")
    error = weight - torch.arange(8) - torch.randn(8, generator=torch.Generator().manual_seed(step * 1024 + rank))
    shared = torch.cat([error, told_to_stop])
    dist.all_reduce(shared)
    lr = 0.02 * (1 - step / (arguments.train_iters + 1))
    weight -= lr * momentum.mul_(0.5).add_(shared[:8] / (last_rank + 1))
    time.sleep(0.1)
    if rank == last_rank:
        loss = error.square().mean()
        print(f" iteration {step:8d}/{arguments.train_iters:8d} | learning rate: {lr:.6E} | lm loss: {loss:.6E} |")
    if shared[8] or step % arguments.save_interval == 0 or step == arguments.train_iters:
        save(step)
    if shared[8]:
        break
dist.destroy_process_group()
