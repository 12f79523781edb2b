"""The resident memory of a supervisor and of the service, over 500,000 updates with 1,000 saves and a reader."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.common import Row, submit
from benchmarks.readers import read, service

UPDATES = 500_000


def _supervisor(allocation: Path) -> psutil.Process | None:
    everyone = psutil.process_iter(["cwd", "cmdline"])
    wanted = (p for p in everyone if p.info["cwd"] == str(allocation) and "orchestrator.job" in p.info["cmdline"])
    return next(wanted, None)


def _once(folder: Path) -> list[float]:
    """Megabytes of each after a quarter of the run, and at the most."""
    arm, samples, supervisor = f"/campaigns/{folder.name}/arms/a", [], None
    with service() as (pid, port):
        command = [sys.executable, "calls.py", str(folder / "ticks"), "0", str(UPDATES)]
        submit(folder, command=command, checkpoints={"every": UPDATES // 1000})
        while supervisor is None:
            supervisor = _supervisor(folder / "runs" / folder.name / "a/attempt-1/allocations/0001")
        with suppress(psutil.NoSuchProcess):
            while not (folder / "ticks").exists():
                samples.append([each.memory_info().rss / 1e6 for each in (supervisor, psutil.Process(pid))])
                read(port, ["/arms", arm, f"{arm}/updates?points=500", f"{arm}/events"], 0.25)
    return [*samples[len(samples) // 4], *map(max, zip(*samples, strict=True))]


def measure(folder: Path, runs: int) -> Iterator[Row]:
    sizes = [*map(median, zip(*(_once(folder / f"long-{n}") for n in range(runs)), strict=True))]
    for name, early, late, limit in zip(("supervisor", "service"), sizes[:2], sizes[2:], (60, 300), strict=True):
        beside, met = f"after a quarter: {early:.0f} MB", late < min(limit, 1.15 * early)
        yield Row(f"Memory of the {name}, at its peak", f"{late:.0f} MB", beside, f"under {limit} MB, flat", met)
