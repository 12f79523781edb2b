"""What the HF hook refuses, overrides and warns of."""

import shutil
from pathlib import Path

import pytest
from support import hf

pytestmark = pytest.mark.usefixtures("forked")


def everything_in(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("checkpoint-*/*")}


def test_a_changed_world_size_is_refused_with_both_values_before_any_update(lab):
    line = hf.command(lab, flags="--max_steps 8")
    lab.campaign(command=line, until=3)
    lab.submit()
    output = lab.wait()["output"]
    before = everything_in(output)

    changed = line.replace("python3", hf.TORCHRUN)
    lab.cli("amend", "a", "--set", f"command={changed}", "--set", "until=8", "--accept", "a mistake")

    assert "world_size was 1 and is now 2" in lab.wait("failed")["reason"]
    assert (lab.trained(), everything_in(output)) == ([1, 2, 3], before)


def test_a_torn_checkpoint_is_passed_over_whatever_the_script_asks_for(lab):
    line = hf.command(lab, flags="--max_steps 8 --save_steps 2 --save_only_model")
    lab.campaign(command=line, until=4)
    lab.submit()
    output = Path(lab.wait()["output"])
    (output / "checkpoint-4/rng_state.pth").unlink()
    elsewhere = shutil.copytree(output / "checkpoint-2", lab.folder / "checkpoint-2")

    asks = f"command={line} --resume_from_checkpoint {elsewhere}"
    lab.cli("amend", "a", "--set", asks, "--set", "until=8", "--accept", "a fixed path")

    warnings = "\n".join(lab.wait()["warnings"])
    assert lab.trained() == [1, 2, 3, 4, 3, 4, 5, 6, 7, 8]
    assert f"asked to resume from {elsewhere}. It resumes from checkpoint-2 instead" in warnings
    assert "save_only_model was turned off" in warnings


def test_a_run_from_elsewhere_is_continued_exactly_and_never_past_its_end(lab):
    line = hf.command(lab, flags="--max_steps 8 --save_steps 5")
    plain = hf.run_without_us(lab, line)
    lab.campaign(command=line, arms={"a": {}, "done": {"seed": 1}})
    assert "world size of 1, and c/a has 2" in lab.submit("--from", plain, "--set", "resources.ranks=2", expect=3).err

    lab.submit(
        "done", "--from", plain, "--set", "campaign=other", "--set", f"command={line} --gradient_accumulation_steps 1"
    )
    assert "accumulation was 2 and is now 1" in lab.wait("failed", "other/done")["reason"]
    lab.submit("done", "--from", plain)
    lab.submit("a", "--from", plain / "checkpoint-5")

    for arm in ("a", "c/done"):
        final = Path(lab.wait(arm=arm)["output"], "final/model.safetensors")
        assert final.read_bytes() == (plain / "final/model.safetensors").read_bytes()
    assert lab.trained() == [6, 7, 8]
    assert "the learning rate went from" in lab.events("boundary")[0]


def test_early_stopping_completes_the_arm_with_its_own_saves_though_the_job_dies_after_train(lab):
    lab.plant("crash-at-the-end")
    best = "--eval_strategy steps --eval_steps 2 --save_steps 2 --load_best_model_at_end --greater_is_better true"
    flags = f"--max_steps 20 --stop_after 9 {best} --metric_for_best_model loss --save_total_limit 2"
    lab.campaign(command=hf.command(lab, flags=flags))
    lab.submit()
    assert (lab.wait()["reason"], lab.checkpoints()) == (
        "Finished at update 9. The script stopped itself, short of its 20 updates.",
        [2, 8, 9],
    )
    assert (lab.outcomes(), lab.trained()) == (["crashed", "finished"], list(range(1, 10)))


def test_a_second_train_fails_the_arm_with_its_checkpoints_whole_and_the_next_step_works(lab):
    line = hf.command(lab, flags="--max_steps 3")
    lab.campaign(command=f"{line} --stage_2 .")
    lab.submit()
    assert "another output_dir, such as {{output}}/stage-2" in lab.wait("failed")["reason"]
    lab.cli("verify", lab.show()["output"])

    lab.campaign(command=f"{line} --stage_2 stage-2")
    lab.submit("--accept", "a folder of its own")

    assert Path(lab.wait()["output"], "stage-2/checkpoint-3").is_dir()
    assert (lab.outcomes(), lab.checkpoints(), lab.trained()) == (["refused", "finished"], [3], [1, 2, 3] * 2)


def test_a_completed_run_is_lengthened_by_submitting_its_new_total(lab):
    lab.campaign(command=hf.command(lab, flags="--max_steps 6"))
    lab.submit()
    lab.wait()
    lab.campaign(command=hf.command(lab, flags="--max_steps 12"))
    lab.submit("--accept", "longer")
    assert (lab.wait()["update"], lab.trained()) == (12, list(range(1, 13)))


def test_a_script_that_stops_itself_short_of_until_is_not_complete_and_can_be_resumed(lab):
    lab.campaign(command=hf.command(lab, flags="--max_steps 20 --stop_after 2"), until=4)
    lab.submit()
    assert "after update 2, short of update 4" in lab.wait("failed")["reason"]
    lab.cli("resume", "a")
    assert (lab.wait()["update"], lab.trained()) == (4, [1, 2, 3, 4])


def test_a_trainer_that_saves_outside_the_output_folder_is_refused(lab):
    lab.campaign(command=hf.command(lab, flags="--max_steps 2 --output_dir elsewhere"))
    lab.submit()
    assert "The Trainer saves in elsewhere" in lab.wait("failed")["reason"]
    assert lab.trained() == []


def test_a_hook_that_never_attached_is_said_loudly_and_the_script_is_followed_from_outside(lab):
    flags = "--max_steps {{until}} --save_steps 5 --resume_from_checkpoint auto"
    lab.campaign(command=hf.command(lab, "env -u TRAINONCE_HOOK python3", flags), until=5)
    lab.submit()
    lab.wait()
    assert "THE HOOK NEVER ATTACHED" in lab.cli("show", "a").out
    lab.cli("amend", "a", "--set", "until=10")
    lab.wait()
    assert (lab.checkpoints(), lab.trained()) == ([5, 10], list(range(1, 11)))
