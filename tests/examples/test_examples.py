"""The examples, each through the troubles that it is there to show."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.waiting import until

from orchestrator.spec.parsing.documents import read_document

LOCAL = ("--set", "cluster=local")


def weights(folder):
    from safetensors.numpy import load_file

    return {name: array.tolist() for name, array in load_file(Path(folder, "model.safetensors")).items()}


def test_the_hf_example_needs_no_description_and_its_export_is_its_final_model(lab, examples, forked):
    plan = lab.cli("submit", examples / "hf-trainer/campaign.yaml", *LOCAL).out
    assert "nothing lost at a planned stop; only valid checkpoints; a resume is checked." in plan
    shown = lab.wait(arm="small")

    lab.cli("export", "small", "--out", lab.folder / "served")

    assert (lab.checkpoints(arm="small"), shown["warnings"]) == ([50, 60], [])
    assert weights(lab.folder / "served") == weights(Path(shown["output"], "final"))


def test_a_ddp_loop_resumes_from_single_files_and_never_with_a_cold_optimizer_or_other_tokens(lab, examples, forked):
    import torch

    folder = examples / "ddp-loop"

    def prepare(seed):
        subprocess.run([sys.executable, folder / "prepare.py", lab.folder / "README.md", str(seed)], check=True)

    prepare(0)
    lab.cli("submit", folder / "campaign.yaml", *LOCAL, "--set", "until=200")
    output = Path(lab.wait(arm="base")["output"])

    prepare(1)
    lab.cli("amend", "base", "--set", "until=300")
    assert "The input tokens" in lab.wait("failed", "base")["reason"]

    prepare(0)
    lab.cli("amend", "base", "--set", "params.muon_on=all", "--accept", "more Muon")
    lab.cli("resume", "base")
    assert "watch.fail: could not load the optimizer state" in lab.wait("failed", "base")["reason"]
    assert sorted(path.name for path in output.glob("*.pt")) == ["base_s100.pt", "base_s200.pt"]

    lab.cli("amend", "base", "--set", "params.muon_on=hidden", "--accept", "as it was")
    lab.cli("resume", "base")
    lab.wait(arm="base")
    lab.cli("export", "base", "--out", lab.folder / "served")
    unbroken = "torchrun --standalone --nproc_per_node=2 train.py --tag plain --steps 300"
    subprocess.run(unbroken.split(), cwd=folder, check=True, capture_output=True)
    expected = torch.load(folder / "runs/plain_s300.pt")["model"]
    assert weights(lab.folder / "served") == {name: tensor.tolist() for name, tensor in expected.items()}


@pytest.mark.slow
def test_a_framework_that_resumes_at_the_wrong_rate_is_stopped_and_carries_on_once_mended(lab, examples):
    file = examples / "yaml-framework/campaign.yaml"
    lab.cli("submit", file, *LOCAL, "--set", "stop.margin=5m")  # the limit is near from the first update on
    until(lambda: lab.events("asked", "base"), "the first job's stop file")
    lab.cli("amend", "base", "--set", "stop.margin=auto")
    checkpoints = Path(lab.wait(arm="base")["output"], "checkpoints")
    assert lab.outcomes("base")[0] == "time_limit"
    assert not any(allocation["redone"] for allocation in lab.allocations("base"))

    lab.cli("amend", "base", "--set", "until=12510")

    assert "from 3.12e-05 at update 12000 to 2.89e-04 at update 12001" in lab.wait("failed", "base")["reason"]
    assert lab.json("updates", "base", "--redone")[-1]["update"] == 12001
    assert not (checkpoints / "12510").exists()

    lab.cli("amend", "base", "--set", "params.schedule_origin=run", "--accept", "count from the start of the run")
    lab.cli("resume", "base")
    lab.wait(arm="base")
    lab.cli("submit", file, *LOCAL, "--set", "until=12510", "--set", "campaign=unbroken", "--duplicate", "to compare")
    unbroken = Path(lab.wait(arm="unbroken/base")["output"], "checkpoints")
    assert (checkpoints / "12510/state.json").read_text() == (unbroken / "12510/state.json").read_text()
    assert [each["update"] for each in lab.json("updates", "yaml-framework/base")] == list(range(1, 12511))


@pytest.mark.cold
def test_a_run_on_two_nodes_goes_on_after_a_limit_and_a_lack_of_memory_and_is_converted(lab, slurm, examples, forked):
    file = examples / "megatron-style/campaign.yaml"
    lab.plant("cold")  # the first job is stopped by a signal
    # With this margin the first job's limit is near from its first update on.
    lab.cli("submit", file, "--set", "resources.time=10m", "--set", "stop.margin=10m", "--set", "checkpoints.keep=2")
    until(lambda: lab.events("asked", "base"), "the first job's signal", timeout=300)
    lab.cli("amend", "base", "--set", "stop.margin=auto")
    lab.lift("cold")
    assert "A GPU ran out of memory. Update 40 is saved." in lab.wait("failed", "base")["reason"]
    first = lab.allocations("base")[0]
    assert (first["outcome"], first["redone"], first["nodes"]) == ("time_limit", 0, "n[1-2]")

    command = f"command={read_document(file).plain()['command']} --recompute"
    assert "--accept" in lab.cli("amend", "base", "--set", command, expect=3).err
    lab.cli("amend", "base", "--set", command, "--accept", "out of memory")
    lab.cli("resume", "base")
    shown = lab.wait(arm="base")

    assert (shown["after"]["state"], shown["warnings"], slurm.queue()) == ("completed", [], {})
    assert (
        len({Path(each["path"]).parent for each in shown["checkpoints"]})
        == 1
        < len(list(Path(shown["output"]).glob("v*")))
    )
    assert "north: 2 nodes, this is n2" in lab.cli("logs", "base", "--rank", "1").out
    unbroken = f"torchrun --standalone --nproc_per_node=2 pretrain.py --save {lab.folder} --train-iters 80 --recompute"
    subprocess.run(unbroken.split(), cwd=file.parent, check=True, capture_output=True)
    convert = [sys.executable, "convert.py", next(lab.folder.glob("v0*/checkpoint-80")), lab.folder / "hf"]
    subprocess.run(convert, cwd=file.parent, check=True, capture_output=True)
    assert weights(Path(shown["output"], "hf")) == weights(lab.folder / "hf")
    lab.cli("export", "base", "--out", lab.folder / "served")
    assert weights(lab.folder / "served") == weights(lab.folder / "hf")


def test_seeds_whose_last_save_was_in_flight_are_not_complete_and_carry_on_once_mended(lab, examples, fork_from):
    fork_from("jax")
    folder, served = examples / "orbax-seeds", lab.folder / "served"
    lab.cli("submit", folder / "campaign.yaml", *LOCAL)
    arms = lab.json("wait", "orbax-seeds", expect=1)
    assert [(arm["state"], arm["update"]) for arm in arms] == [("completed", 300)] * 2 + [("failed", 250)] * 3
    assert "exited with status 0 before its last save was whole" in arms[-1]["reason"]

    assert "slow-s3: 250. Fell back to update 250" in lab.cli("export", "orbax-seeds", "--out", served, expect=3).err
    assert not served.exists()
    assert "Fell back to update 250" in lab.cli("export", "slow-s3", "--out", lab.folder / "one").out
    assert {each["update"] for each in lab.json("export", "orbax-seeds", "--update", "250", "--out", served)} == {250}
    assert weights(served / "slow-s3") == weights(lab.folder / "one")

    script = folder / "train.py"
    script.write_text(script.read_text().replace("os._exit(0)", "manager.wait_until_finished()"))
    assert "train.py (changed)" in lab.cli("amend", "slow", "--accept", "wait for the last save").out
    lab.cli("resume", "orbax-seeds")
    lab.cli("wait", "orbax-seeds")

    assert [each["first_update"] for each in lab.allocations("slow-s4") if each["first_update"]] == [1, 251]
    assert lab.outcomes("quick-s1") == ["finished"]
    lab.cli("export", "orbax-seeds", "--out", lab.folder / "all")
    record = json.loads((lab.folder / "all/slow-s5/trainonce-export.json").read_text())
    assert (record["update"], record["fell_back"], record["seed"]) == (300, None, 5)


@pytest.mark.slow
def test_the_example_script_fits_its_line_in_several_jobs(lab, examples):
    lab.cli("submit", examples / "own-script/campaign.yaml", "bold", "--set", "cluster=local")
    lab.wait(arm="bold")
    assert (lab.cli("logs", "bold").out, lab.outcomes("bold")[0]) == ("y = 3.0000 x + 1.0000\n", "time_limit")


def test_the_trainer_example_is_valid(lab, examples):
    assert len(lab.json("submit", examples / "builtin/campaign.yaml", "--dry-run")["arms"]) == 4


@pytest.mark.parametrize(("name", "flag"), [("torch-loop", ["--out"]), ("lightning", [])])
def test_an_example_with_nothing_described_ends_as_it_does_by_itself(lab, examples, forked, name, flag):
    lab.cli("submit", examples / name / "campaign.yaml", *LOCAL, "--set", "until=50")
    lab.wait(arm="base")
    lab.cli("amend", "base", "--set", "until=200")
    assert (lab.wait(arm="base")["warnings"], len(lab.outcomes("base"))) == ([], 2)

    alone = [sys.executable, examples / name / "train.py", *flag, lab.folder / "alone"]
    last = subprocess.run(alone, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    assert last.startswith("final loss")
    assert last in lab.cli("logs", "base", "--tail", "3").out


def test_the_wsd_example_branches_and_evaluates_on_slurm_with_nobody_there(lab, examples, slurm, forked):
    """A thousandth of its length, and one seed and rate. No command runs between the submit and the end."""
    file = examples / "wsd/campaign.yaml"
    text = file.read_text().replace("[1, 2, 3]", "[1]").replace("[1e-4, 3e-4]", "[3e-2]")
    text = text.replace("torchrun train.py", "python3 train.py --steps 20").replace("every: 2000", "every: 10")
    file.write_text(re.sub(r"000\b", "", text))
    lab.cli("submit", file)
    until(lambda: not slurm.queue(), "an empty queue", 300)

    rows = lab.json("results", "wsd")
    assert [(row["name"], row["state"], row["update"]) for row in rows] == [
        ("trunk-lr=3e-2-s1", "completed", 20),
        ("cooldown-lr=3e-2-s1", "completed", 10),
    ]
    assert all(0.5 < row["metrics"]["accuracy"] <= 1 for row in rows)
    table = subprocess.run([sys.executable, file.with_name("table.py")], capture_output=True, text=True, check=True)
    assert all(f"{row['metrics']['accuracy']:.4f}" in table.stdout for row in rows)


def test_the_optuna_example_trains_each_trial_once_however_often_it_is_run(lab, examples):
    search = [sys.executable, examples / "optuna-search/search.py", "cluster=local", f"root={lab.folder}/runs"]

    first, again = (subprocess.run(search, stdout=subprocess.PIPE, text=True, check=True).stdout for _ in range(2))

    rows = lab.json("results", "search", "--sort", "loss")
    assert (first, len(rows)) == (again, 6)
    assert f"The best is {rows[0]['name']}, with lr {rows[0]['params']['lr']:.3g}." in first
    assert {len(lab.outcomes(row["name"])) for row in rows} == {1}
