"""Preemption, scancel and cancel, on real Slurm."""

import shutil
import time

import pytest
from support.lab import SCRIPTS, TORCHRUN
from support.waiting import until

ENDLESS = {"total": 10**6, "pace": 0.05, "checkpoints": {"every": 10**6}}


@pytest.mark.parametrize(
    ("partition", "grace", "torchrun"),
    [pytest.param("low", 0, True, marks=pytest.mark.cold), ("scavenge", 0, False), ("scavenge", 20, False)],
    ids=["requeue, under torchrun with loader workers", "cancel", "cancel after a grace time"],
)
def test_a_preemption_loses_no_update(lab, own_slurm, request, partition, grace, torchrun):
    if torchrun:
        request.getfixturevalue("forked")
    slurm = own_slurm(nodes=1, KillWait=20)
    slurm.run("scontrol", "update", f"PartitionName={partition}", f"GraceTime={grace}")
    how = {"launcher": TORCHRUN, "options": "--loader"} if torchrun else {"launch": "rank"}
    lab.tally(**ENDLESS, **how, resources={"partition": partition, "ranks": 2})
    lab.plant("cold")
    lab.submit()
    first = lab.await_training()
    lab.lift("cold")

    slurm.preempt(nodes=1)

    lab.await_training(other_than=[first["job"]])
    last = lab.finish(ranks=2)
    assert lab.trained(0) == lab.trained(1) == list(range(1, last + 1))
    assert (lab.outcomes(), slurm.queue()) == (["preempted", "finished"], {})
    assert "Error" not in lab.cli("logs", "a").out


def test_scancel_of_the_running_job_saves_and_the_arm_does_not_come_back(lab, slurm):
    lab.tally(**ENDLESS)
    lab.submit()
    jobs = []

    for with_standby in (False, True):
        jobs.append(lab.await_training(other_than=jobs)["job"])

        slurm.run("scancel", *(slurm.queue() if with_standby else jobs[-1:]))

        until(lambda: not slurm.queue(), "the jobs to go, with no command run")
        assert lab.wait("cancelled")["reason"] == f"Job {jobs[-1]} was cancelled through the scheduler."
        assert {entry["job"] for entry in lab.record()} == set(jobs)
        assert lab.checkpoints()[len(jobs) - 1 :] == [max(lab.trained())]
        lab.cli("resume", "a")
    lab.await_training(other_than=jobs)
    last = lab.finish()
    assert lab.trained() == list(range(1, last + 1))


def test_scancel_holds_even_if_the_supervisor_never_gets_to_act_on_it(lab, slurm):
    lab.tally(**ENDLESS)
    lab.submit()
    first = lab.await_training()

    slurm.run("scancel", "--signal=KILL", first["job"])

    until(lambda: not slurm.queue(), "the standby to leave")
    lab.wait("cancelled")
    assert {entry["job"] for entry in lab.record()} == {first["job"]}


def test_scancel_of_the_only_waiting_job_cancels_the_arm(lab, slurm):
    lab.tally(resources={"sbatch": ["--begin=now+1hour"]})
    lab.submit()
    assert "BeginTime" in until(lambda: (reason := lab.show()["reason"]).endswith(").") and reason, "Slurm's reason")

    slurm.run("scancel", *slurm.queue())

    lab.wait("cancelled")
    assert (slurm.queue(), lab.trained()) == ({}, [])


def test_scancel_of_the_standby_only_makes_the_running_job_queue_another(lab, slurm):
    lab.tally(total=2, resources={"time": "1s"}, stop={"margin": "1s"})
    lab.plant("pause-1")
    lab.submit()
    lab.reached("pause-1")

    slurm.run("scancel", lab.allocations()[1]["job_id"])
    lab.lift("pause-1")

    until(lambda: not slurm.queue(), "the chain to end, with no command run")
    assert (lab.trained(), lab.show()["state"]) == ([1, 2], "completed")


def test_cancel_now_kills_a_job_that_is_stuck_and_resume_is_not_taken_for_another_cancel(lab, slurm):
    lab.tally(total=4, checkpoints={"every": 2})
    lab.plant("stall-4")
    lab.submit()
    lab.reached("stall-4")
    lab.plant("stall-4", only=lab.record()[0]["job"])

    lab.cli("cancel", "a", "--now")
    lab.cli("resume", "a")

    lab.wait()
    assert (lab.trained(), lab.outcomes()) == ([1, 2, 3, 4, 3, 4], ["cancelled", "finished"])


@pytest.mark.parametrize(
    "moment", ["0001/submitted.json", "0001/started.json", "0002/intent.json", "0002/submitted.json"]
)
def test_a_cancel_that_races_with_the_start_or_the_standby_leaves_nothing(lab, slurm, moment):
    lab.tally(**ENDLESS)
    lab.submit()
    record = lab.project / "runs/c/a/attempt-1/allocations" / moment
    while not record.exists():
        time.sleep(0.001)  # the usual wait would miss the moment

    lab.cli("cancel", "a")

    until(lambda: not slurm.queue(), "the jobs to go, with no command run")
    assert lab.show()["state"] == "cancelled"
    assert lab.checkpoints() == lab.trained()[-1:]


def test_restart_stops_the_old_attempt_before_the_new_one_trains(lab, slurm):
    lab.tally(**ENDLESS)
    lab.submit()
    first = lab.await_training(beyond=3)
    shutil.copy(SCRIPTS / "tally.py", lab.project / "fixed.py")

    lab.cli("restart", "a", "--set", f"command=python3 fixed.py {lab.notes} --total 3")

    old, new = lab.wait()["attempts"]
    stopped_at = old["allocations"][0]["last_update"]
    assert lab.trained() == [*range(1, stopped_at + 1), 1, 2, 3]
    assert [[each["outcome"] for each in attempt["allocations"]] for attempt in (old, new)] == [
        ["cancelled", "unused"],
        ["finished", "unused"],
    ]
    assert (lab.project / f"runs/c/a/attempt-1/output/checkpoint-{stopped_at}").is_dir()
    assert (lab.show(first["job"])["update"], slurm.queue()) == (3, {})
