"""The command line picks its advice by a reason's code, never by its words."""

import os
from pathlib import Path

import pytest

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.model.records import FailRequest

pytestmark = pytest.mark.service


def test_show_offers_the_setting_that_a_failure_calls_for(lab):
    lab.tally()
    lab.submit("--hold")
    directory = ArmDirectory(Path(lab.show()["directory"]))
    directory.request(lambda _: FailRequest(time=0, by="trainonce", reason="In other words.", code="host_memory"))

    assert lab.show()["code"] == "host_memory"
    assert "trainonce amend c/a --set resources.memory=SIZE" in lab.cli("show", "a").out


def test_the_plan_says_why_the_scheduler_refused_a_new_arm(lab, monkeypatch):
    for name, line in {"sbatch": "echo Invalid account >&2; exit 1", "squeue": "", "scancel": ""}.items():
        lab.write(f"../bin/{name}", f"#!/bin/sh\n{line}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.folder / 'bin'}:{os.environ['PATH']}")
    lab.tally(cluster="slurm")

    assert "The scheduler refused the job: Invalid account." in lab.submit(expect=None).out


@pytest.mark.processes
def test_a_submit_says_when_until_lies_beyond_the_scripts_own_total(lab):
    lab.tally(total=3, until=2)
    lab.submit()
    lab.wait()
    for until, says in ((3, False), (9, True)):
        lab.tally(total=3, until=until)
        (arm,) = lab.json("submit", lab.file, "--amend", "--dry-run")["arms"]
        assert any("will not go beyond its own total" in note for note in arm["notes"]) == says
