"""A standby waits for nodes while its predecessor trains, and takes over if it gets them early."""

import pytest
from support.waiting import until

ENDLESS = {"total": 10**6, "pace": 0.05}
# The stop is always near, and the limit never.
AHEAD = {"resources": {"time": "20m", "queue_ahead": "10m"}, "stop": {"margin": "9m59s"}}


def running(lab):
    return [each["job_id"] for each in lab.allocations() if each["started_at"] and not each["outcome"]]


def no_more_ahead(lab):
    lab.cli("amend", "a", "--set", "resources.queue_ahead=never")


@pytest.mark.parametrize("version", ["22.05", "24.11"])
def test_an_early_successor_sets_up_beside_the_training_and_then_takes_over_with_nothing_redone(
    lab, own_slurm, version
):
    slurm = own_slurm(version=version)
    setup = [
        f"echo $SLURM_JOB_ID >>{lab.notes}/set-up",
        f"while [ $(wc -l <{lab.notes}/set-up) = 2 ] && [ ! -e {lab.notes}/go ]; do sleep 0.1; done",
        "export PREPARED=yes",
    ]
    data = str(lab.write("data.txt", "data"))
    lab.tally(**ENDLESS, **AHEAD, launcher="test $PREPARED && python3", setup=setup, inputs={"data": data})
    lab.submit()
    until(lambda: (lab.notes / "set-up").exists() and (lab.notes / "set-up").read_text().count("\n") == 2, "a set-up")
    first, second = (lab.notes / "set-up").read_text().split()
    assert lab.await_training(beyond=max(lab.trained()) + 20)["job"] == first

    lab.plant("go")
    lab.await_training(other_than=[first])
    assert lab.allocations()[0]["reason"].startswith("Made way for its successor")
    assert (lab.notes / "set-up").read_text().split()[:2] == [first, second]
    assert (lab.notes / "set-up").read_text().split().count(second) == 1
    no_more_ahead(lab)
    last = lab.finish()
    assert lab.trained() == list(range(1, last + 1))
    until(lambda: not slurm.queue(), "an empty queue")


@pytest.mark.parametrize("fate", ["scancel", "gate"])
def test_a_successor_that_goes_before_it_is_ready_leaves_the_job_training(lab, slurm, fate):
    again = f"test -e {lab.notes}/record.jsonl"
    keys = {"setup": f"! {again} || sleep 600"} if fate == "scancel" else {"gate": f"! {again}"}
    lab.tally(**ENDLESS, **AHEAD, **keys)
    lab.submit()
    first = lab.await_training()["job"]
    if fate == "scancel":
        until(lambda: len(running(lab)) == 2, "the successor")
        slurm.run("scancel", running(lab)[1])
    assert "and left again" in until(lambda: lab.allocations()[1]["reason"], "the successor to leave")

    lab.await_training(beyond=max(lab.trained()) + 60)
    assert (lab.show()["state"], running(lab)) == ("running", [first])
    assert slurm.job(lab.allocations()[-1]["job_id"])["Reason"] == "Dependency"
    lab.finish()
    assert lab.outcomes() == ["finished"]
