"""What only a real GPU shows: exact resumes on CUDA and NCCL, saves from the device, and its memory running out."""

import json
import shutil
from pathlib import Path

import pytest
from support import hf, loops, zero
from support.lab import SCRIPTS

from orchestrator.armdir.directory import ArmDirectory

pytestmark = [pytest.mark.cold, pytest.mark.usefixtures("launchers", "device")]


def chunked_and_unbroken(lab, stops, unbroken=(), **keys):
    lab.campaign(arms={"chunked": {"until": stops[0]}, "unbroken": dict(unbroken)}, **keys)
    lab.submit("--duplicate", "the reference")
    for stop in stops[1:]:
        lab.wait(arm="chunked")
        lab.cli("amend", "chunked", "--set", f"until={stop}")
    return [lab.wait(arm=arm) for arm in ("chunked", "unbroken")]


@pytest.mark.parametrize(
    ("optimizer", "offload", "precision", "compiled"),
    [
        ("adamw", False, "bf16", True),
        ("adamw", False, "fp32", False),
        ("adamw", True, "bf16", False),
        ("muon", False, "bf16", True),
        ("muon", True, "fp32", False),
    ],
)
def test_the_trainer_ends_as_an_unbroken_run(lab, torch, device, optimizer, offload, precision, compiled):
    trainer = zero.trainer(lab, updates=24, offload=offload, precision=precision)
    trainer["optimizer"]["name"], trainer["compile"] = optimizer, compiled
    resources = {"gpus": min(2, torch.cuda.device_count())}

    shown, _ = chunked_and_unbroken(lab, (5, 24), trainer=trainer, resources=resources, checkpoints={"every": 4})

    assert (shown["attempts"][0]["contract"]["device"], shown["warnings"]) == (device, [])
    zero.assert_same_run(lab, "chunked", "unbroken")


