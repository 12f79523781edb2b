"""How long an unmodified Trainer or Lightning script stands still for its own saves: in a job, and by itself."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import SCRIPTS, Row, run, train


def _stalls(path: Path) -> list[float]:
    """What the gap after each third update has beyond the usual one."""
    gaps = json.loads(path.read_text())
    return [gap - median(gaps[::3]) for gap in gaps[2::3]]


def measure(folder: Path, runs: int) -> Iterator[Row]:
    for framework, name in (("transformers", "the HF Trainer"), ("lightning", "Lightning")):
        command = [sys.executable, "hooked_saves.py", framework, str(gaps := folder / "gaps"), str(runs)]
        run(*command, cwd=SCRIPTS)
        alone = median(_stalls(gaps)[1:])
        shutil.rmtree(folder / "output")
        shutil.rmtree(train(folder / framework, command=command, checkpoints={"every": 3}))
        first, *later = _stalls(gaps)
        ours, beside = f"{median(later):.2f} s; {first:.2f} s the first time", f"by itself: {alone:.2f} s"
        ratio = alone / median(later)
        what = f"Stall for a save of {name}, 101M parameters"
        yield Row(what, ours, f"{beside}, {ratio:.1f} times as long", "5 times less", ratio >= 5)
