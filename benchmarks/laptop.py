"""`status` over three clusters, and copies, through real sshds with a round trip of 50 ms. It needs root."""

import hashlib
import os
import shutil
import statistics
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from support.remote import Laptop

from benchmarks.common import TRAINONCE, Row, run, seconds, submit
from orchestrator.progress import unwatched
from orchestrator.schemas.transfers import Shipment, ShippedFile
from orchestrator.sdk.connection import connect, fleet_of
from orchestrator.sdk.fleet.mirror import ThisMachine, copy

ROUND_TRIP, ARMS = 0.05, 20
SIZES = [100_000_000] * 4 + [20_000] * 500  # like a checkpoint with its code and logs


def measure(folder: Path, runs: int) -> Iterator[Row]:
    alone = {"TRAINONCE_HOME": str(folder / "alone")}
    submit(folder / "local", "--hold", env=alone, command="true", seeds=[*range(3 * ARMS)])
    with closing(Laptop(folder / "ssh", folder / "home")) as laptop:
        os.environ["PATH"] = f"{laptop.bin}{os.pathsep}{os.environ['PATH']}"
        clusters = [laptop.start(name, delay=ROUND_TRIP / 2) for name in ("newton", "leo", "mars")]
        laptop.register()
        for each in clusters:
            submit(folder / each.name, "--hold", cluster=each.name, command="true", seeds=[*range(ARMS)])
        yield from _status(clusters, alone, 3 * runs)
        yield from _copies(folder, clusters, runs)


def _status(clusters: list, alone: dict[str, str], runs: int) -> Iterator[Row]:
    def log_out() -> None:
        for each in clusters:
            each.relay.cut()

    status, what = partial(run, TRAINONCE, "status"), f"`status` of {3 * ARMS} arms on three clusters"
    local, shared = seconds(partial(status, env=alone), runs), seconds(status, runs)
    first = statistics.median(log_out() or seconds(status) for _ in range(runs))
    beside = f"on one database here: {local:.2f} s"
    yield Row(what, f"{shared:.2f} s", beside, "under 1 s more", shared - local < 1)
    yield Row("The same, when it has to log in to all three", f"{first:.2f} s", beside)
    clusters[2].relay.mode = "silent"
    yield Row("The same, when one of them is silent", f"{seconds(status, runs):.2f} s", beside)


def _copies(folder: Path, clusters: list, runs: int) -> Iterator[Row]:
    newton, leo, _ = clusters
    (source := newton.folder / "source").mkdir()
    files = {}
    for number, size in enumerate(SIZES):
        (source / str(number)).write_bytes(data := os.urandom(size))
        files[str(number)] = ShippedFile(digest=hashlib.sha256(data).hexdigest(), size=size)
    shipment = Shipment(folder=str(source), files=files)
    with fleet_of(connect()) as fleet:
        there, other = (fleet.roster.remotes[name].station for name in ("newton", "leo"))
        there.installation(), other.installation()

        def timed(action, target: Path) -> float:
            times = []
            for _ in range(runs):
                times.append(seconds(action))
                for each in target.parent.glob(f"{target.name}*"):
                    shutil.rmtree(each)
            return statistics.median(times)

        def ours(giver, taker, target: Path) -> float:
            return timed(partial(copy, giver, shipment, taker, str(target), "", unwatched), target)

        def rsync(origin: str, to: str, target: Path) -> float:
            return timed(partial(run, "rsync", "-a", f"{origin}/", to), target)

        home, away = folder / "fetched", leo.scratch / "copy"
        down, up = rsync(f"newton:{source}", str(home), home), rsync(str(source), f"leo:{away}", away)
        ways = {
            "from a cluster to the laptop": (ours(there, ThisMachine(), home), down),
            "from the laptop to a cluster": (ours(ThisMachine(), other, away), up),
            "from one cluster to another": (ours(there, other, away), max(down, up)),
        }
    for way, (taken, peer) in ways.items():
        what = f"Copying {sum(SIZES) / 1e6:.0f} MB in {len(SIZES)} files {way}"
        yield Row(what, f"{taken:.1f} s", f"rsync, one hop: {peer:.1f} s", "within 20%", taken <= 1.2 * peer)
