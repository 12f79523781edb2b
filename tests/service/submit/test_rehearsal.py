import shutil
from pathlib import Path

import pytest
from support.lab import SCRIPTS
from support.waiting import until


def rehearse(lab, forget, expect):
    shutil.copy(SCRIPTS / "noisy.py", lab.project)
    lab.campaign(command=f"python3 noisy.py {forget}", until=500, resources={"time": "24h"})
    (report,) = lab.json("submit", lab.file, "--rehearse", expect=expect)
    return report


def test_an_exact_script_passes_and_nothing_counts_as_the_arms_training(lab, slurm):
    report = rehearse(lab, "nothing", 0)

    assert (report["verdict"], report["stopped_at"], report["compared_until"], report["notes"]) == ("exact", 4, 8, [])
    assert all(report[f"{what}_seconds"] > 0 for what in ("startup", "resume", "update", "save"))
    assert (lab.json("status"), list(lab.project.glob("runs/**/arm.json"))) == ([], [])
    until(lambda: not slurm.queue(), "an empty queue")
    assert lab.json("submit", lab.file, "--hold")["arms"][0]["new"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forget", "verdict", "named"),
    [
        ("random", "inexact", ["The state of Python's random generator"]),
        ("average", "inexact", ["What it saves and does not restore: average in state.json"]),
    ],
)
@pytest.mark.processes
def test_what_a_script_forgets_is_named(lab, forget, verdict, named):
    report = rehearse(lab, forget, 1)

    assert (report["verdict"], len(report["missing"])) == (verdict, len(named))
    assert all(said.startswith(words) for said, words in zip(report["missing"], named, strict=True))
    assert list(Path(report["folder"]).rglob("state.json"))


@pytest.mark.slow
@pytest.mark.processes
def test_a_script_with_no_hook_is_asked_to_stop_long_before_its_own_save(lab):
    lab.plain("--total {{until}} --every 100000 --pace 0.1 --signal SIGUSR1", until=100000, stop={"by": "signal:USR1"})

    said = lab.submit("--rehearse").out

    assert all(words in said for words in ("c/a: EXACT.", "the losses", "Measured: start-up"))


@pytest.mark.processes
def test_a_script_that_fails_or_saves_nothing_is_told_so(lab):
    lab.campaign(command="echo no such module; false")
    assert "FAILED. In the job that stops: The command exited with status 1" in lab.submit("--rehearse", expect=1).out
    assert "--hold" in lab.submit("--rehearse", "--hold", expect=2).err
