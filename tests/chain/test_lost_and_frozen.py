"""Nodes, jobs and controllers that die or freeze, on real Slurm."""

import shutil
import signal
from pathlib import Path

import psutil
import pytest
from support.sandbox import FIRST_JOB, SECOND_JOB
from support.waiting import until, until_dead

ENDLESS = {"total": 10**6, "pace": 0.05, "checkpoints": {"every": 10}}


def send(number, *processes):
    for process in processes:
        process.send_signal(number)


def test_ranks_that_live_on_on_a_lost_node_never_overlap_with_their_successor(lab, own_slurm):
    slurm = own_slurm(SlurmdTimeout=10)
    lab.tally(**ENDLESS)
    lab.submit()
    first = lab.await_training(beyond=10)
    supervisor, _, ranks = lab.processes()

    slurm.signal(first["node"], signal.SIGKILL)

    lab.await_training(beyond=max(lab.trained()) + 20)  # nobody has told them
    assert lab.await_training(other_than=[first["job"]])["node"] != first["node"]
    until_dead([supervisor, *ranks])
    lab.finish()
    assert lab.outcomes() == ["node_failure", "finished"]
    slurm.start(first["node"])


def test_the_loss_of_a_node_other_than_the_first_loses_no_update(lab, own_slurm):
    slurm = own_slurm(nodes=3, SlurmdTimeout=10, KillWait=20)
    lab.tally(**ENDLESS, resources={"nodes": 2})
    lab.submit()
    first = lab.await_training()

    slurm.signal("n2", signal.SIGKILL)

    lab.await_training(other_than=[first["job"]])
    last = lab.finish(ranks=2)
    assert lab.trained(0) == lab.trained(1) == list(range(1, last + 1))
    assert lab.outcomes() == ["node_failure", "finished"]
    slurm.start("n2")


def test_a_frozen_job_that_wakes_after_its_successor_began_publishes_nothing(lab, own_slurm):
    slurm = own_slurm()
    lab.tally(total=12, checkpoints={"every": 4, "keep": "all"})
    lab.plant("stall-8", only=FIRST_JOB)
    lab.plant("pause-7", only=SECOND_JOB)
    lab.submit()
    lab.reached("stall-8")
    supervisor, agents, ranks = lab.processes()
    send(signal.SIGSTOP, supervisor, *agents, *ranks)
    slurm.signal("n1", signal.SIGKILL)
    slurm.run("scontrol", "update", "node=n1", "state=down", "reason=test")
    lab.reached("pause-7")

    lab.lift("stall-8")
    send(signal.SIGCONT, *ranks, *agents, supervisor)
    until_dead([supervisor, *ranks])

    assert [path.name for path in Path(lab.show()["output"]).iterdir()] == ["checkpoint-4"]
    lab.lift("pause-7")
    lab.wait()
    assert lab.trained() == [*range(1, 9), *range(5, 13)]
    lab.assert_weights(12)
    slurm.start("n1")


def test_a_frozen_job_that_slurm_sees_running_is_ended_by_the_reconciler(lab, slurm, monkeypatch):
    monkeypatch.setenv("TRAINONCE_LEASE_TTL", "2s")
    lab.tally(**ENDLESS)
    lab.submit()
    first = lab.await_training(beyond=10)
    supervisor, agents, ranks = lab.processes()

    send(signal.SIGSTOP, supervisor, *agents, *ranks)

    until(lambda: lab.cli("tick") and lab.outcomes(), "the job to be written off")
    lab.await_training(other_than=[first["job"]])
    lab.finish()
    assert lab.outcomes() == ["hang", "finished"]


def test_ranks_die_with_whoever_supervises_them_even_if_they_have_detached(lab, slurm):
    lab.tally(**ENDLESS, launcher="setsid -f sleep 600; setsid -w python3", policy={"max_failures": 4})
    lab.submit()
    jobs = []

    for victim in ("supervisor", "agent", "guardian"):
        newest = lab.await_training(other_than=jobs)
        lab.await_training(beyond=newest["update"] + 10)  # so that it has saved
        jobs.append(newest["job"])
        number = [each["job_id"] for each in lab.allocations()].index(newest["job"]) + 1
        supervisor, agents, below = lab.processes(number)
        guardian, agent = sorted(agents, key=lambda each: each.parent() in agents)

        {"supervisor": supervisor, "agent": agent, "guardian": guardian}[victim].kill()

        until_dead(below)
    lab.await_training(other_than=jobs)
    lab.finish()
    assert lab.outcomes() == ["lost", "crashed", "crashed", "finished"]


