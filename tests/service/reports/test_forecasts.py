"""Expected starts and finishes. The written arms take 240 s to start, 20 s for an update, and wait 30 minutes."""

import os
import re
import shutil
import time
from datetime import datetime

import pytest
from support import showcase
from support.showcase import Job
from support.waiting import until

from orchestrator.service import reconciler

HOUR = 3600


def from_now(arm, field):
    return arm[field] and datetime.fromisoformat(arm[field]).timestamp() - time.time()


def about(seconds):
    """Of a time that was fixed a while before it is compared with the clock."""
    return pytest.approx(seconds - 45, abs=46)


def write(lab, name, jobs, last, ended=0.0, **resources):
    showcase.write_arm(lab.folder / "runs", "c", name, jobs, last, ended=ended, resources={"time": "2h", **resources})


def test_the_finish_counts_the_jobs_to_come_less_what_queuing_ahead_hides(lab, database_url):
    write(lab, "fits", [Job(100, None)], 200)
    write(lab, "hidden", [Job(100, None)], 900)
    write(lab, "never", [Job(100, None)], 900, queue_ahead="never")
    write(lab, "half-hidden", [Job(100, None, waited=3 * HOUR)], 900)
    showcase.load(lab)

    arms = {arm["name"]: arm for arm in lab.json("status")}

    assert {name: from_now(arm, "expected_finish") for name, arm in arms.items()} == {
        "fits": about(100 * 20),
        "hidden": about(800 * 20 + 2 * 240),
        "never": about(800 * 20 + 2 * (240 + 1800)),
        "half-hidden": about(800 * 20 + 2 * (240 + 2 * HOUR)),
    }
    assert {arm["expected_start"] for arm in arms.values()} == {None}
    assert re.search(r"LEFT +FINISH +REASON", lab.cli("status").out)


def test_a_waiting_arm_is_expected_to_wait_as_it_did_until_that_is_overdue(lab):
    waiting = [Job(100, waited=1000), Job(200, waited=3000), Job(200, None, waited=0)]
    write(lab, "a", waiting, 300, ended=260)  # it was queued 500 s ago
    write(lab, "overdue", waiting, 300, ended=HOUR)
    write(lab, "new", [Job(0, None)], 300)
    write(lab, "silent", [Job(100, None)], 300, ended=HOUR)
    write(lab, "failed", [Job(100, "crashed", reason="It broke.", fatal=True)], 300)
    showcase.load(lab)

    arms = {arm["name"]: arm for arm in lab.json("status")}

    arm = arms.pop("a")
    assert (from_now(arm, "expected_start"), arm["expected_by"]) == (about(1500), "waits")
    assert from_now(arm, "expected_finish") == about(1500 + 240 + 100 * 20)
    assert {(each["expected_start"], each["expected_finish"]) for each in arms.values()} == {(None, None)}
    assert re.search(r"Expected +to start at .*, by its own waits, and to finish at ", lab.cli("show", "a").out)


def test_slurms_estimate_is_followed_in_any_time_zone_without_opening_the_arm(lab, slurm, monkeypatch):
    calls = lab.folder / "calls"
    lab.write("../bin/sbatch", f'#!/bin/sh\necho "$1" >>{calls}\nexec {shutil.which("sbatch")} "$@"\n').chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.folder}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("TZ", "NPT-5:45")
    monkeypatch.setenv("SLURM_TIME_FORMAT", "relative")
    lab.tally(resources={"sbatch": ["--begin=now+5hours"]}, arms={"a": {}, "b": {"seed": 1}})

    first, second = lab.json("submit", lab.file, "--dry-run")["arms"]
    assert (from_now(first, "expected_start"), second["expected_start"]) == (about(5 * HOUR), None)
    assert calls.read_text() == "--test-only\n"

    assert re.search(r"UNTIL +START +RESOURCES", lab.submit().out)
    until(lambda: all("BeginTime" in arm["reason"] for arm in lab.json("tick")["arms"]), "Slurm's reason")
    assert [(from_now(arm, "expected_start"), arm["expected_finish"]) for arm in lab.json("status")] == [
        (about(5 * HOUR), None)
    ] * 2

    slurm.run("scontrol", "update", f"job={lab.allocations()[0]['job_id']}", "StartTime=now+7hours")
    until(lambda: slurm.run("squeue", "-ho%r").split() == ["BeginTime"] * 2, "the same reason")
    with monkeypatch.context() as patch:
        patch.setattr(reconciler, "_mend_and_index", lambda *_: pytest.fail("an arm at rest was mended"))
        moved = lab.json("tick")["arms"][0]
    assert (from_now(moved, "expected_start"), moved["expected_by"]) == (about(7 * HOUR), "scheduler")

    lab.cli("cancel", "a")
    assert lab.show()["expected_start"] is None
