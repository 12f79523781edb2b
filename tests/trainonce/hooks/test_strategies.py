"""Hooked scripts on two ranks, with their weights copied or sharded, end with the bytes of a run without trainonce."""

import json
from pathlib import Path

import pytest
from support import hf, loops

pytestmark = pytest.mark.usefixtures("forked")
TWO = "--trainer.devices 2 --trainer.strategy"


def train_with_a_stop(lab, line, **keys):
    """In mid-epoch, with a save in the background before it. Return the last checkpoint."""
    lab.campaign(command=line, **{"resources": {"ranks": 2}, "checkpoints": {"every": 6}, "until": 7, **keys})
    lab.submit()
    lab.wait()
    lab.cli("amend", "a", "--set", "until=12")
    shown = lab.wait()
    assert (lab.trained(0), lab.trained(1), shown["warnings"]) == ([*range(1, 13)], [*range(1, 13)], [])
    assert loops.weights(lab) == loops.weights_without_us(lab, line)
    lab.cli("verify", shown["output"])
    lab.cli("export", "a", "--out", lab.folder / "exported")
    return Path(shown["checkpoints"][-1]["path"])


def test_lightning_starts_its_own_ranks_in_a_slurm_job_and_never_requeues(lab, slurm):
    train_with_a_stop(lab, loops.command(lab, "lightning", flags=f"{TWO} ddp"))
    assert "auto-requeueing" not in lab.cli("logs", "a").out


def test_lightning_s_own_requeue_is_off_where_slurm_has_a_task_for_each_rank(lab, slurm):
    line = loops.command(lab, "lightning", flags=f"{TWO} ddp --trainer.max_steps 2")
    lab.campaign(command=line, launch="rank", resources={"ranks": 2})
    lab.submit()
    assert (lab.wait()["update"], lab.trained(1)) == (2, [1, 2])
    assert "auto-requeueing" not in lab.cli("logs", "a").out


@pytest.mark.parametrize(
    ("strategy", "files"), [("DeepSpeed", "*optim_states.pt"), ("Fsdp1", "*.distcp"), ("Fsdp2", "*.distcp")]
)
def test_lightning_with_sharded_state(lab, strategy, files):
    line = loops.command(lab, "lightning", hf.TORCHRUN, f"{TWO} '{{class_path: on_cpus.{strategy}}}'")
    assert len(list(train_with_a_stop(lab, line).rglob(files))) == 2


def test_lightning_s_spawned_ranks(lab):
    train_with_a_stop(lab, loops.command(lab, "lightning", flags=f"{TWO} ddp_fork"))


def test_the_trainer_under_fsdp(lab):
    config = lab.write("fsdp.json", json.dumps({"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}))
    line = loops.command(lab, "transformers", hf.TORCHRUN, f"--fsdp --fsdp_config {config.name}")
    assert len(list(train_with_a_stop(lab, line).rglob("*.distcp"))) == 4


def test_an_accelerate_loop(lab):
    line = loops.command(lab, "accelerate", hf.TORCHRUN, "--samples 80")
    assert (train_with_a_stop(lab, line) / "output/step_12/random_states_1.pkl").is_file()
