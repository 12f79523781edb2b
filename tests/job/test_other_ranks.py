"""Real jobs of an arm whose number of ranks changes."""

import json
from pathlib import Path

import pytest
from support import loops, zero
from support.ranks import distance

from orchestrator.job.start.leeway import leeway_of
from orchestrator.spec.parsing.documents import read_document
from orchestrator.spec.resolve import resolve

OUR_CALLS = """
import json, trainonce
run = trainonce.attach(any_world_size=True)
run.declare(global_batch=4 * run.written_for)
for update in run.updates(9):
    if run.should_save():
        with run.saving() as folder:
            told = [run.world_size, run.checkpoint_world_size, run.written_for]
            (folder / str(run.rank)).write_text(json.dumps(told))
"""


def amend(lab, ranks, until, arm="a"):
    lab.cli("amend", arm, "--set", f"resources.ranks={ranks}", "--set", f"until={until}", "--accept", "it is free")


def test_a_script_with_our_calls_is_told_the_numbers(lab):
    lab.write("train.py", OUR_CALLS)
    lab.campaign(command="python3 train.py", launch="rank", resources={"ranks": 2}, until=3)
    lab.submit()
    for ranks, until in ((3, 6), (1, 9)):
        lab.wait()
        amend(lab, ranks, until)
    output = Path(lab.wait()["output"])

    told = [json.loads((output / f"checkpoint-{update}/0").read_text()) for update in (3, 6, 9)]
    assert told == [[2, None, 2], [3, 2, 2], [1, 3, 2]]
    assert [each.partition(".")[0][-11:] for each in lab.events("ranks")] == ["from 2 to 3", "from 3 to 1"]


@pytest.mark.parametrize(
    ("command", "reads"),
    [
        ("torchrun --nproc_per_node={{ranks}} --nnodes {{nodes}} train.py", False),
        ("accelerate launch --num_processes $(({{nodes}} * {{ranks}})) train.py", False),
        ("torchrun --nproc_per_node={{ranks}} train.py --accumulation $((16 / {{world_size}}))", True),
        ("python3 train.py --accumulation $((16 / SLURM_GPUS_ON_NODE))", True),
    ],
)
def test_a_command_that_tells_the_script_the_number_may_have_allowed_for_it(lab, command, reads):
    file = lab.campaign(command=command, resources={"ranks": 2, "alternatives": [{"ranks": 4}]})
    (arm,) = resolve(read_document(file), lab.home)
    leeway = leeway_of(arm.spec, arm.spec.resources.shapes[1], None)
    assert (leeway.written_for, leeway.shape, bool(leeway.reader)) == (2, 4, reads)


def test_a_trainer_script_whose_module_reads_the_number_must_first_train_as_written(lab, forked):
    line = loops.command(lab, "transformers")
    with (lab.project / "steering.py").open("a") as module:
        module.write("\nRANKS = 'WORLD_SIZE'\n")
    lab.campaign(command=line, launch="rank", resources={"ranks": 2})
    lab.submit("--hold")
    amend(lab, 1, 12)
    lab.cli("resume", "a")

    where = f"line {len((lab.project / 'steering.py').read_text().splitlines())} of steering.py"
    assert lab.wait("failed")["reason"].startswith(f"The number of ranks cannot change from 2 to 1: {where} reads")
    assert lab.trained() == []


def test_an_observed_loop_that_submit_let_through_is_refused_and_goes_on_with_its_own_number(lab, forked):
    line = loops.command(lab, "torch")
    with (lab.project / "torch_loop.py").open("a") as script:
        script.write("\ndef unused():\n    import trainonce\n    trainonce.attach(any_world_size=True)\n")
    lab.campaign(command=line, until=4)
    lab.submit()
    lab.wait()
    amend(lab, 2, 12)

    assert lab.wait("failed")["reason"].startswith("The number of ranks cannot change from 1 to 2: the script has not")
    assert lab.checkpoints() == [4]
    amend(lab, 1, 12)
    lab.cli("resume", "a")
    lab.wait()
    assert loops.weights(lab) == loops.weights_without_us(lab, line)


@pytest.mark.cold
def test_a_zero_2_arm_that_is_amended_to_three_ranks_ends_as_an_unbroken_one(lab, forked):
    trainer = zero.trainer(lab, updates=20, offload=False)
    trainer["model"]["gpt"]["dropout"] = 0
    arms = {"a": {"until": 7}, "unbroken": {}, "branch": {"from": "a@7", "resources": {"ranks": 1}}}
    lab.campaign(trainer=trainer, resources={"ranks": 2}, arms=arms)
    lab.submit("--duplicate", "the reference")
    for arm in arms:
        lab.wait(arm=arm)
    lab.plant("cold")
    amend(lab, 3, 20)

    shown = {arm: lab.wait(arm=arm) for arm in arms}
    finals = {arm: Path(each["output"], "final/model.safetensors") for arm, each in shown.items()}
    for arm in ("a", "branch"):
        assert (0 < distance(finals["unbroken"], finals[arm]) < 1e-5, shown[arm]["warnings"]) == (True, [])
    assert "from 2 to 3. The micro-batch is 2 and the accumulation 2, for the same" in lab.events("ranks")[0]
    assert "Boundary check passed" in lab.events("boundary")[0]
    assert lab.checkpoints() == [7, 20]
    for checkpoint in shown["a"]["checkpoints"]:
        assert [each["status"] for each in lab.json("verify", checkpoint["path"])["checkpoints"]] == ["valid"]
        lab.cli("export", "a", "--update", checkpoint["update"], "--out", lab.folder / str(checkpoint["update"]))
    assert distance(finals["a"], lab.folder / "20/model.safetensors") == 0
    assert distance(finals["a"], lab.folder / "7/model.safetensors") > 1e-3
