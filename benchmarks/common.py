"""What the benchmarks share: a row of results, timing, and an installation of their own."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

SCRIPTS = Path(__file__).parent / "scripts"
HEAD = "| What | trainonce | Beside | Target | Met |\n|---|---|---|---|---|"
TRAINONCE = str(Path(sys.executable).with_name("trainonce"))


class Row(NamedTuple):
    what: str
    ours: str
    beside: str = ""
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        met = {True: "yes", False: "**no**", None: ""}[self.met]
        return f"| {self.what} | {self.ours} | {self.beside} | {self.target} | {met} |"


def enter_installation(folder: Path) -> None:
    """So that no benchmark can reach the user's database, service or cluster."""
    for name in [name for name in os.environ if name.startswith(("TRAINONCE_", "SLURM_", "SBATCH_"))]:
        del os.environ[name]
    (folder / "no-slurm.conf").touch()
    os.environ.update(
        TRAINONCE_HOME=str(folder / "home"),
        SLURM_CONF=str(folder / "no-slurm.conf"),
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
        TORCHDYNAMO_DISABLE="1",
        HF_HUB_OFFLINE="1",
    )


def run(*command: object, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    words = [*map(str, command)]
    done = subprocess.run(words, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def submit(folder: Path, *options: str, env: Mapping[str, str] | None = None, **keys: Any) -> None:
    """By default one local arm, which is named after the folder and runs among the scripts."""
    folder.mkdir(exist_ok=True)
    usual = {"campaign": folder.name, "cluster": "local", "code": str(SCRIPTS), "params": {"run": folder.name}}
    (folder / "campaign.json").write_text(json.dumps({**usual, "arms": {"a": {}}, **keys}))
    run(TRAINONCE, "submit", folder / "campaign.json", *options, env=env)


def train(folder: Path, **keys: Any) -> Path:
    """Submit an arm and wait for it. Returns its output folder."""
    submit(folder, **keys)
    attempt = folder / "runs" / folder.name / "a/attempt-1"
    while not (attempt / "allocations/0001/outcome.json").exists():  # `wait` would take a share of the cores
        time.sleep(0.5)
    run(TRAINONCE, "wait", folder.name)
    return attempt / "output"


def seconds(action: Callable[[], object], runs: int = 1) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
