"""Peak memory and time of `handoff` and `adopt`, for a small arm and for one a hundred times its size."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import os, sys, trainonce
run = trainonce.attach()
for update in run.updates(1):
    with run.saving() as folder, (folder / "weights").open("wb") as file:
        file.writelines(os.urandom(10**6) for _ in range(int(sys.argv[1])))
"""


def trainonce(home: Path, *arguments: object) -> str:
    began, command = time.monotonic(), [sys.executable, "-m", "orchestrator.cli", *map(str, arguments)]
    environment = {**os.environ, "TRAINONCE_HOME": str(home)}
    process = subprocess.Popen(
        command, cwd=home.parent, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`trainonce {arguments[0]}` failed.")
    return f"{usage.ru_maxrss / 1000:.0f} MB, {time.monotonic() - began:.1f} s"


def measure(folder: Path, megabytes: int, lines: int) -> None:
    (code := folder / "code").mkdir()
    (code / "train.py").write_text(SCRIPT)
    with (folder / "train.jsonl").open("w") as file:
        file.writelines(
            f'{{"image": "/old/images/{number:08d}.png", "text": "{"word " * 20}"}}\n' for number in range(lines)
        )
    campaign = {"campaign": "c", "cluster": "local", "code": "code", "command": f"python3 train.py {megabytes}"}
    (folder / "c.json").write_text(json.dumps({**campaign, "inputs": {"manifest": "train.jsonl"}, "arms": {"a": {}}}))
    trainonce(folder / "first", "submit", "c.json")
    trainonce(folder / "first", "wait", "a")
    handoff = trainonce(folder / "first", "handoff", "a", "--to", "anyone", "--out", "bundle")
    adopt = trainonce(folder / "second", "adopt", "bundle", "--map", "/old/images=/new", "--set", "root=there")
    print(f"| {megabytes:,} MB | {lines:,} | {handoff} | {adopt} |")


if __name__ == "__main__":
    print("| Checkpoint | Lines | `handoff` | `adopt --map` |\n|---|---|---|---|")
    for size in ((50, 10_000), (5000, 1_000_000)):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), *size)
