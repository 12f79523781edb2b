import shutil
import tempfile
from pathlib import Path

import pytest
from support.lab import SCRIPTS

import trainonce


@pytest.fixture
def tally(lab, laptop):
    """Writes a campaign of the tallying script, whose own record every cluster's user can add to."""
    with tempfile.TemporaryDirectory(prefix="notes-") as folder:
        lab.notes = Path(folder)
        lab.notes.chmod(0o777)
        (lab.notes / "record.jsonl").touch()
        (lab.notes / "record.jsonl").chmod(0o666)
        shutil.copy(SCRIPTS / "tally.py", lab.project)

        def write(cluster="newton", total=10**6, pace=0.1, options="", **keys):
            command = f"python3 tally.py {lab.notes} --total {total} --pace {pace} {options}"
            return lab.campaign(cluster=cluster, command=command, **keys)

        yield write
        laptop.close()  # which ends the jobs that write there


@pytest.fixture
def two(laptop):
    """Clusters whose jobs run on their login hosts."""
    clusters = laptop.start("newton"), laptop.start("leo")
    laptop.register()
    return clusters


@pytest.fixture
def two_slurms(laptop):
    clusters = laptop.start("newton", slurm=True), laptop.start("leo", slurm=True)
    laptop.register()
    return clusters


@pytest.fixture
def connect(laptop):
    """Unlike the command line, one connection keeps its processes on the clusters, which saves a second each time."""
    opened = []
    yield lambda *cluster: opened.append(trainonce.connect(*cluster)) or opened[-1]
    for each in opened:
        each.close()
