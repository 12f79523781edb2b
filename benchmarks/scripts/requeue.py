"""Submits a command under submitit's checkpoint and requeue: FOLDER MINUTES WARNING COMMAND...

A warning of 0 is for a command that watches the clock itself.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import submitit


class Requeued(submitit.helpers.Checkpointable):
    """At its best: the script saves at the signal, and the job is requeued as soon as it has."""

    def __call__(self, folder: Path, command: list[str]) -> None:
        (folder / "stop").unlink(missing_ok=True)
        # Slurm signals every process of the step, and submitit shields only its own.
        subprocess.run(["env", "--ignore-signal=USR2,TERM", *command], check=True)

    def checkpoint(self, folder: Path, command: list[str]) -> submitit.helpers.DelayedSubmission:
        (folder / "stop").touch()
        while (folder / "stop").exists() and not (folder / "done").exists():
            time.sleep(0.02)
        return submitit.helpers.DelayedSubmission(self, folder, command)


class Watchful(submitit.helpers.Checkpointable):
    """Has submitit requeue the job as soon as the command ends unfinished. By itself, submitit gives up at a crash."""

    def __call__(self, folder: Path, command: list[str]) -> None:
        subprocess.run(command)
        if not (folder / "done").exists():
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(600)


if __name__ == "__main__":
    folder, minutes, warning, *command = sys.argv[1:]
    executor = submitit.SlurmExecutor(Path(folder, "submitit"), max_num_timeout=100)
    executor.update_parameters(time=int(minutes), signal_delay_s=int(warning), partition="low", cpus_per_task=2)
    executor.submit(Requeued() if int(warning) else Watchful(), Path(folder), command)
