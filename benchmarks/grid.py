"""A grid of 1,000 arms with 10 evaluations each: its plan, and its results, which are written records."""

import itertools
import json
import random
import resource
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from support import showcase

from benchmarks.common import TRAINONCE, Row, run, seconds
from orchestrator.armdir.evaluations import EvaluationDirectory
from orchestrator.model.records import Due, Evaluated, Saved

GRID = {"lr": [float(f"{n}e-4") for n in range(1, 21)], "warmup": [*range(10)]}
SEEDS, UNTIL, EVERY = [1, 2, 3, 4, 5], 100, 10
ARMS = len(GRID["lr"]) * len(GRID["warmup"]) * len(SEEDS)
EVALUATE = {"command": "python3 eval.py {{checkpoint}} --json {{result}}", "every": EVERY}
HALF = {"grid": {"warmup": GRID["warmup"][::2]}}
BRANCHED = {"trunk": HALF, "cooldown": {**HALF, "from": f"trunk@{UNTIL - 2 * EVERY}"}}


def write_campaign(project: Path, **more: object) -> Path:
    project.mkdir()
    (project / "train.py").write_text("import trainonce\n\nrun = trainonce.attach()\n")
    (project / "eval.py").touch()
    keys = {
        "campaign": "planned",
        "cluster": "local",
        "command": "python3 train.py --lr {{params.lr}} --warmup {{params.warmup}} --seed {{seed}} --out {{output}}",
        "grid": GRID,
        "seeds": SEEDS,
        "until": UNTIL,
        "evaluate": EVALUATE,
        "checkpoints": {"best": {"metric": "accuracy", "mode": "max"}},
    }
    (project / "campaign.json").write_text(json.dumps(keys | more))
    return project / "campaign.json"


def write_arms(root: Path) -> None:
    noise, jobs = random.Random(0), [showcase.Job(UNTIL, "finished")]
    for lr, warmup, seed in itertools.product(*GRID.values(), SEEDS):
        params = {"lr": lr, "warmup": warmup}
        keys = {"params": params, "seed": seed, "science": {"params": params, "seed": seed}, "evaluate": EVALUATE}
        name = f"lr={lr}-warmup={warmup}-s{seed}"
        directory = showcase.write_arm(root, "ended", name, jobs, UNTIL, every=EVERY, ended=7200.0, **keys)
        for number, update in enumerate(range(EVERY, UNTIL + 1, EVERY), 1):
            evaluation, now = EvaluationDirectory(directory, number), time.time() - 7200
            checkpoint = Saved(update=update, path=f"attempt-1/output/checkpoint-{update}", seal="none")
            metrics = {name: noise.random() for name in ("accuracy", "f1", "eval_loss")}
            evaluation.begin(Due(checkpoint=checkpoint, time=now, requests=0))
            evaluation.conclude(Evaluated(metrics=metrics, time=now, job_id=str(number), gpu_seconds=60))
    run(TRAINONCE, "reindex", root)


def _cost(words: Sequence[object]) -> tuple[float, float]:
    """Seconds by the clock, and of CPU."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    took = seconds(lambda: run(TRAINONCE, *words))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return took, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(folder: Path, runs: int) -> Iterator[Row]:
    files = write_campaign(folder / "plain"), write_campaign(folder / "branched", arms=BRANCHED)
    write_arms(folder / "runs")
    plans = [json.loads(run(TRAINONCE, "submit", file, "--dry-run", "--json"))["arms"] for file in files]
    rows = json.loads(run(TRAINONCE, "results", "ended", "--json"))
    if {*map(len, plans), sum("accuracy" in row["metrics"] for row in rows)} != {ARMS}:
        raise RuntimeError(f"A plan or the results lack some of the {ARMS:,} arms.")

    whole = f"`submit --dry-run` of a grid of {ARMS:,} arms with {UNTIL // EVERY} evaluations each"
    commands = {
        "--help": ("--help",),
        whole: ("submit", files[0], "--dry-run"),
        "The same, where half are branches of the others": ("submit", files[1], "--dry-run"),
        "`results` of that grid": ("results", "ended"),
        "The same with `--group`": ("results", "ended", "--group"),
    }
    turns = [{what: _cost(words) for what, words in commands.items()} for _ in range(runs)]
    least = median(turn["--help"][0] for turn in turns)
    for what, (verb, *_) in [*commands.items()][1:]:
        took, cpu = (median(turn[what][which] for turn in turns) for which in (0, 1))
        ours = f"{took:.2f} s, {cpu:.2f} s of CPU"
        if verb == "submit":
            yield Row(what, ours, "", "under 3 s", took < 3)
        else:
            yield Row(what, ours, f"`--help`: {least:.2f} s", "under 1 s more", took - least < 1)
