"""Fits a line by gradient descent. Too low a rate does not get there, and too high a one diverges."""

import json
import sys

import trainonce

rate = float(sys.argv[1])
run = trainonce.attach()
slope = json.loads((run.checkpoint / "slope.json").read_text()) if run.checkpoint else 0.0
for update in run.updates(50):
    error = slope - 3
    slope -= rate * 2 * error
    run.report(update, loss=error * error)
    if run.should_save():
        with run.saving() as folder:
            (folder / "slope.json").write_text(json.dumps(slope))