@pytest.mark.parametrize("kind", ["gpt", "hf"])
def test_the_trainer_resumes_exactly_from_a_background_save_at_a_size_where_kernels_race(lab, device, one, kind):
    """Long rows make attention's backward pass sum in any order, unless it is told not to. A GPU compiles unasked."""
    trainer = zero.trainer(lab, updates=12, offload=False, precision="bf16")
    if kind == "gpt":
        lab.write("corpus.txt", (lab.project / "corpus.txt").read_text() * 40)
        trainer["model"]["gpt"].update(layers=4, width=512, heads=8, context=1024)
    else:
        import transformers

        sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8}
        config = transformers.LlamaConfig(vocab_size=256, max_position_embeddings=1024, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(lab.project / "model")
        rows = ({"tokens": [n * place % 13 for place in range(1000 - 14 * n)]} for n in range(64))
        lab.write("rows.jsonl", "\n".join(map(json.dumps, rows)))
        trainer.update(model={"hf": "model"}, data="rows.jsonl", batch={**trainer["batch"], "pack": True})
    trainer["optimizer"]["lr"] = 3e-4
    lab.campaign(
        trainer=trainer, resources=one, checkpoints={"every": 4}, arms={"chunked": {"until": 6}, "unbroken": {}}
    )
    lab.submit("--duplicate", "the reference")
    shutil.rmtree(lab.wait(arm="chunked")["checkpoints"][-1]["path"])  # the one before it was in the background
    assert "in the background" in lab.events("saved", "chunked")[0]

    lab.cli("amend", "chunked", "--set", "until=12")

    for arm in ("chunked", "unbroken"):
        lab.wait(arm=arm)
    assert [each["first_update"] for each in lab.allocations("chunked") if each["first_update"]] == [1, 5]
    contract = lab.show("chunked")["attempts"][0]["contract"]
    assert (contract["coalesce"], contract["compile"]) == (True, device == "cuda")
    zero.assert_same_run(lab, "chunked", "unbroken")


@pytest.mark.usefixtures("gpu")
def test_the_trainer_refuses_more_ranks_than_gpus(lab):
    lab.campaign(trainer=zero.trainer(lab, updates=4, offload=False), resources={"gpus": 1, "ranks": 2})
    lab.submit()
    assert "A node has 2 ranks, and its GPUs number 1" in lab.wait("failed")["reason"]


@pytest.mark.parametrize(
    ("stage", "offload", "flags"),
    [
        (None, False, ""),
        (None, False, "--bf16 --dataloader_num_workers 2"),
        (None, False, "--fp16"),
        (2, False, "--bf16"),
        (2, True, "--bf16"),
        (2, False, "--fp16"),
        (3, False, "--bf16"),
    ],
)
def test_a_trainer_script_ends_as_it_does_without_us(lab, device, one, stage, offload, flags):
    if device == "cpu" and "--fp16" in flags:
        pytest.skip("fp16 needs a GPU.")
    launcher = hf.TORCHRUN.replace("=2", "=1") if stage else "python3"
    flags += f" --max_steps 22 {hf.zero(lab, stage, offload) if stage else ''}"
    line = hf.command(lab, launcher, flags)
    line = line.replace("--use_cpu ", "") if device == "cuda" else line
    lab.campaign(command=line, resources=one, until=5)
    lab.submit()
    lab.wait()

    lab.cli("amend", "a", "--set", "until=22")

    assert (lab.wait()["warnings"], lab.trained()) == ([], list(range(1, 23)))
    hf.assert_same_run(lab, hf.run_without_us(lab, line))


def own_loop(lab, one, options=""):
    shutil.copy(SCRIPTS / "on_device.py", lab.project)
    return {"command": f"python3 on_device.py {options}", "resources": one, "checkpoints": {"every": 4, "keep": "all"}}


def test_each_background_save_from_the_device_holds_the_state_of_its_own_update(lab, torch, device, one):
    at_once = {"command": "python3 on_device.py --at-once"}

    shown = chunked_and_unbroken(lab, (10, 24), at_once, **own_loop(lab, one))

    assert sum("in the background" in each for each in lab.events("saved", "chunked")) == 5
    for update in range(4, 25, 4):
        states = [torch.load(Path(each["output"], f"checkpoint-{update}/state.pt"), "cpu") for each in shown]
        tensors = [(state["model"], state["optimizer"]["state"], state["generator"]) for state in states]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert shown[0]["warnings"] == []
    first = ArmDirectory(Path(shown[0]["directory"])).history().allocations[0]
    assert ((first.ending.peak_gpu_memory or 0) > 100e6) == (device == "cuda")


@pytest.mark.parametrize(("options", "verdict"), [("", "exact"), ("--forget-the-generator", "inexact")])
@pytest.mark.usefixtures("gpu")
def test_a_rehearsal_sees_whether_the_generator_of_the_gpu_is_restored(lab, one, options, verdict):
    lab.campaign(**own_loop(lab, one, options))
    (report,) = lab.json("submit", lab.file, "--rehearse", expect=None)
    assert (report["verdict"], any("CUDA's" in each for each in report["missing"])) == (verdict, bool(options))


@pytest.mark.usefixtures("gpu")
def test_a_gpu_that_runs_out_of_memory_fails_the_arm_at_once(lab, one):
    lab.campaign(**own_loop(lab, one, "--greedy-at 7"))
    lab.submit()
    assert "A GPU ran out of memory. Update 4 is saved." in lab.wait("failed")["reason"]
    assert len(lab.outcomes()) == 1


@pytest.mark.parametrize(("framework", "flags"), [("lightning", ""), ("accelerate", ""), ("torch", "--scaler")])
def test_a_script_with_nothing_described_ends_as_by_itself_after_a_crash(lab, one, framework, flags):
    lab.campaign(command=(line := loops.command(lab, framework, flags=flags)), resources=one)
    lab.plant("pause-7")
    lab.submit()
    loops.crash_at(lab, 7, saved=4)
    assert (lab.wait()["warnings"], lab.outcomes()) == ([], ["crashed", "finished"])
    assert all("loss" in each["metrics"] for each in lab.json("updates", "a"))
    assert loops.weights(lab) == loops.weights_without_us(lab, line)


def test_the_demo_tells_its_story_on_this_machine(lab):
    assert "The weights are identical." in lab.process("demo", "--folder", lab.folder / "demo").out
