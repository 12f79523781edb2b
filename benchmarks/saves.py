"""How long training stands still for a save, with 100M parameters on two ranks."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import Row, train
from orchestrator.model.trainer import Trainer


def measure(folder: Path, runs: int) -> Iterator[Row]:
    return stalls(folder, runs, {"layers": 8, "width": 1024}, "fp32", {"ranks": 2})


def stalls(folder: Path, runs: int, shape: dict[str, int], precision: str, resources: dict[str, int]) -> Iterator[Row]:
    (folder / "text").write_text("lease seal standby arm " * 100)
    model = {"gpt": {**shape, "heads": 8, "context": 32}}
    keys = {"model": model, "data": str(folder / "text"), "schedule": {"updates": 1000}, "precision": precision}
    trainer = Trainer.model_validate(keys)
    (folder / "settings").write_text(json.dumps({**trainer.plain(), "seed": 0}))
    command = [sys.executable, "stall.py", str(folder / "settings"), str(runs)]
    output = train(folder / "saves", command=command, launch="rank", resources=resources, checkpoints={"keep": 1})
    times = json.loads((output / "times").read_text())
    stall, plain, alone = median(times["stall"][1:]), median(times["plain"][1:]), median(times["alone"])
    beside = f"`save_checkpoint` and fsync: {plain:.2f} s, {plain / stall:.1f} times as long"
    what = f"Stall per save, {times['parameters'] / 1e6:.0f}M parameters"
    yield Row(
        what, f"{stall:.2f} s; {times['stall'][0]:.2f} s the first time", beside, "10 times less", plain >= 10 * stall
    )
    overlapped, count = median(times["overlapped"]), len(times["overlapped"]) / (runs + 1)
    ours = f"{overlapped:.2f} s, for {count:.1f} updates a save"
    yield Row("An update while a save is written", ours, f"with none: {alone:.2f} s")
