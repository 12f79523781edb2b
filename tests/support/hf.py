"""Arms of an unmodified HF Trainer script, and the same script run without trainonce."""

import json
import shutil
import subprocess
from pathlib import Path

from support.lab import SCRIPTS

TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node=2"
UPDATES_PER_EPOCH = 9  # on two ranks
FLAGS = (
    "--use_cpu --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 3e-3 --warmup_steps 3 "
    "--lr_scheduler_type cosine --eval_strategy epoch --logging_steps 1 --report_to none --disable_tqdm true"
)


def zero(lab, stage, offload=False):
    """The flag for a DeepSpeed configuration."""
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000},
    }
    if offload:
        config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto"}}
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    if stage == 3:
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return f"--deepspeed {lab.write('zero.json', json.dumps(config)).name}"


def command(lab, launcher="python3", flags=""):
    for name in ("hf_train.py", "steering.py"):
        shutil.copy(SCRIPTS / name, lab.project)
    return f"{launcher} hf_train.py --notes {lab.notes} --output_dir {{{{output}}}} {FLAGS} {flags}"


def run_without_us(lab, line):
    """Return the output folder."""
    output, notes = lab.folder / "plain", lab.folder / "plain-notes"
    notes.mkdir()
    line = line.replace("{{output}}", str(output)).replace(str(lab.notes), str(notes))
    done = subprocess.run(["bash", "-c", line], cwd=lab.project, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    return output


def assert_same_run(lab, plain):
    output = Path(lab.show()["output"])
    assert (output / "final/model.safetensors").read_bytes() == (plain / "final/model.safetensors").read_bytes()
    last = f"checkpoint-{lab.show()['update']}"
    logged = [
        row for row in json.loads((plain / last / "trainer_state.json").read_text())["log_history"] if "loss" in row
    ]
    reported = lab.json("updates", "a")
    assert [each["update"] for each in reported] == [row["step"] for row in logged]
    assert all(abs(each["metrics"]["loss"] - row["loss"]) < 1e-3 for each, row in zip(reported, logged, strict=True))
