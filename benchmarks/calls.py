"""What the calls, the HF hook and the observer add to each update: the same script in a job, and by itself."""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import SCRIPTS, Row, run, train

_TINY = {"model_type": "gpt2", "vocab_size": 256, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 1}


def _turn(path: Path) -> float:
    return median(b - a for a, b in itertools.pairwise(json.loads(path.read_text())))


def _compare(folder: Path, runs: int, script: str, *arguments: object) -> tuple[float, float]:
    command, ours, alone = [sys.executable, script, str(folder.with_name("ticks")), *map(str, arguments)], [], []
    for number in range(runs):
        run(*command, cwd=SCRIPTS)
        alone.append(_turn(folder.with_name("ticks")))
        output = train(folder.with_name(f"{folder.name}-{number}"), command=command)
        assert json.loads(output.with_name("contract.json").read_text())["hooked"] == (script != "observed.py")
        ours.append(_turn(folder.with_name("ticks")))
    return median(ours), median(alone)


def measure(folder: Path, runs: int) -> Iterator[Row]:
    (folder / "config.json").write_text(json.dumps(_TINY))
    steps = {"max_steps": 50, "per_device_train_batch_size": 1, "logging_steps": 10}
    settings = json.dumps({"model": str(folder), "samples": 50, "context": 16, "length": 0.1, "arguments": steps})
    for what, (ours, alone) in {
        "The calls, in an empty loop": _compare(folder / "empty", runs, "calls.py", 0, 5000),
        "The calls, in an update of 100 ms": _compare(folder / "calls", runs, "calls.py", 0.1, 50),
        "The HF hook, in an update of 100 ms": _compare(folder / "hook", runs, "hf.py", settings),
        "The observer, in an update of 100 ms": _compare(folder / "observer", runs, "observed.py", 0.1, 50),
    }.items():
        added = ours - alone
        share = f", {added / alone:.2%}" if alone >= 0.1 else ""
        beside = f"without us the update takes {alone * 1000:.2f} ms"
        yield Row(
            what, f"adds {added * 1000:.2f} ms{share}", beside, "under 1 ms" + ", and 1%" * bool(share), added < 1e-3
        )
