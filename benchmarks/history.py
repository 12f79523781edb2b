"""An old arm beside a young one: what it costs a job to start, and how fast `logs` prints all that they wrote."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest import mock

from support import showcase

from benchmarks.common import SCRIPTS, TRAINONCE, Row, read_lines, run, seconds
from orchestrator.service.settings import InstallationSettings
from trainonce.saving.seal import Seal, write_seal
from trainonce.saving.seal import measure as measure_files

EACH, LOG_BYTES = 2000, 1_000_000  # of a chunk
YOUNG, OLD = 5, 500
_LINE = b"{'loss': 2.1534, 'grad_norm': 0.6123, 'learning_rate': 0.00029871, 'epoch': 0.37}\n"


def _write_arm(folder: Path, name: str, chunks: int) -> None:
    last = chunks * EACH
    with mock.patch.object(showcase, "SITE", InstallationSettings.load().site()):
        directory = showcase.write_arm(
            folder / "runs",
            "aged",
            name,
            [showcase.Job(EACH * number) for number in range(1, chunks + 1)],
            until=last + 10,
            every=EACH,
            metrics=lambda update: {"loss": 1.0, "lr": 1 - update / 2_000_000},
            command=[sys.executable, str(SCRIPTS / "aged.py"), str(folder / f"{name}.notes")],
            cluster="local",
            scheduler="local",
            resources={},
            env={"HF_TOKEN": "hf_" + "x" * 34},
        )
    for number in range(1, chunks + 1):
        directory.allocation(number).log(0).write_bytes(_LINE * (LOG_BYTES // len(_LINE)))
    checkpoint = directory.paths.attempt(1).output / f"checkpoint-{last}"
    checkpoint.mkdir(parents=True)
    (checkpoint / "weights").write_text("none")
    write_seal(checkpoint, Seal(last, measure_files(checkpoint, ["weights"]), {}))


def _starts(folder: Path, name: str, chunks: int, runs: int) -> list[list[float]]:
    """The CPU seconds and megabytes of each. The first finds no thinned curve, as after an upgrade."""
    run(TRAINONCE, "wait", name)
    for more in range(2, runs + 2):
        run(TRAINONCE, "amend", name, "--set", f"until={chunks * EACH + 10 * more}")
        run(TRAINONCE, "wait", name)
    return read_lines(folder / f"{name}.notes")


def _print_logs(*options: str) -> None:
    subprocess.run(
        [TRAINONCE, "logs", "old", *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True
    )


def measure(folder: Path, runs: int) -> Iterator[Row]:
    _write_arm(folder, "young", YOUNG)
    _write_arm(folder, "old", OLD)
    run(TRAINONCE, "reindex", folder / "runs")
    (_, *young), (first, *old) = _starts(folder, "young", YOUNG, runs), _starts(folder, "old", OLD, runs)
    (cpu, size), (young_cpu, young_size) = (map(median, zip(*each, strict=True)) for each in (old, young))
    yield Row(
        f"A job's start after {OLD} chunks and {OLD * EACH:,} updates",
        f"{cpu:.2f} s of CPU, {size:.0f} MB",
        f"after {YOUNG}: {young_cpu:.2f} s, {young_size:.0f} MB",
        "the same, under 60 MB",
        cpu < 1.25 * young_cpu and size < 60,
    )
    yield Row("The first such start after an upgrade", f"{first[0]:.1f} s of CPU, {first[1]:.0f} MB")
    rate = OLD * LOG_BYTES / 1e6 / seconds(_print_logs, runs)
    yield Row(
        f"`logs` of those chunks, {OLD * LOG_BYTES / 1e6:.0f} MB", f"{rate:.0f} MB/s", "", "100 MB/s", rate >= 100
    )
