"""A script whose one weight is the sum of its rates, which are halved at each update from `--decay` on.

In the folder that it is given, `pause-ARM-N` holds it before update N, and `crash-ARM-N` raises there.
"""

import argparse
import json
import struct
import time
from pathlib import Path

import trainonce

parser = argparse.ArgumentParser()
parser.add_argument("notes", type=Path)
parser.add_argument("arm")
parser.add_argument("--lr", type=float, default=1.0)
parser.add_argument("--decay", type=int, default=10**9)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--total", type=int, default=10)
parser.add_argument("--pace", type=float, default=0.0)
options = parser.parse_args()

run = trainonce.attach()
run.declare(lr=options.lr, decay=options.decay)
weight = struct.unpack("<d", (run.checkpoint / "model.safetensors").read_bytes()[-8:])[0] if run.checkpoint else 0.0
for update in run.updates(options.total):
    while (options.notes / f"pause-{options.arm}-{update}").exists():
        (options.notes / f"reached-pause-{options.arm}-{update}").touch()
        time.sleep(0.02)
    if (options.notes / f"crash-{options.arm}-{update}").exists():
        raise RuntimeError("planted")
    time.sleep(options.pace)
    rate = options.lr / 2 ** max(0, update - options.decay + 1)
    weight += rate
    with (options.notes / f"trained-{options.arm}").open("a") as record:
        print(update, file=record)
    run.report(update, loss=options.seed + 1 / weight, lr=rate, **({"rare": update} if update % 4 == 1 else {}))
    if run.should_save():
        with run.saving() as folder:
            header = json.dumps({"w": {"dtype": "F64", "shape": [1], "data_offsets": [0, 8]}}).encode()
            (folder / "model.safetensors").write_bytes(
                struct.pack("<Q", len(header)) + header + struct.pack("<d", weight)
            )
            (folder / "ballast").write_bytes(bytes([update % 256]) * (1 << 20))
