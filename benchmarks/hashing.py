"""Sealing and verifying 5 GB in eight torch files, which are in the page cache: so the cores are the limit."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from threading import Semaphore

from benchmarks.common import TRAINONCE, Row, run, seconds
from orchestrator.checkpoints.shape import Shape
from orchestrator.job.start.verification import Verification
from trainonce.saving import seal
from trainonce.saving.pattern import Found

_WRITE = "import sys, torch; [torch.save(torch.rand(int(sys.argv[2])), f'{sys.argv[1]}/{n}.pt') for n in range(8)]"
_PEAK = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:], stdout=-3).pid, 0)[2].ru_maxrss)"


def _sealed(folder: Path, megabytes: int) -> Path:
    folder.mkdir()
    run(sys.executable, "-c", _WRITE, folder, megabytes * 10**6 // 32)
    os.sync()
    _seal(folder)
    return folder


def _seal(folder: Path) -> None:
    seal.write_seal(folder, seal.Seal(1, seal.measure(folder, seal.contents(folder)), {}))


def _verify(folder: Path) -> None:
    verification, woken = Verification([lambda hasher: not seal.find_problems(folder, 1, hasher=hasher)]), Semaphore(0)
    verification.start(woken.release)
    while verification.passed is None:
        woken.acquire()
    assert verification.passed


def _on_all_cores(paths: list[Path]) -> None:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(digest, paths))


def measure(folder: Path, runs: int) -> Iterator[Row]:
    small, large = _sealed(folder / "small", 50), _sealed(folder / "large", 5000)
    peaks = [int(run(sys.executable, "-c", _PEAK, TRAINONCE, "verify", each)) / 1000 for each in (small, large)]
    files, found = seal.read_seal(large).files, Found(1, large, large.name)
    (folder / "sums").write_text("".join(f"{file['sha256']}  {large / name}\n" for name, file in files.items()))
    plain = seconds(lambda: subprocess.run(["sha256sum", "--quiet", "-c", folder / "sums"], check=True))
    for what, action in {
        "Sealing 5 GB": lambda: _seal(large),
        "Verifying it at a resume": lambda: _verify(large),
        "`verify`, the whole command": lambda: run(TRAINONCE, "verify", large),
        "Sealing it for a script with no hook": lambda: (Shape().examine(found), _seal(large)),
    }.items():
        pairs = [(seconds(action), seconds(lambda: _on_all_cores([large / n for n in files]))) for _ in range(runs)]
        took, limit = map(median, zip(*pairs, strict=True))
        beside = f"hashlib on all cores: {limit:.2f} s; `sha256sum -c`: {plain:.0f} s"
        yield Row(what, f"{took:.2f} s, {took / limit - 1:+.0%}", beside, "within 15%", took <= 1.15 * limit)
    yield Row(
        "Memory of `verify`", f"{peaks[1]:.0f} MB", f"at 50 MB: {peaks[0]:.0f} MB", "flat", peaks[1] < 1.25 * peaks[0]
    )
