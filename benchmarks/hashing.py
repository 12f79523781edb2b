"""Sealing and verifying 5 GB of torch files, which are in the page cache: so the cores are the limit."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from threading import Semaphore

from benchmarks.common import TRAINONCE, Row, run, seconds
from orchestrator.checkpoints.shape import Shape
from orchestrator.job.monitors.saves import measure_if_whole
from orchestrator.job.start.verification import Verification
from trainonce.saving import seal
from trainonce.saving.pattern import Found

MEGABYTES = 5000
_WRITE = "import sys, torch; [torch.save(torch.rand(int(sys.argv[1])), path) for path in sys.argv[2:]]"
_PEAK = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:], stdout=-3).pid, 0)[2].ru_maxrss)"


def _sealed(folder: Path, megabytes: int, files: int) -> Path:
    """Each file is one tensor, which is the hardest to share among cores."""
    folder.mkdir()
    run(sys.executable, "-c", _WRITE, megabytes * 10**6 // 4 // files, *(folder / f"{n}.pt" for n in range(files)))
    os.sync()
    _seal(folder)
    return folder


def _seal(folder: Path) -> None:
    seal.write_seal(folder, seal.Seal(1, seal.measure(folder, seal.contents(folder)), {}))


def _seal_with_no_hook(folder: Path) -> None:
    shape, found = Shape(require=("0.pt",)), Found(1, folder, folder.name)
    report, files = measure_if_whole(shape, found, seal.contents(folder), None, unknown_too=False)
    assert files is not None, report  # so its checksums were compared
    seal.write_seal(folder, seal.Seal(1, files, {}))


def _verify(folder: Path) -> None:
    verification, woken = Verification([lambda hasher: not seal.find_problems(folder, 1, hasher=hasher)]), Semaphore(0)
    verification.start(woken.release)
    while verification.passed is None:
        woken.acquire()
    assert verification.passed


def _on_all_cores(paths: list[Path]) -> None:
    """Each core takes an equal share of each file, so that none is ever idle."""
    cores = len(os.sched_getaffinity(0))

    def digest(core: int) -> None:
        block = memoryview(bytearray(1 << 18))  # as in hashlib.file_digest
        for path in paths:
            with path.open("rb", buffering=0) as file:
                share, running = path.stat().st_size // cores, hashlib.sha256()
                file.seek(core * share)
                for left in range(share, 0, -len(block)):
                    running.update(block[: file.readinto(block[:left])])

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(digest, range(cores)))


def _peak(checkpoint: Path) -> float:
    return int(run(sys.executable, "-c", _PEAK, TRAINONCE, "verify", checkpoint)) / 1000


def _rows(large: Path, kind: str, least: float, runs: int) -> Iterator[Row]:
    paths = [large / name for name in seal.contents(large)]
    plain = seconds(lambda: run("sha256sum", *paths))
    for what, action in {
        f"Sealing {MEGABYTES / 1000:g} GB in {kind}": lambda: _seal(large),
        "Verifying it at a resume": lambda: _verify(large),
        "`verify`, the whole command": lambda: run(TRAINONCE, "verify", large),
        "Sealing it for a script with no hook": lambda: _seal_with_no_hook(large),
    }.items():
        pairs = [(seconds(action), seconds(lambda: _on_all_cores(paths))) for _ in range(runs)]
        took, limit = map(median, zip(*pairs, strict=True))
        beside = f"hashlib on all cores: {limit:.2f} s; `sha256sum`: {plain:.0f} s"
        yield Row(what, f"{took:.2f} s, {took / limit - 1:+.0%}", beside, "within 15%", took <= 1.15 * limit)
    peak = _peak(large)
    yield Row("Memory of `verify`", f"{peak:.0f} MB", f"at 50 MB: {least:.0f} MB", "flat", peak < 1.25 * least)


def measure(folder: Path, runs: int) -> Iterator[Row]:
    least = _peak(_sealed(folder / "small", 50, 8))
    for kind, files in {"eight files": 8, "one file": 1}.items():
        yield from _rows(_sealed(folder / "large", MEGABYTES, files), kind, least, runs)
        shutil.rmtree(folder / "large")
