"""A framework that takes everything from one YAML file, and tells of its progress only in its log.

It has a fault that real ones have had: resumed inside a later data stage, its scheduler counts from the start of
that stage. `schedule_origin: run` mends it.
"""

import json
import math
import random
import sys
import time
from pathlib import Path

import yaml

config = yaml.safe_load(Path(sys.argv[1]).read_text())
checkpoints, schedule = Path(config["checkpoints_path"]), config["schedule"]


def rate(step: int) -> float:
    if step <= schedule["warmup"]:
        return schedule["peak"] * step / schedule["warmup"]
    done = (step - schedule["warmup"]) / (schedule["steps"] - schedule["warmup"])
    return schedule["floor"] + (schedule["peak"] - schedule["floor"]) * (1 + math.cos(math.pi * done)) / 2


def save(step: int, weight: float) -> None:
    folder = checkpoints / str(step)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "state.json").write_text(json.dumps({"step": step, "weight": weight}))
    (checkpoints / "latest.txt").write_text(str(step))
    (folder / "model_config.json").write_text(json.dumps({"parameters": 1}))


state = {"step": 0, "weight": 0.0}
if (checkpoints / "latest.txt").exists():
    state = json.loads((checkpoints / (checkpoints / "latest.txt").read_text() / "state.json").read_text())
weight, stage_start = state["weight"], max(start for start in config["stages"] if start <= state["step"] + 1)
shift = stage_start - 1 if config["schedule_origin"] == "stage" else 0

for step in range(state["step"] + 1, config["stop_at"] + 1):
    error = weight - 3 - random.Random(step).gauss(0, 0.1)
    lr = rate(step - shift)
    weight -= lr * 2 * error
    time.sleep(config["seconds_per_step"])
    print(f"iteration: {step} / {schedule['steps']} | lm_loss: {error**2:.3g} | lr: {lr:.3g}")
    switched = Path(config["kill_switch_path"]).exists()
    if switched or step % config["checkpoint_interval"] == 0 or step == config["stop_at"]:
        save(step, weight)
    if switched:
        break
