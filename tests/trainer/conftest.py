import json
import os
import subprocess
import sys

import pytest
from support.lab import SCRIPTS
from support.waiting import until

from orchestrator.job.start.launch import free_port


@pytest.fixture(scope="module")
def train(forker, cpu_adam):
    def from_the_newest_checkpoint(settings, output, stop, cwd, fails=False, **variables):
        """Returns the log."""
        output.mkdir(exist_ok=True)
        command = [sys.executable, "-P", SCRIPTS / "noted_trainer.py", json.dumps(settings), output, str(stop)]
        shared = (
            os.environ
            | forker()
            | variables
            | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        )
        with (output / "log").open("w") as log:
            places = (shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01")
            ranks = [subprocess.Popen(command, cwd=cwd, env=place, stdout=log, stderr=log) for place in places]
        try:
            until(lambda: any(ends := [rank.poll() for rank in ranks]) or ends == [0, 0], "the ranks to end", 300)
            assert any(rank.returncode for rank in ranks) == fails, (output / "log").read_text()[-4000:]
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        return (output / "log").read_text()

    return from_the_newest_checkpoint
