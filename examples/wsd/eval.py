"""Scores one checkpoint on points that it has not seen, and writes the figures as JSON."""

import argparse
import json
from pathlib import Path

import numpy
from safetensors.numpy import load_file

parser = argparse.ArgumentParser()
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--json", type=Path, required=True)
options = parser.parse_args()

weights = load_file(options.checkpoint / "model.safetensors")
points = numpy.random.default_rng(0).standard_normal((10_000, 2))
hidden = numpy.maximum(points @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
guesses = (hidden @ weights["out.weight"].T + weights["out.bias"]).argmax(1)
accuracy = (guesses == 2 * (points[:, 0] > 0) + (points[:, 1] > 0)).mean()
options.json.write_text(json.dumps({"accuracy": float(accuracy)}))
