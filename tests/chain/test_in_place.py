"""A crashed or hung command starts again in the job that it has."""

import os

import psutil
from support.waiting import until


def ran(lab):
    return [each for each in lab.allocations() if each["outcome"] not in (None, "unused")]


def kill_a_rank_at(lab, update):
    lab.reached(f"pause-{update}")
    until(lambda: len({entry["rank"] for entry in lab.record(None) if entry["update"] == update - 1}) == 2, "ranks")
    ranks = [psutil.Process(entry["pid"]) for entry in lab.record(None)[-2:]]
    (lab.notes / f"reached-pause-{update}").unlink()
    ranks[0].kill()
    until(lambda: not any(each.is_running() and each.status() != "zombie" for each in ranks), "the ranks to go")
    lab.lift(f"pause-{update}")


def test_two_crashes_cost_no_job_and_the_standby_then_takes_over_with_its_place_in_the_queue(lab, slurm):
    lab.tally(total=12, launch="rank", resources={"nodes": 2, "time": "10m"}, checkpoints={"every": 2})
    for update in (4, 8, 10):
        lab.plant(f"pause-{update}")
    lab.submit()
    kill_a_rank_at(lab, 4)
    first, standby = (each["job_id"] for each in lab.allocations()[:2])
    kill_a_rank_at(lab, 8)
    lab.reached("pause-10")
    assert slurm.queue() == {first: "RUNNING", standby: "PENDING"}
    slurm.run("scancel", "--batch", "--signal=TERM", first)
    until(lambda: lab.events("stopping"), "the stop")
    lab.lift("pause-10")
    lab.wait()

    assert [(each["outcome"], each["job_id"], each["first_update"]) for each in ran(lab)] == [
        ("crashed", first, 1),
        ("crashed", first, 3),
        ("preempted", first, 7),
        ("finished", standby, 11),
    ]
    assert [each["update"] for each in lab.json("updates", "a")] == list(range(1, 13))
    assert [each["outcome"] for each in lab.allocations()[-2:]] == ["finished", "unused"]
    assert "[rank0] update 12" in lab.cli("logs", "a").out
    lab.assert_weights(12, ranks=2)
    until(lambda: not slurm.queue(), "an empty queue")


def test_a_job_whose_gpus_give_no_answer_after_a_crash_leaves_the_arm_to_the_next(lab, slurm, monkeypatch):
    (tool := lab.folder / "bin/nvidia-smi").parent.mkdir()
    tool.write_text(f'#!/bin/sh\necho "$@" >>{lab.notes}/asked\necho 17\n! test -e {lab.notes}/gpu-lost\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
    lab.tally(total=9, launch="rank", resources={"gpus": 2, "time": "10m"}, checkpoints={"every": 2})
    lab.plant("pause-4")
    lab.plant("pause-8")
    lab.submit()
    kill_a_rank_at(lab, 4)
    lab.reached("pause-8")
    lab.plant("gpu-lost")
    kill_a_rank_at(lab, 8)
    lab.wait()

    first, second, third = (each["job_id"] for each in ran(lab))
    assert first == second != third
    assert "Leaving it to the next job, since its GPUs have not come free." in lab.events("queue")
    assert "--id=0,1" in (lab.notes / "asked").read_text()
