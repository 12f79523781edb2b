"""Finding checkpoints, and the verb."""

import contextlib
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from support.checkpoints import cut, write_safetensors
from support.lab import TRAINONCE

from orchestrator.checkpoints.discovery import age, find_checkpoints
from trainonce.saving.seal import SEAL_NAME, Seal, contents, measure, write_seal

# What is found, oldest first | other files. A name with a final slash is an empty folder.
TREES = {
    "trainer": "checkpoint-9/ checkpoint-10/ | trainer_state.json final/model.pt tmp-checkpoint-11/a global_step10/a",
    "versions": "v1-x/checkpoint-5/ v0-x/checkpoint-20/ | v0-x/logging.jsonl",
    "megatron": "iter_0000100/ iter_0000200/ | latest_checkpointed_iteration.txt latest_train_state.pt",
    "bare steps": "50/ 250/ 300.orbax-checkpoint-tmp/ | 250/state/_METADATA 50/model_50.pt",
    "job ids": "4711/checkpoint-1/ 4712/ckpt_2.pt | 4711/slurm.out",
    "seeds": "run_s1/a_s100.pt run_s0/a_s200.pt | run_s0/vocab.pt run_s0/train_000001.bin",
    "files": "last.pt epoch=0-step=7.ckpt a_s100.pt | .a_s200.pt a_s300.pt.tmp notes.txt",
    "own folders": "ckpt_10/ ckpt_20/ | ckpt_10/model.pt ckpt_20/model_0.pt ckpt_20/rng_state_1.pth",
    "marked": "best/ | best/trainer_state.json best/optimizer.pt",
    "arm": "attempt-1/output/checkpoint-9/ attempt-2/output/checkpoint-2/ | arm.json lease/000001 "
    "attempt-1/allocations/0001/ attempt-1/work/best.pt attempt-1/quarantine/checkpoint-3/ attempt-1/staging/x/5/",
    "nothing": "| trainer_state.json",
}


def seal(folder, update):
    write_seal(folder, Seal(update, measure(folder, contents(folder)), {}))


@pytest.mark.parametrize("tree", TREES)
def test_checkpoints_are_found_and_other_things_are_not(tmp_path, tree):
    root, (wanted, others) = tmp_path / "root", map(str.split, TREES[tree].split("|"))
    for name in wanted + others:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).mkdir(exist_ok=True) if name.endswith("/") else (root / name).touch()
    assert find_checkpoints(root) == [root / name for name in wanted]
    for name in wanted:
        assert find_checkpoints(root / name) == [root / name]


@pytest.mark.frameworks
def test_a_link_to_the_last_checkpoint_is_not_listed_twice(real):
    assert real("lightning/last.ckpt").is_symlink()
    real("lightning/last-v1.ckpt").symlink_to("pruned.ckpt")
    assert [path.name for path in find_checkpoints(real("lightning"))] == ["epoch=0-step=1.ckpt", "epoch=1-step=2.ckpt"]


@pytest.mark.frameworks
def test_latest_is_the_newest_valid_checkpoint(lab, real):
    root = real("hf-zero2")
    assert lab.json("verify", root)["latest"] == str(root / "checkpoint-2")
    (root / "checkpoint-2/rng_state_1.pth").unlink()
    said = lab.json("verify", root)
    assert said["latest"] == str(root / "checkpoint-1")
    assert said["checkpoints"][1] == {
        "path": str(root / "checkpoint-2"),
        "update": 2,
        "layout": "hf-deepspeed",
        "status": "invalid",
        "problems": ["rng_state_1.pth is missing"],
        "warnings": [],
    }
    assert "rng_state_1.pth is missing" in lab.cli("verify", root, "--quick").out
    assert lab.json("verify", root, "--world-size", 4, expect=1)["latest"] is None
    assert not lab.home.exists()


@pytest.mark.parametrize("name", ["weights.safetensors", "model.safetensors"])
def test_a_seal_vouches_for_an_unknown_layout_and_catches_what_the_format_cannot(lab, tmp_path, name):
    file = write_safetensors(tmp_path / "run/checkpoint-3" / name)
    assert lab.json("verify", tmp_path / "run", expect=1)["latest"] is None
    seal(file.parent, 3)
    assert lab.json("verify", tmp_path / "run")["latest"] == str(file.parent)
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    lab.cli("verify", tmp_path / "run", "--quick")
    assert f"{name} has changed since it was sealed" in lab.cli("verify", tmp_path / "run", expect=1).out


def test_a_damaged_seal_or_one_for_another_update_is_invalid(lab, tmp_path):
    folder = write_safetensors(tmp_path / "run/checkpoint-3/weights.safetensors").parent
    seal(folder, 4)
    assert "its seal is for update 4" in lab.cli("verify", folder, expect=1).out
    cut(folder / SEAL_NAME)
    assert SEAL_NAME in lab.json("verify", folder, expect=1)["checkpoints"][0]["problems"][0]


def test_a_missing_path_is_bad_input_and_a_folder_without_checkpoints_fails(lab):
    assert "is not a file or a folder" in lab.cli("verify", lab.notes / "typo", expect=2).err
    assert "No checkpoint was found" in lab.cli("verify", lab.notes, expect=1).out
    assert lab.json("verify", lab.notes, expect=1) == {"latest": None, "checkpoints": []}


def test_a_terminal_gets_a_progress_bar(tmp_path):
    file = write_safetensors(tmp_path / "[red]step-5.safetensors")
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    subprocess.run([*TRAINONCE, "verify", file], stderr=theirs, stdout=subprocess.PIPE, env=environment, check=True)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while block := terminal.read(4096):
            shown += block
    assert b"[red]step-5.safetensors" in shown
    assert b"16.5 kB of 16.5 kB" in shown


@pytest.mark.frameworks
def test_verifying_and_exporting_import_no_framework_and_no_database(written, out):
    program = (
        "import sys; from pathlib import Path; from orchestrator.cli.main import app\n"
        "from orchestrator.checkpoints.weights import write_weights\n"
        "app(['verify', sys.argv[1]], standalone_mode=False); write_weights(*map(Path, sys.argv[1:]))\n"
        "sys.exit(sorted({'torch', 'numpy', 'safetensors', 'sqlalchemy'} & set(sys.modules)) or None)"
    )
    subprocess.run([sys.executable, "-c", program, written("hf-zero3/checkpoint-2"), out], check=True)


def test_of_two_with_no_number_the_best_is_not_taken_for_the_latest():
    paths = [Path("checkpoint.pth.tar"), Path("model_best.pth.tar")]
    assert max(paths, key=lambda path: age(path, None)) == paths[0]
