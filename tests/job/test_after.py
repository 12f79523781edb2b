"""The command that runs once for each completion."""

import pytest
from support.waiting import until

pytestmark = pytest.mark.slow


def runs(lab):
    path = lab.notes / "after"
    return [line.rpartition("/")[2] for line in path.read_text().splitlines()] if path.exists() else []


def test_it_runs_once_for_each_completion_with_its_own_resources(lab):
    after = {"command": f"echo {{{{checkpoint}}}} >> {lab.notes}/after", "resources": {"time": "5m"}}
    lab.tally(until=3, after=after, launch="rank", resources={"nodes": 2})
    lab.submit()
    assert lab.wait()["after"]["state"] == "completed"
    lab.cli("resume", "a")
    lab.submit()

    lab.cli("amend", "a", "--set", "until=5")
    lab.wait()

    assert runs(lab) == ["checkpoint-3", "checkpoint-5"]
    assert [each["purpose"] for each in lab.allocations() if each["outcome"] == "finished"] == ["train", "after"] * 2


def test_its_failure_leaves_the_arm_completed_and_resume_runs_it_again(lab):
    lab.tally(total=3, after="echo 'ValueError: no converter'; exit 3")
    lab.submit()
    after = lab.wait()["after"]
    assert (after["state"], after["reason"]) == (
        "failed",
        "`after` exited with status 3. Its log says: ValueError: no converter",
    )

    lab.cli("amend", "a", "--set", f"after=echo again >> {lab.notes}/after")
    lab.cli("resume", "a")

    assert (lab.wait()["after"]["state"], runs(lab), lab.trained()) == ("completed", ["again"], [1, 2, 3])


def test_cancel_ends_it(lab):
    lab.tally(total=3, after=f"echo begun >> {lab.notes}/after; sleep 600")
    lab.submit()
    until(lambda: runs(lab), "`after` to begin")

    lab.cli("cancel", "a")

    shown = lab.wait()
    assert (shown["after"]["state"], shown["active"]) == ("cancelled", False)
