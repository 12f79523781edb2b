"""Fits y = 3x + 1 by stochastic gradient descent. It needs only Python, and also runs by itself."""

import argparse
import json
import random
import time

import trainonce

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

run = trainonce.attach()
run.declare(lr=args.lr)
slope = offset = 0.0
if run.checkpoint:
    slope, offset = json.loads((run.checkpoint / "weights.json").read_text())

for update in run.updates(600):
    x = random.Random(f"{args.seed}/{update}").uniform(-1, 1)  # a function of the update, so nothing to save
    error = slope * x + offset - (3 * x + 1)
    slope -= args.lr * error * x
    offset -= args.lr * error
    time.sleep(0.02)  # stands in for real work

    run.report(update, loss=error**2, lr=args.lr)
    if run.should_save():
        with run.saving() as folder:
            (folder / "weights.json").write_text(json.dumps([slope, offset]))

print(f"y = {slope:.4f} x + {offset:.4f}")
