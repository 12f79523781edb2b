"""A lab's worth of arms. A tenth are live: real jobs that wait on a private Slurm. The others are written records."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median

from support import showcase
from support.sandbox import Sandbox

from benchmarks.common import TRAINONCE, Row, run, seconds, submit
from orchestrator.service.context import open_context
from orchestrator.service.service import Service
from orchestrator.service.settings import InstallationSettings

ARMS = 10_000
SUBMIT_WITHIN = 245 / 8  # seconds
LOOKS = {  # with the most that each may take, in times the imports
    "`status` among them": (("status",), 2.5),
    "`show` of one that waits": (("show", "second/a-s7"), 1.8),
    "`show` of one that has finished": (("show", "old-0/old-7"), 1.8),
}


def add_finished(root: Path, numbers: range) -> None:
    for n in numbers:
        showcase.write_arm(root, f"old-{n // 100}", f"old-{n}", [showcase.Job(5, "finished")], 5, ended=7200.0)
    run(TRAINONCE, "reindex", root)


def add_live(folder: Path, count: int) -> None:
    resources = {"time": "1h", "sbatch": ["--begin=now+1day"]}
    submit(folder, cluster="slurm", command="true", resources=resources, seeds=list(range(count)))


def _pass(folder: Path, runs: int) -> tuple[float, float]:
    """Its time, and how often it asks Slurm."""
    with Service(open_context(InstallationSettings.load(), "benchmark")) as service:
        service.reconcile(ask=True)
        (folder / "calls").write_text("")
        took = seconds(lambda: service.reconcile(ask=True), runs)
    return took, len((folder / "calls").read_text()) / runs


def _count_calls(folder: Path) -> None:
    (folder / "bin").mkdir()
    for name in ("squeue", "sacct", "scontrol", "scancel", "sbatch", "sinfo"):
        (folder / "bin" / name).write_text(f'#!/bin/sh\necho >>{folder}/calls\nexec {shutil.which(name)} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}/bin:{os.environ['PATH']}"


def _submitting(folder: Path, count: int, runs: int) -> float:
    def once(place: Path) -> float:
        home = {"TRAINONCE_HOME": str(place / "home")}
        return seconds(lambda: submit(place, "--hold", env=home, command="true", seeds=list(range(count))))

    return median(once(folder / f"held-{count}-{n}") for n in range(runs))


def _looking(rounds: int) -> Iterator[Row]:
    """The commands take turns with the imports, and each ratio is the median of those within a round."""
    commands = [(sys.executable, "-c", "import sqlalchemy.orm, typer"), (TRAINONCE, "--help")]
    commands += [(TRAINONCE, *words) for words, _ in LOOKS.values()]
    times = [[seconds(partial(run, *command)) for command in commands] for _ in range(rounds)]
    imports, helps, *looks = zip(*times, strict=True)
    beside = f"importing SQLAlchemy's ORM and typer: {median(imports):.2f} s"
    for (what, (_, target)), took in zip(LOOKS.items(), looks, strict=True):
        ratio = median(map(truediv, took, imports))
        yield Row(what, f"{median(took):.2f} s, {ratio:.2f} times", beside, f"at most {target} times", ratio <= target)
        beside = ""
    yield Row("`--help` among them", f"{median(helps):.2f} s", "", "under 0.3 s", median(helps) < 0.3)


def measure(folder: Path, runs: int) -> Iterator[Row]:
    with closing(Sandbox("--nodes", "1")) as slurm:
        os.environ.update(slurm.variables)
        _count_calls(folder)
        add_live(folder / "first", ARMS // 100)
        add_finished(folder / "some", range(ARMS * 9 // 100))
        tenth, _ = _pass(folder, runs)
        add_finished(folder / "more", range(ARMS * 9 // 100, ARMS * 9 // 10))
        few_live, _ = _pass(folder, runs)
        add_live(folder / "second", ARMS * 9 // 100)
        whole, calls = _pass(folder, runs)
        ours = f"{whole:.2f} s, {calls:g} Slurm call"
        beside = f"a tenth of both: {tenth:.2f} s; 100 live and 9,000 finished: {few_live:.2f} s"
        met = whole < 1 and 1 <= calls <= 2 and few_live < 1.5 * tenth
        yield Row("A pass over 10,000 arms, 1,000 live", ours, beside, "under 1 s, 2 calls; follows the live", met)
        yield from _looking(4 * runs + 1)
    small, large = (_submitting(folder, count, runs) for count in (ARMS // 10, ARMS))
    met = large <= SUBMIT_WITHIN and large <= 11 * small
    target = f"under {SUBMIT_WITHIN:.1f} s; linear"
    yield Row("`submit` of 10,000 held arms", f"{large:.1f} s", f"1,000: {small:.1f} s", target, met)
