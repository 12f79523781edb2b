"""The rules of HF Trainer, DeepSpeed and Lightning."""

import json
import shutil

import pytest
from support.checkpoints import cut, problems, warnings, write_safetensors

from orchestrator.checkpoints.inspection import inspect
from orchestrator.checkpoints.layouts import survey

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("count", range(1, 8))
def test_a_trainers_save_is_invalid_until_its_last_file(real, count):
    order = ["config.json", "generation_config.json", "model.safetensors", "training_args.bin", "optimizer.pt"]
    order += ["scheduler.pt", "rng_state.pth", "trainer_state.json"]
    folder = real("hf/checkpoint-2")
    for name in order[count:]:
        (folder / name).unlink()
    assert "trainer_state.json is missing" in problems(folder, quick=True)


def test_a_scripts_own_save_pretrained_is_not_taken_for_a_torn_trainer(real):
    folder = real("hf/checkpoint-2")
    for name in ("training_args.bin", "trainer_state.json"):
        (folder / name).unlink()
    assert inspect(folder).status == "unverified"


def test_the_trainers_marker_of_an_unfinished_save_is_believed(real):
    (real("hf/checkpoint-2") / "checkpoint-is-incomplete.txt").touch()
    assert "did not finish" in problems(real("hf/checkpoint-2"))


def test_a_state_of_another_update_than_the_name_or_the_caller_says_is_invalid(real):
    assert problems(real("hf/checkpoint-2"), update=3) == "trainer_state.json is of update 2, not 3"
    renamed = real("hf/checkpoint-2").rename(real("hf/checkpoint-7"))
    assert problems(renamed) == "trainer_state.json is of update 2, not 7"
    assert inspect(renamed.rename(real("hf/best-v3"))).update == 2


def test_save_only_model_is_a_warning(written):
    assert "save_only_model" in warnings(written("hf-only-model/checkpoint-2"))


def test_lost_state_is_not_taken_for_save_only_model(real):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (real("hf/checkpoint-2") / name).unlink()
    assert "optimizer.pt is missing" in problems(real("hf/checkpoint-2"))


def test_every_shard_that_the_index_names_must_be_there(real):
    folder = real("hf/checkpoint-2")
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    (folder / "model.safetensors").rename(folder / shards[0])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    assert problems(folder) == f"{shards[1]} is missing"
    write_safetensors(folder / shards[1])
    assert warnings(folder) == ""


def test_stub_weights_beside_zero3_shards_are_fine(real):
    (real("hf-zero3/checkpoint-2") / "adapter_model.safetensors").write_bytes((8).to_bytes(8, "little") + b"{}      ")
    assert warnings(real("hf-zero3/checkpoint-2")) == ""


def test_a_torn_file_of_the_users_own_makes_the_checkpoint_invalid(real):
    folder = real("hf/checkpoint-2")
    cut(shutil.copy(folder / "optimizer.pt", folder / "ema.pt"))
    assert "ema.pt is cut short" in problems(folder)


@pytest.mark.parametrize("name", ["hf-ddp/checkpoint-2", "hf-zero2/checkpoint-2", "zero3/global_step2"])
def test_the_loss_of_all_files_of_the_highest_rank_is_found(real, name):
    for pattern in ("**/*rank_1_*", "rng_state_1.pth"):
        for file in real(name).glob(pattern):
            file.unlink()
    assert "_1" in problems(real(name), quick=True)


@pytest.mark.parametrize("name", ["hf-ddp/checkpoint-2", "zero2"])
def test_fewer_ranks_than_expected_is_invalid_and_more_is_a_warning(written, name):
    assert "a world size of 2, not 4" in problems(written(name), world_size=4)
    assert "a world size of 2, not 1" in warnings(written(name), world_size=1)


def test_sharded_fsdp_tells_its_ranks_without_the_trainers_arguments(real):
    for name in ("training_args.bin", "config.json"):
        (real("hf-fsdp/checkpoint-2") / name).unlink()
    assert warnings(real("hf-fsdp/checkpoint-2")) == ""
    for name in ("rng_state_0.pth", "rng_state_1.pth"):
        (real("hf-fsdp/checkpoint-2") / name).unlink()
    assert "rng_state_1.pth is missing" in problems(real("hf-fsdp/checkpoint-2"))


def test_a_deepspeed_step_ahead_is_invalid_and_one_behind_is_a_warning(real):
    assert "is of step 2, ahead of update 1" in problems(real("zero2"), update=1)
    assert "is of step 2, behind update 3" in warnings(real("zero2"), update=3)
    first, second = real("hf-zero2/checkpoint-1"), real("hf-zero2/checkpoint-2")
    shutil.copytree(second / "global_step2", first / "global_step2")
    shutil.copy(second / "latest", first)
    assert "ahead of update 1" in problems(first)


@pytest.mark.parametrize(
    ("run", "file"),
    [
        ("zero2", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero3", "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero3", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
    ],
)
def test_a_shard_of_another_step_is_found(real, run, file):
    shutil.copy(real(run) / "global_step1" / file, real(run) / "global_step2")
    assert f"{file} is of " in problems(real(run), quick=True)


def test_a_tag_without_any_optimizer_shard_is_invalid(real):
    for file in real("zero2/global_step2").glob("*optim*"):
        file.unlink()
    assert "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt is missing" in problems(real("zero2"))


def test_a_deepspeed_root_is_judged_by_the_tag_that_latest_names(real):
    root = real("zero1")
    cut(root / "global_step2/mp_rank_00_model_states.pt")
    assert "global_step2/mp_rank_00_model_states.pt is cut short" in problems(root)
    (root / "latest").write_text("global_step1")
    assert (inspect(root).status, inspect(root).update) == ("valid", 1)
    (root / "latest").write_text("global_step9")
    assert "'global_step9', which is missing" in problems(root)
    cut(root / "latest", 0)
    assert problems(root, quick=True) == "latest is empty"


def test_plain_deepspeed_may_do_without_latest_and_name_its_tags_freely(real):
    (real("zero1") / "latest").unlink()
    assert "latest is missing" in warnings(real("zero1"))
    report = inspect(real("zero1/global_step2").rename(real("zero1/epoch_1")))
    assert (report.status, report.update) == ("valid", 2)


def test_lightning_is_held_to_the_step_in_its_name(real):
    report = inspect(real("lightning/last.ckpt"))
    assert (report.status, report.layout, report.update) == ("valid", "lightning", 2)
    renamed = real("lightning/epoch=0-step=1.ckpt").rename(real("lightning/epoch=0-step=5.ckpt"))
    assert problems(renamed) == "epoch=0-step=5.ckpt is of update 1, not 5"


@pytest.mark.parametrize("name", ["run_s0.ckpt", "loss_step=0.53.ckpt", "steps1000.ckpt", "hpc_ckpt_7.ckpt"])
def test_other_numbers_in_a_name_are_not_taken_for_the_update(real, name):
    report = inspect(real("lightning/epoch=1-step=2.ckpt").rename(real("lightning") / name))
    assert (report.status, report.update) == ("valid", 2)


def test_a_state_too_large_to_check_is_a_warning_and_no_damage(real, monkeypatch):
    monkeypatch.setattr(survey, "_LARGEST_JSON", 10)
    assert "trainer_state.json is too large to be checked" in warnings(real("hf/checkpoint-2"))
