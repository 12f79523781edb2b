"""A script with no hook. Its "weights" are a hash of every update so far, saved in place at OUT/STEP/.

It resumes from what OUT/latest.txt names, and keeps a record of its own in the notes folder. A test steers it with
files there:

    pause-N       wait before update N for as long as the file exists
    stall-N       wait halfway through the save of update N for as long as the file exists
    die-N         crash halfway through the save of update N, once, with latest.txt written
    quit-N        exit with 0 after saving update N, once
    say-N         print the file's text before update N
    rate          a factor for the learning rate
    amnesia       start from zero, whatever is saved
"""

import argparse
import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("notes", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--total", type=int, default=20)
parser.add_argument("--every", type=int, default=5)
parser.add_argument("--pace", type=float, default=0.0)
parser.add_argument("--signal")
arguments = parser.parse_args()
notes, out, told, update = arguments.notes, arguments.out, [], 0
if arguments.signal:
    signal.signal(
        signal.Signals[arguments.signal], lambda *_: told.append((notes / f"reached-signal-{update}").touch())
    )


def wait_while(name):
    while (notes / name).exists():
        (notes / f"reached-{name}").touch()
        time.sleep(0.02)


def once(name):
    return (notes / name).exists() and not (notes / name).unlink()


def save(update):
    folder = out / str(update)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights").write_text(weights[:32])
    (out / "latest.txt").write_text(f"{update}\n")
    wait_while(f"stall-{update}")
    if once(f"die-{update}"):
        sys.exit("died in a save")
    (folder / "weights").write_text(weights)
    (folder / "done").touch()


start = (
    int((out / "latest.txt").read_text()) if (out / "latest.txt").exists() and not (notes / "amnesia").exists() else 0
)
weights = (out / str(start) / "weights").read_text() if start else ""
factor = float((notes / "rate").read_text()) if (notes / "rate").exists() else 1.0
job = os.environ.get("SLURM_JOB_ID") or os.environ.get("TRAINONCE_LOCAL_JOB_ID")
for update in range(start + 1, arguments.total + 1):
    wait_while(f"pause-{update}")
    if (notes / f"say-{update}").exists():
        print((notes / f"say-{update}").read_text())
    time.sleep(arguments.pace)
    weights = hashlib.sha256(f"{weights}{update}".encode()).hexdigest()
    with (notes / "record.jsonl").open("a") as record:
        record.write(json.dumps({"update": update, "rank": 0, "job": job}) + "\n")
    print(f"\x1b[32mstep {update:,}\x1b[0m loss {1 / update:.3f} lr {factor * 0.999**update:.3g}", end="\r")
    stop = bool(told)
    if stop or update % arguments.every == 0 or update == arguments.total:
        save(update)
    if stop:
        sys.exit(75)
    if once(f"quit-{update}"):
        sys.exit(0)
(out / "final-0").write_text(weights)
