"""An unmodified HF Trainer script, under real launchers, ends with the bytes of a run without trainonce."""

import json
from pathlib import Path

import pytest
from support import hf
from support.frameworks import HAND_OVER, OLDER_FRAMEWORKS
from support.waiting import until

from trainonce.saving.seal import read_seal


def train_with_restarts(lab, *stops):
    lab.submit("--set", f"until={stops[0]}")
    for stop in stops[1:]:
        lab.wait()
        lab.cli("amend", "a", "--set", f"until={stop}")
    shown = lab.wait()
    assert lab.trained() == list(range(1, stops[-1] + 1))
    return shown


@pytest.mark.cold
def test_zero_2_with_offload_is_exact_across_a_limit_a_preemption_and_epochs(lab, own_slurm, forked, cpu_adam):
    slurm = own_slurm(nodes=1, KillWait=120)
    flags = f"{hf.zero(lab, 2, offload=True)} --max_steps 24 --save_total_limit 1 --resume_from_checkpoint auto"
    line = hf.command(lab, hf.TORCHRUN, flags)
    # With this margin the first job's limit is near from its first update on.
    lab.campaign(command=line, resources={"ranks": 2, "time": "10m", "partition": "low"}, stop={"margin": "10m"})
    lab.plant("pause-1")
    lab.plant("pause-13")
    lab.submit()
    lab.reached("pause-1")
    lab.plant("cold")  # for the job that is preempted
    lab.lift("pause-1")

    until(lambda: lab.outcomes(), "the first chunk", timeout=300)
    lab.cli("amend", "a", "--set", "stop.margin=auto")
    until((lab.notes / "reached-pause-13").exists, "update 13", timeout=300)
    lab.lift("cold")
    output = Path(lab.show()["output"])
    assert not (output / "final").exists()
    heard = len(lab.events("stopping"))
    slurm.preempt(nodes=1)
    until(lambda: lab.events("stopping")[heard:], "the supervisor to hear of it")
    lab.lift("pause-13")
    shown = lab.wait()

    assert (lab.outcomes()[0], lab.outcomes()[-2:]) == ("time_limit", ["preempted", "finished"])
    assert lab.trained(0) == lab.trained(1) == list(range(1, 25))
    assert (lab.checkpoints(), shown["warnings"]) == ([13, 24], [])
    assert "marker" in read_seal(output / "checkpoint-13").files
    hf.assert_same_run(lab, hf.run_without_us(lab, line))


def test_ddp_under_accelerate_is_exact_from_the_end_of_an_epoch(lab, forked):
    launcher = "accelerate launch --multi_gpu --num_processes 2 --main_process_port {{master_port}}"
    line = hf.command(lab, launcher, "--max_steps 12")
    lab.campaign(command=line, resources={"ranks": 2})

    train_with_restarts(lab, hf.UPDATES_PER_EPOCH, 12)

    assert "eval_loss" in lab.json("updates", "a")[hf.UPDATES_PER_EPOCH - 1]["metrics"]
    hf.assert_same_run(lab, hf.run_without_us(lab, line.replace(launcher, hf.TORCHRUN)))


def test_zero_3_under_the_deepspeed_launcher_is_exact(lab, forked, cpu_adam):
    launcher = "deepspeed --num_accelerators 2 --master_port {{master_port}}"
    line = hf.command(lab, launcher, f"{hf.zero(lab, 3)} --max_steps 8")
    lab.campaign(command=line, resources={"ranks": 2})

    train_with_restarts(lab, 5, 8)

    hf.assert_same_run(lab, hf.run_without_us(lab, line.replace(launcher, hf.TORCHRUN)))


def test_transformers_4_is_hooked_behind_a_script_that_sets_pythonpath_and_has_a_sitecustomize(lab, fork_from):
    fork_from("older")
    lab.write("site/sitecustomize.py", f"{HAND_OVER.read_text()}print('our own site')")
    lab.write("launch.sh", f'export PYTHONPATH=site:{OLDER_FRAMEWORKS}\nexec python3 "$@"\n')
    line = hf.command(lab, "bash launch.sh", "--max_steps 22")
    lab.campaign(command=line)

    shown = train_with_restarts(lab, 5, 22)

    assert "our own site" in lab.cli("logs", "a").out
    assert read_seal(Path(shown["checkpoints"][-1]["path"])).versions["transformers"].startswith("4.")
    plain = hf.run_without_us(lab, line)
    hf.assert_same_run(lab, plain)
    logged = json.loads((plain / "checkpoint-22/trainer_state.json").read_text())["log_history"]
    rates = [row["learning_rate"] for row in logged if "loss" in row]
    assert [each["metrics"]["lr"] for each in lab.json("updates", "a")] == rates
