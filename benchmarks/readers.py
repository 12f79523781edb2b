"""Fifty readers of the API, each with a request a second, while twenty journals grow by 2,000 updates a second."""

import http.client
import os
import random
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import func, select
from support.postgres import Postgres

from benchmarks.common import TRAINONCE, Row, run
from benchmarks.journals import append, running_arm
from benchmarks.scale import add_finished
from orchestrator.store.database import Database
from orchestrator.store.tables import ArmRow

READERS, SECONDS, LIVE, EACH_SECOND, TOKEN = 50, 15, 20, 100, "the-token-of-a-benchmark"
MOST_BEHIND = 6  # seconds
_ARM = "/campaigns/long/arms/a{}"
PATHS = ("/arms?limit=50", _ARM, f"{_ARM}/updates?limit=100", f"{_ARM}/events", f"{_ARM}/logs?tail=50")


@contextmanager
def service() -> Iterator[tuple[int, int]]:
    """Its process id and its port."""
    command, environment = [TRAINONCE, "serve", "--port", "0"], {**os.environ, "TRAINONCE_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout
            yield server.pid, int(server.stdout.readline().strip().strip("/").rpartition(":")[2])
        finally:
            server.terminate()


def read(port: int, paths: list[str], pause: float) -> list[float]:
    """The time of each answer from when it was due, or infinity for an error."""
    times, due = [], time.monotonic() + random.random() * pause
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        for path in paths:
            time.sleep(max(0.0, due - time.monotonic()))
            try:
                connection.request("GET", f"/api/v1{path}", headers={"Authorization": f"Bearer {TOKEN}"})
                (response := connection.getresponse()).read()
                times.append(time.monotonic() - due if response.status == 200 else float("inf"))
            except (OSError, http.client.HTTPException):
                times.append(float("inf"))
                connection.close()
            due += pause
    return times


def _on_one_database(folder: Path, runs: int) -> list[list[float]]:
    add_finished(folder / "old", range(200))
    arms = [running_arm(folder / "runs", f"a{n}", runs * SECONDS * EACH_SECOND) for n in range(LIVE)]
    run(TRAINONCE, "reindex", folder / "runs")
    results = []
    with service() as (_, port), ThreadPoolExecutor(READERS) as pool:
        read(port, [path.format(0) for path in PATHS], 0.2)
        for _ in range(runs):
            plans = ([random.choice(PATHS).format(n % LIVE) for _ in range(SECONDS)] for n in range(READERS))
            readers = [pool.submit(read, port, plan, 1.0) for plan in plans]
            for _ in range(SECONDS):
                for journal, lines in arms:
                    append(journal, lines[:EACH_SECOND])
                    del lines[:EACH_SECOND]
                time.sleep(1)
            with closing(Database(os.environ["TRAINONCE_DATABASE_URL"])) as database, database.read() as session:
                indexed = session.scalars(select(func.min(ArmRow.last_update)).where(ArmRow.active)).one()
            assert indexed >= ((len(results) + 1) * SECONDS - MOST_BEHIND) * EACH_SECOND, "the index fell behind"
            results.append(sorted(each for reader in readers for each in reader.result()))
    return results


def measure(folder: Path, runs: int) -> Iterator[Row]:
    with closing(Postgres()) as postgres:
        for name, url in {"SQLite": f"sqlite:///{folder}/readers.db", "PostgreSQL": postgres.new_database()}.items():
            os.environ["TRAINONCE_DATABASE_URL"] = url
            results = _on_one_database(folder / name, runs)
            half, most = (statistics.median(each[int(share * len(each))] for each in results) for share in (0.5, 0.99))
            errors = sum(each.count(float("inf")) for each in results)
            ours = f"99% within {most * 1000:.0f} ms, half within {half * 1000:.0f} ms; {errors} errors"
            yield Row(f"50 API readers, {name}", ours, "", "99% within 250 ms, no errors", most < 0.25 and not errors)
