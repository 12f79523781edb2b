"""Three ways to carry one script across time limits, each on a private Slurm with the stock requeue delay."""

import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from support.sandbox import Sandbox

from benchmarks.common import SCRIPTS, read_lines, run, submit

SAVE_EVERY = 30
_LINKS = 10


class Chain:
    """The script writes a line to `record` for each update: its job, its number, and when it began and ended."""

    def __init__(self, folder: Path, slurm: Sandbox, script: str, total: int, minutes: int, **variables: str) -> None:
        self.folder, self.slurm, self._minutes = folder, slurm, minutes
        self._command = [sys.executable, str(SCRIPTS / script), str(folder), str(total)]
        self._environment = {**slurm.variables, **variables, "TRAINONCE_HOME": str(folder / "home")}

    def by_trainonce(self, queue_ahead: str = "auto", **keys: Any) -> None:
        resources = {"time": f"{self._minutes}m", "partition": "low", "cpus": 2, "queue_ahead": queue_ahead}
        usual = {"cluster": "slurm", "resources": resources, "checkpoints": {"every": SAVE_EVERY}}
        submit(self.folder, env=self._environment, command=self._command, **{**usual, **keys})

    def by_submitit(self, warning: int = 5) -> None:
        """Slurm looks every 30 s, and signals up to that much earlier than `warning`."""
        options = (self.folder, self._minutes, warning, *self._command)
        run(sys.executable, SCRIPTS / "requeue.py", *options, cwd=self.folder, env=self._environment)

    def by_sbatch(self, *, retry: bool = False) -> None:
        """With `retry`, a job runs the command again when it fails. The job that finishes cancels the rest."""
        command, done, name = shlex.join(self._command), f"test -e {self.folder}/done", self.folder.name
        command = f"until {command}; do :; done" if retry else command
        line, after = f"{done} || {command}; ! {done} || scancel --state=PENDING --name={name}", []
        for _ in range(_LINKS):
            options = ("--parsable", "--no-requeue", "-J", name, "-p", "low", "-c2", f"-t{self._minutes}", *after)
            job = run("sbatch", *options, "--wrap", line, cwd=self.folder, env=self._environment).strip()
            after = [f"--dependency=afterany:{job}"]

    def record(self) -> list[dict[str, Any]]:
        return read_lines(self.folder / "record")

    def wait_for(self, what: str, condition: Any) -> None:
        deadline = time.monotonic() + 1800
        while not condition():
            if time.monotonic() > deadline:
                logs = subprocess.getoutput(
                    f"find {self.folder} -name '*.log' -o -name '*.out' -o -name '*.err' | xargs tail"
                )
                raise TimeoutError(f"{self.folder.name} did not reach {what}:\n{logs}")
            time.sleep(0.5)


@contextmanager
def chain(folder: Path, script: str, total: int, minutes: int, *settings: str) -> Iterator[Chain]:
    folder.mkdir()
    with closing(
        Sandbox("--nodes", "1", "--requeue-delay", "120", *(word for each in settings for word in ("--set", each)))
    ) as slurm:
        yield Chain(folder, slurm, script, total, minutes)
