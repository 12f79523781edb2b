"""Campaigns of scheduled.py and grade.py, and what those scripts themselves have noted."""

import shutil
import struct
from pathlib import Path

from support.lab import SCRIPTS


def write(lab, flags="", params=(), **keys):
    for name in ("scheduled.py", "grade.py"):
        shutil.copy(SCRIPTS / name, lab.project)
    options = "--lr {{params.lr}} --decay {{params.decay}} --seed {{seed}}"
    command = f"python3 scheduled.py {lab.notes} {{{{arm}}}} {options} {flags}"
    return lab.campaign(command=command, params={"lr": 1, "decay": 1000, **dict(params)}, **keys)


def grading(lab, **keys):
    return {
        "command": f"python3 grade.py {lab.notes} {{{{arm}}}} {{{{checkpoint}}}} {{{{update}}}} {{{{result}}}}",
        **keys,
    }


def trained(lab, arm="a"):
    return _numbers(lab.notes / f"trained-{arm}")


def graded(lab, arm="a"):
    return sorted(_numbers(lab.notes / f"graded-{arm}"))


def weight(lab, arm="a"):
    return struct.unpack("<d", Path(lab.show(arm)["checkpoints"][-1]["path"], "model.safetensors").read_bytes()[-8:])[0]


def evaluations(lab, arm="a"):
    return {each["update"]: each["state"] for each in lab.show(arm)["attempts"][-1]["evaluations"] if each["counts"]}


def on_disk(lab, arm="a"):
    return sorted(int(path.name.rpartition("-")[2]) for path in Path(lab.show(arm)["output"]).glob("checkpoint-*"))


def states(lab, *options):
    return {each["name"]: each["state"] for each in lab.json("status", *options)}


def _numbers(path):
    return [int(line) for line in path.read_text().split()] if path.exists() else []