def test_a_killed_rank_ends_the_chunk_and_is_named(lab, slurm):
    lab.tally(**ENDLESS, launch="rank", resources={"nodes": 2, "ranks": 2})
    lab.submit()
    first = lab.await_training(beyond=10)

    psutil.Process(lab.record(rank=2)[-1]["pid"]).kill()

    until(lambda: lab.record()[-1]["pid"] != first["pid"], "another start")
    lab.finish(ranks=4)
    crashed = lab.allocations()[0]
    assert (crashed["outcome"], crashed["failed_rank"], crashed["failed_node"]) == ("crashed", 2, "n2")


def test_a_chunk_that_ends_while_the_controller_is_dead_is_followed_when_it_is_back(lab, own_slurm):
    slurm = own_slurm(MessageTimeout=2)
    lab.tally(total=2, resources={"time": "1s"}, stop={"margin": "1s"})
    lab.plant("pause-1")
    lab.submit()
    lab.reached("pause-1")
    slurm.signal("slurmctld", signal.SIGKILL)

    lab.lift("pause-1")
    until(lambda: lab.outcomes() == ["time_limit"], "the chunk to end")
    assert "no answer" in lab.cli("tick", expect=1).err
    assert lab.show()["state"] == "queued"
    slurm.start("slurmctld")

    until(lambda: lab.trained() == [1, 2], "the next chunk, with no command run")
    lab.wait()


def test_a_job_that_a_frozen_controller_makes_after_sbatch_gave_up_is_the_only_one(lab, own_slurm, monkeypatch):
    monkeypatch.setenv("TRAINONCE_LEASE_TTL", "2m")
    slurm = own_slurm(MessageTimeout=2)
    lab.tally(total=3)
    slurm.signal("slurmctld", signal.SIGSTOP)
    try:
        assert "Socket timed out" in lab.submit().out
        lab.submit()
    finally:
        slurm.signal("slurmctld", signal.SIGCONT)

    lab.wait()

    assert (lab.trained(), lab.allocations()[0]["outcome"], slurm.queue()) == ([1, 2, 3], "finished", {})


def test_a_job_that_the_controller_forgot_is_not_mistaken_for_the_one_that_got_its_id(lab, own_slurm):
    slurm = own_slurm()
    slurm.stop("slurmctld")
    shutil.copytree(slurm.folder / "state", lab.folder / "state")
    slurm.start("slurmctld")
    lab.tally(total=2, resources={"sbatch": ["--begin=now+1hour"]})
    lab.submit()
    ours = lab.allocations()[0]["job_id"]

    slurm.signal("slurmctld", signal.SIGKILL)
    shutil.rmtree(slurm.folder / "state")  # as when it dies before it has saved its state
    shutil.copytree(lab.folder / "state", slurm.folder / "state")
    slurm.start("slurmctld")
    while int(theirs := slurm.run("sbatch", "--parsable", "--hold", "--wrap", "true")) < int(ours):
        slurm.run("scancel", theirs)  # submit's trial had used up that id
    assert theirs == ours

    assert "vanished from the queue" in lab.wait("failed")["reason"]
    lab.cli("amend", "a", "--set", "resources.sbatch=[]")
    lab.cli("resume", "a")
    lab.wait()
    assert slurm.queue() == {ours: "PENDING"}


def test_a_node_that_failed_twice_is_avoided(lab, slurm):
    lab.tally(total=2)
    lab.plant("crash-1", only="n1")
    lab.submit()
    lab.wait()
    ran = [(each["nodes"], each["outcome"]) for each in lab.allocations() if each["nodes"]]
    assert ran == [("n1", "crashed"), ("n1", "crashed"), ("n2", "finished")]


@pytest.mark.parametrize("resources", [{"sbatch": ["--exclude=n2"]}, {"nodes": 2}], ids=["excluded", "needed"])
def test_it_is_used_again_if_there_is_no_other(lab, own_slurm, resources):
    slurm = own_slurm()
    lab.tally(total=4, checkpoints={"every": 1}, resources=resources)
    lab.plant("crash-2", only=FIRST_JOB)
    lab.submit()

    until(lambda: not slurm.queue(), "the chain to end, with no command run")

    assert lab.outcomes() == ["crashed", "crashed", "finished"]
    assert any("Requested node configuration is not available" in message for message in lab.events("ended"))
