"""A hand-written torch loop, with a campaign file that has only its command."""

from pathlib import Path

import pytest
import torch
from support import hf, loops
from support.waiting import until

pytestmark = pytest.mark.usefixtures("forked")
# With this margin no second save fits into a job.
ONE_SAVE_A_JOB = {"resources": {"time": "10m"}, "stop": {"margin": "10m"}}


def arm(lab, flags="", launcher="python3", **keys):
    lab.campaign(command=(line := loops.command(lab, "torch", launcher, flags)), **keys)
    lab.submit()
    return line


@pytest.mark.parametrize(
    "flags",
    [
        "--out out",
        "--saves renaming --resumes by-itself --scaler",
        "--saves numbered --epochs",
        "--saves folders --resumes by-itself --epochs",
    ],
)
def test_each_job_ends_at_a_save_and_the_next_goes_on_with_new_batches(lab, flags):
    line = arm(lab, flags, **ONE_SAVE_A_JOB)
    shown = lab.wait()

    assert lab.outcomes() == ["time_limit", "time_limit", "finished"]
    assert (lab.trained(), loops.redone(lab), shown["warnings"]) == (list(range(1, 13)), 0, [])
    seen = [each["metrics"] for each in lab.json("updates", "a")]
    assert [each["loss"] for each in seen] == pytest.approx([each["loss"] for each in lab.record()])
    assert [each["lr"] for each in seen] == pytest.approx([0.01 * 0.99**n for n in range(12)])
    assert loops.weights(lab) == loops.weights_without_us(lab, line)


def test_the_script_keeps_every_file_that_it_would_have(lab):
    line = arm(lab, "--saves numbered --updates 20")
    output = Path(lab.wait()["output"])
    assert lab.checkpoints() == [16, 20]
    ours, plain = ({path.name for path in folder.iterdir()} for folder in (output, hf.run_without_us(lab, line)))
    assert (ours, len(ours)) == (plain, 5)


@pytest.mark.parametrize(
    ("flags", "torn", "again"),
    [("", 8, 5), ("--saves folders --resumes by-itself", 8, 5), ("--resumes by-itself", 4, 1)],
)
def test_a_kill_in_the_middle_of_a_save_falls_back_to_the_one_before(lab, flags, torn, again):
    lab.plant(f"tear-{torn}")
    line = arm(lab, flags)
    lab.wait()

    assert (lab.trained(), loops.redone(lab)) == ([*range(1, torn + 1), *range(again, 13)], 4)
    assert "To leave the script's files" in lab.events("put_back")[0]
    assert loops.weights(lab) == loops.weights_without_us(lab, line)


def test_a_script_that_does_not_resume_is_stopped_before_it_writes_over_its_checkpoint(lab):
    lab.plant("pause-10")
    arm(lab, "--resumes never")
    loops.crash_at(lab, 10, saved=8)
    shown = lab.wait("failed")
    assert "THE SCRIPT DID NOT RESUME from update 8" in shown["reason"]
    assert (lab.checkpoints()[-1], torch.load(Path(shown["output"], "ckpt.pt"))["step"]) == (8, 8)


def test_batches_that_repeat_after_a_resume_are_said_on_the_arm(lab):
    lab.plant("crash-6")
    arm(lab, "--own-generator")
    (warning,) = lab.wait()["warnings"]
    assert lab.record()[6]["batch"] == lab.record()[0]["batch"]
    assert "trains on the run's first batches again" in warning


def test_a_compiled_step_is_followed_and_unchanged(lab, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    lab.plant("cold")  # the forker's compiler is off
    line = arm(lab, "--compile --updates 4")
    assert (lab.wait()["update"], lab.checkpoints()) == (4, [4])
    losses = [each["metrics"]["loss"] for each in lab.json("updates", "a")]
    assert losses == pytest.approx([each["loss"] for each in lab.record()])
    assert loops.weights(lab) == loops.weights_without_us(lab, line)


def test_every_rank_gets_its_own_generators_back(lab):
    line = arm(lab, "--updates 8", hf.TORCHRUN, resources={"ranks": 2, "time": "10m"}, stop={"margin": "10m"})
    assert lab.wait()["warnings"] == []
    assert lab.outcomes() == ["time_limit", "finished"]
    assert loops.weights(lab) == loops.weights_without_us(lab, line)


def test_a_loop_that_stands_still_is_a_hang(lab):
    lab.plant("pause-6")
    arm(lab, policy={"hang_after": "2s", "max_failures": 1})
    lab.reached("pause-6")
    until(lab.outcomes, "the job's end")
    lab.lift("pause-6")
    assert (lab.outcomes()[0], "after update 6" in lab.events("hang")[0]) == ("hang", True)


def test_a_described_script_gets_its_generators_back_and_its_epochs_are_not_taken_for_updates(lab):
    lab.plant("pause-42")
    described = {"checkpoints": {"path": "model_{update}.pth"}, "watch": {"update": r"step (?P<update>\d+)"}}
    line = arm(
        lab, "--saves numbered --every 40 --updates 80 --pace 0.03", resume_args="--resume {{checkpoint}}", **described
    )
    loops.crash_at(lab, 42, saved=1)

    assert (lab.wait()["warnings"], lab.trained()) == ([], [*range(1, 43), *range(41, 81)])
    assert loops.weights(lab) == loops.weights_without_us(lab, line)


def test_a_run_from_elsewhere_goes_on_under_its_own_name(lab):
    line = loops.command(lab, "torch", flags="--resumes by-itself")
    earlier = hf.run_without_us(lab, f"{line} --updates 8")
    lab.campaign(command=line)
    lab.submit("--from", earlier)
    assert (lab.wait()["update"], lab.trained()) == (12, [9, 10, 11, 12])
    assert torch.load(earlier / "ckpt.pt")["step"] == 8


def test_an_arm_moves_with_our_copies_and_ends_with_the_same_weights(lab, monkeypatch):
    line = arm(lab, "--out out", until=8)
    lab.wait()
    lab.cli("handoff", "a", "--to", "anyone", "--out", lab.folder / "bundle")

    monkeypatch.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
    lab.cli("adopt", lab.folder / "bundle", "--set", f"root={lab.folder / 'other'}", "--set", "until=12")

    assert (lab.wait()["update"], lab.checkpoints()[-2:]) == (12, [8, 12])
    assert loops.weights(lab) == loops.weights_without_us(lab, line)


def test_a_warm_up_by_epochs_passes_the_audit_though_every_job_ends_where_it_jumps(lab):
    arm(lab, "--epochs --stairs --every 3 --updates 9", **ONE_SAVE_A_JOB)
    lab.wait()
    assert "the learning rate went from 1.00e-03 to 3.00e-03" in lab.events("boundary")[0]


def test_a_wrong_rate_after_a_resume_fails_the_arm(lab):
    arm(lab, "--epochs --stairs --wrong-rate", **ONE_SAVE_A_JOB)
    assert "went from 1.00e-03 at update 4 to 9.00e-02 at update 5" in lab.wait("failed")["reason"]
    assert lab.checkpoints() == [4]
