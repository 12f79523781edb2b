"""Notes what its supervisor has used by the time that training begins, and trains on to `until`."""

import re
import sys
from pathlib import Path

import psutil

import trainonce

run = trainonce.attach()
supervisor = next(each for each in psutil.Process().parents() if "orchestrator.job" in each.cmdline())
peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{supervisor.pid}/status").read_text())[0]) * 1024
with open(sys.argv[1], "a") as notes:
    print([sum(supervisor.cpu_times()[:2]), peak / 1e6], file=notes)
for update in run.updates(2_000_000):
    run.report(update, loss=1.0, lr=1 - update / 2_000_000)
    if run.should_save():
        with run.saving() as folder:
            (folder / "weights").write_text("none")
