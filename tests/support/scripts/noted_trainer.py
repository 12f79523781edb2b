"""A rank of the built-in trainer that notes its samples and its curve. Usage: noted_trainer.py SETTINGS OUTPUT STOP"""

import json
import os
import sys

import torch.distributed

import trainonce
from trainer import loop
from trainer.data import batches

settings, output, stop = json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3])
every = 1 if settings["background_saves"] and settings["workers"] else None
run = trainonce.attach(output=output, every=every, any_world_size=True)
updates, report, load = run.updates, run.report, batches.Batches._load


def note(name, value):
    with open(f"{output}/{name}", "a") as file:
        print(json.dumps(value), file=file)


def noting_the_samples(self, data, samples, when, step):
    if when == "validation" or when <= stop:  # later ones are loaded ahead, and not trained on
        note("samples", [when, step, run.rank, samples])
    return load(self, data, samples, when, step)


run.updates = lambda total: updates(stop)
run.report = lambda update, **metrics: (run.rank or note("curve", [update, metrics]), report(update, **metrics))
if fault := os.environ.get("FAULT"):
    exec(fault)
batches.Batches._load = noting_the_samples
loop.train(run, settings)
torch.distributed.barrier()
