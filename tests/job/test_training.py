"""Whole arms on the local scheduler."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support.lab import TRAINONCE
from support.waiting import until


def finish_at(lab, update):
    lab.cli("amend", "a", "--set", f"until={update}")
    return lab.wait()


@pytest.mark.slow
def test_chunks_stop_on_one_update_and_logs_follow_across_them(lab):
    lab.tally(total=8, pace=0.4, launch="rank", resources={"nodes": 2, "time": "2.5s"})
    lab.submit()

    followed = subprocess.run([*TRAINONCE, "logs", "a", "-f"], capture_output=True, text=True, timeout=300)

    assert followed.stdout.splitlines() == [f"[rank0] update {update}" for update in range(1, 9)]
    assert followed.stderr.count("--- allocation") == len(lab.outcomes()) >= 2
    assert lab.trained(0) == lab.trained(1) == list(range(1, 9))
    assert lab.cli("logs", "a", "--tail", "7").out.splitlines() == followed.stdout.splitlines()[-7:]
    lab.assert_weights(8, ranks=2)


def test_a_completed_arm_goes_on_when_until_rises_and_keeps_that_checkpoint(lab):
    lab.tally(total=100, until=5, checkpoints={"every": 2, "pin": [3]})
    lab.submit()
    lab.wait()
    assert "amend `until`" in lab.cli("resume", "a").out
    assert "already saved update 5" in lab.cli("amend", "a", "--set", "until=4", expect=3).err

    output = Path(finish_at(lab, 12)["output"])

    assert (lab.trained(), lab.checkpoints()) == (list(range(1, 13)), [3, 5, 10, 12])
    assert sorted(int(path.name.split("-")[1]) for path in output.glob("checkpoint-*")) == [3, 5, 10, 12]
    assert json.loads((output.parent / "contract.json").read_text())["terms"]["world_size"] == 1
    lab.assert_weights(12)


def test_a_damaged_checkpoint_is_quarantined_and_the_one_before_is_resumed(lab):
    lab.tally(until=6, checkpoints={"every": 4})
    lab.submit()
    (Path(lab.wait()["output"]) / "checkpoint-6/rank-0").write_text("0" * 64)

    shown = finish_at(lab, 8)

    assert lab.trained() == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8]
    assert lab.events("fell_back") == ["Fell back to checkpoint-4. Updates up to 6 will be trained again."]
    [invalid] = [each for each in shown["checkpoints"] if each["status"] == "invalid"]
    assert Path(invalid["path"], "rank-0").read_text() == "0" * 64
    lab.assert_weights(8)


@pytest.mark.slow
def test_an_attempt_that_had_a_checkpoint_never_starts_from_zero(lab):
    lab.tally(until=2)
    lab.submit()
    checkpoint = Path(lab.wait()["output"]) / "checkpoint-2"
    shutil.copytree(checkpoint, lab.folder / "backup")

    (checkpoint / "rank-0").unlink()
    lab.cli("amend", "a", "--set", "until=3")
    assert "(checkpoint-2: rank-0 is missing), and the attempt will not start from zero" in lab.wait("failed")["reason"]

    shutil.rmtree(checkpoint)
    lab.cli("resume", "a")
    assert "no checkpoint is there now, and the attempt will not start from zero" in lab.wait("failed")["reason"]

    shutil.copytree(lab.folder / "backup", checkpoint, dirs_exist_ok=True)
    lab.cli("resume", "a")
    lab.wait()
    assert (lab.trained(), lab.checkpoints(), lab.checkpoints("invalid")) == ([1, 2, 3], [2, 3], [])


@pytest.mark.slow
def test_crashes_without_progress_fail_the_arm_with_the_cause_and_resume_carries_on(lab):
    lab.tally(total=5, checkpoints={"every": 2}, policy={"max_failures": 2})
    lab.plant("crash-4")
    lab.submit()

    assert lab.wait("failed")["reason"].endswith("Its log says: RuntimeError: planted before update 4")
    assert lab.outcomes() == ["crashed"] * 2  # the first made progress, and the second ended just like it
    lab.cli("wait", "a", expect=1)

    lab.lift("crash-4")
    lab.cli("resume", "a")
    lab.wait()
    lab.assert_weights(5)


def test_a_changed_input_is_refused_before_anything_runs(lab):
    lab.write("data.txt", "abc")
    lab.tally(inputs={"data": "data.txt"})
    lab.submit("--hold")
    lab.write("data.txt", "cba")

    lab.cli("resume", "a", expect=None)

    assert "The input data" in lab.wait("failed")["reason"]
    assert (lab.outcomes(), lab.trained()) == (["refused"], [])


def test_exit_0_short_of_until_is_not_completion(lab):
    lab.campaign(command="true", until=5)
    lab.submit(expect=None)
    assert "nothing shows that update 5 was reached" in lab.wait("failed")["reason"]


def test_a_running_job_follows_an_amended_until(lab):
    lab.tally(total=10**6, pace=0.02)
    lab.submit()
    until(lab.trained, "training")
    assert "Time ran out" in lab.cli("wait", "a", "--timeout", "0", expect=1).err

    shown = finish_at(lab, 1)

    assert (lab.outcomes(), lab.checkpoints()) == (["finished"], [shown["update"]])


def test_cancel_now_does_not_wait_for_an_update(lab):
    lab.tally(checkpoints={"every": 2})
    lab.plant("pause-4")
    lab.submit()
    lab.reached("pause-4")

    lab.cli("cancel", "a", "--now")

    assert lab.wait("cancelled")["update"] == 2
    assert (lab.outcomes(), lab.allocations()[0]["redone"]) == (["cancelled"], 1)


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ("resources.gpus=4", 3, "number of ranks of c/a from 2 to 4"),
        ("params.lr=1", 3, "submit it as a new arm"),
        ("resources.memory=lots", 2, "not an amount of memory"),
        ("untill=4", 2, "Did you mean until?"),
    ],
)
def test_amend_refuses_what_would_change_the_experiment_or_makes_no_sense(lab, change, status, cause):
    lab.campaign(command="true", resources={"gpus": 2})
    lab.submit("--hold")
    assert cause in lab.cli("amend", "a", "--set", change, expect=status).err
    assert lab.events("amend") == []


def test_a_job_that_dies_after_an_early_stop_short_of_until_leads_to_no_more_training_until_a_resume(lab):
    script = f"""
import pathlib, trainonce
run = trainonce.attach()
for update in run.updates(10):
    print(update)
    if update == 2:
        run.conclude()
    if run.should_save():
        with run.saving() as folder:
            (folder / "weights").write_text("w")
if not (died := pathlib.Path("{lab.notes}/died")).exists():
    raise SystemExit(died.touch() or 1)
"""
    lab.write("train.py", script)
    lab.campaign(command="python3 train.py", until=4)
    lab.submit()

    assert "after update 2, short of update 4" in lab.wait("failed")["reason"]
    assert (lab.outcomes(), lab.cli("logs", "a").out.count("3\n")) == (["crashed"] * 2, 0)

    lab.cli("resume", "a")
    assert lab.wait()["update"] == 4
