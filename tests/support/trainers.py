"""The settings and data of a small built-in trainer on two ranks, with two stages."""

import json
import random
import shutil
from array import array

from orchestrator.job.start.launch import trainer_settings
from orchestrator.spec.parsing.nodes import Node, Origin
from orchestrator.spec.resolve import resolve
from support import zero
from support.lab import SCRIPTS

CONTEXT, UPDATES, SECOND_STAGE = 16, 20, 8
GPT = {"gpt": {"layers": 1, "width": 32, "heads": 2, "context": CONTEXT, "dropout": 0.1}}


def write_data(folder, kind, samples):
    generator, path = random.Random(samples), folder / f"{samples}.{'jsonl' if kind == 'own' else kind}"
    text = "".join(generator.choices(["lease ", "seal ", "standby ", "arm "], k=samples * CONTEXT))[
        : samples * CONTEXT + 1
    ]
    records = (
        {"prompt": text[n : n + 3], "completion": text[n + 3 : n + generator.randint(4, 30)]} for n in range(samples)
    )
    lines = "".join(f"{json.dumps(record)}\n" for record in records)
    path.write_bytes({"txt": text.encode(), "bin": array("H", list(text.encode())).tobytes()}.get(kind, lines.encode()))
    return path.name


def describe(folder, kind="txt", **keys):
    shutil.copy(SCRIPTS / "own_task.py", folder / "trainer.py")  # the name of our own package
    trainer = {
        "model": {"factory": "trainer:build", "options": {"width": 24}} if kind == "own" else GPT,
        "data": [
            write_data(folder, kind, 60),
            {"path": write_data(folder, kind, 43), "start": SECOND_STAGE, "epochs": 3},
        ],
        "validation": {"path": write_data(folder, kind, 5), "every": 4},
        "optimizer": {"lr": 3e-3},
        "schedule": {"updates": UPDATES, "warmup": 4},
        "batch": {"micro": 2, "accumulation": 2},
        **keys,
    }
    campaign = {"campaign": "c", "cluster": "local", "trainer": trainer, "resources": {"ranks": 2}, "arms": {"a": {}}}
    (arm,) = resolve(Node.wrap(campaign, Origin("campaign", None, folder)), folder / "home")
    return trainer_settings(arm.spec)


def curve(output):
    return [(update, zero.steady(metrics)) for update, metrics in lines(output / "curve")]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
