"""A stand-in for a training script. Its "weights" are a hash of every update so far, in order.

It keeps a record of its own, outside trainonce: one line for each update on each rank. A test steers it
with files in the same folder:

    pause-N       wait before update N for as long as the file exists
    stall-N       wait halfway through the save of update N for as long as the file exists
    crash-N       the last rank raises before update N
    nan-N         the loss of update N is not a number

A file that holds a job id or a node's name is meant for that one alone, and None/RANK for that rank with no checkpoint.
"""

import argparse
import hashlib
import itertools
import json
import os
import time
from pathlib import Path

import trainonce

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--total", type=int, default=20)
parser.add_argument("--pace", type=float, default=0.0)
parser.add_argument("--loader", action="store_true", help="take a batch from a torch loader's worker each update")
parser.add_argument("--ballast", type=int, default=0, help="bytes to add to each checkpoint")
arguments = parser.parse_args()
job = os.environ.get("SLURM_JOB_ID") or os.environ.get("TRAINONCE_LOCAL_JOB_ID")
node = os.environ.get("SLURMD_NODENAME")
batches = itertools.repeat(None)
if arguments.loader:
    from torch.utils.data import DataLoader

    batches = iter(DataLoader(range(10**6), num_workers=1))


def planted(name):
    try:
        return (arguments.folder / name).read_text() in ("", job, node, f"{run.checkpoint}/{run.rank}")
    except FileNotFoundError:
        return False


def wait_while(name):
    if planted(name):
        (arguments.folder / f"reached-{name}").touch()
    while planted(name):
        time.sleep(0.02)


run = trainonce.attach()
weights = (run.checkpoint / f"rank-{run.rank}").read_text() if run.checkpoint else ""
for update in run.updates(arguments.total):
    wait_while(f"pause-{update}")
    if planted(f"crash-{update}") and run.rank == run.world_size - 1:
        if node and (arguments.folder / f"crash-{update}").read_text() == node:
            raise RuntimeError("CUDA error: uncorrectable ECC error")
        raise RuntimeError(f"planted before update {update}")
    time.sleep(arguments.pace)
    weights = hashlib.sha256(f"{weights}{update}".encode()).hexdigest()
    next(batches)
    line = {"update": update, "rank": run.rank, "job": job, "time": time.time(), "pid": os.getpid()}
    with (arguments.folder / "record.jsonl").open("a") as record:
        record.write(json.dumps({**line, "node": node}) + "\n")
    print(f"[rank{run.rank}] update {update}")
    run.report(update, loss=float("nan") if planted(f"nan-{update}") else 1 / update, lr=0.1)
    if run.should_save():
        with run.saving() as folder:
            (folder / f"rank-{run.rank}").write_text(weights[:32])
            if arguments.ballast:
                (folder / f"ballast-{run.rank}").write_bytes(os.urandom(arguments.ballast))
            wait_while(f"stall-{update}")
            (folder / f"rank-{run.rank}").write_text(weights)
(run.output / f"final-{run.rank}").write_text(weights)
