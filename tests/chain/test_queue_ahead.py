"""A standby waits for nodes while its predecessor trains, and takes over if it gets them early."""

import json
from pathlib import Path

import pytest
from support.waiting import until

ENDLESS = {"total": 10**6, "pace": 0.2}
# The stop is always near, and the limit never.
AHEAD = {"resources": {"time": "20m", "queue_ahead": "10m"}, "stop": {"margin": "9m59s"}}


def running(lab):
    return [each["job_id"] for each in lab.allocations() if each["started_at"] and not each["outcome"]]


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
    assert lab.await_training(beyond=max(lab.trained()) + 5)["job"] == first
    slurm.run("scontrol", "hold", until(lambda: {*slurm.queue()} - {first, second}, "its standby").pop())

    lab.plant("go")
    lab.await_training(other_than=[first])
    assert lab.allocations()[0]["reason"].startswith("Made way for its successor")
    assert (lab.notes / "set-up").read_text().split() == [first, second]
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

    lab.await_training(beyond=max(lab.trained()) + 15)
    assert (lab.show()["state"], running(lab)) == ("running", [first])
    assert slurm.job(lab.allocations()[-1]["job_id"])["Reason"] == "Dependency"
    lab.finish()
    assert lab.outcomes() == ["finished"]


def test_an_ordinary_user_queues_ahead_only_while_no_other_job_of_theirs_waits_for_a_limit(own_centre):
    centre = own_centre("--accounting", "--set", "AccountingStorageEnforce=limits", nodes=1, cache=1)
    lab, slurm = centre.lab(), centre.slurm
    slurm.run("sacctmgr", "-i", "add", "account", "lab")
    slurm.run("sacctmgr", "-i", "add", "user", slurm.run("id", "-un", str(lab.uid)), "account=lab", "MaxJobs=1")
    lab.tally(**ENDLESS, **AHEAD, arms={"a": {}, "b": {"seed": 1}})

    def standby_waits_for(reason):
        until(
            lambda: slurm.job(lab.allocations()[1]["job_id"])["Reason"] == reason, f"the standby to wait for {reason}"
        )

    lab.submit("a")
    lab.await_training()
    standby_waits_for("AssocMaxJobsLimit")
    lab.submit("b")
    standby_waits_for("Dependency")
    lab.cli("cancel", "b")
    standby_waits_for("AssocMaxJobsLimit")
    assert sum("a limit keeps other jobs" in each for each in lab.events("queue")) == 1


def test_after_a_long_wait_an_arm_does_not_queue_ahead_while_there_is_room(lab, own_slurm):
    slurm = own_slurm(nodes=1)
    slurm.run("scontrol", "update", "partition=main", "state=down")
    lab.tally(**ENDLESS, resources={"time": "20m"}, stop={"margin": "10m"})
    lab.submit()
    intent = Path(lab.show()["directory"], "attempt-1/allocations/0001/intent.json")
    record = json.loads(intent.read_text())
    intent.write_text(json.dumps({**record, "time": record["time"] - 3600}))
    slurm.run("scontrol", "update", "partition=main", "state=up")

    until(lambda: any("there is room" in each for each in lab.events("queue")), "a look at the queue")
    assert slurm.job(lab.allocations()[1]["job_id"])["Reason"] == "Dependency"
    for _ in ("one that runs", "one that waits"):
        slurm.run("sbatch", "-c", "15", "-t", "60", "-o", "/dev/null", "--wrap", "sleep 600")
    until(
        lambda: slurm.job(lab.allocations()[1]["job_id"])["Reason"] in ("Resources", "Priority"),
        "the standby to wait for a node",
    )
