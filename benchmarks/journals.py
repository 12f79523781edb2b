"""One `trainonce tick` reads a journal into SQLite: updates of three metrics, and a save every thousand."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from support import showcase

from benchmarks.common import TRAINONCE, Row, run, seconds
from orchestrator.service.context import open_context
from orchestrator.service.service import Service
from orchestrator.service.settings import InstallationSettings

UPDATES, MORE = 1_000_000, 100
TARGET = 150_000  # updates a second


def running_arm(root: Path, name: str, updates: int) -> tuple[Path, list[bytes]]:
    """Its journal, of which only the start is written, and the lines that are to come."""
    directory = showcase.write_arm(root, "long", name, [showcase.Job(updates, None)], 10**7, pace=0.01, every=1000)
    journal = directory.allocation(1).journal
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:2]))
    return journal, lines[2:]


def append(journal: Path, lines: list[bytes]) -> None:
    with journal.open("ab") as file:
        file.write(b"".join(lines))


def _bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def _once(folder: Path, journal: Path, lines: list[bytes]) -> tuple[float, float, int, int]:
    os.environ["TRAINONCE_HOME"] = str(folder / "home")
    start = journal.stat().st_size
    run(TRAINONCE, "reindex", folder.with_name("runs"))
    append(journal, lines[:-MORE])
    whole = seconds(lambda: run(TRAINONCE, "tick"))
    with Service(open_context(InstallationSettings.load(), "benchmark")) as service:
        service.reconcile(ask=False)
        append(journal, lines[-MORE:])
        before = _bytes_read()
        more = seconds(lambda: service.reconcile(ask=False))
        read = _bytes_read() - before
        assert service.show("long", "a").update == UPDATES + MORE
    size = journal.stat().st_size
    os.truncate(journal, start)
    return whole, more, read, size


def measure(folder: Path, runs: int) -> Iterator[Row]:
    arm = running_arm(folder / "runs", "a", UPDATES + MORE)
    whole, more, read, size = map(median, zip(*(_once(folder / str(n), *arm) for n in range(runs)), strict=True))
    rate = UPDATES / whole
    yield Row("Journals into SQLite", f"{rate:,.0f} updates a second", "", f"{TARGET:,}", rate >= TARGET)
    ours, beside = f"{more * 1000:.0f} ms, {read / 1e6:.2f} MB read", f"the journal has {size / 1e6:.0f} MB"
    yield Row(f"The next pass, with {MORE} more", ours, beside, "only what is new", read < 500_000)
