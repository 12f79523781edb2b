"""The built-in trainer goes on with another number of real ZeRO-2 ranks."""

import json
import shutil

import pytest
from support.lab import SCRIPTS
from support.ranks import Ranks, distance
from support.trainers import GPT, UPDATES, describe, lines

from orchestrator.checkpoints.inspection import inspect
from trainonce.saving.seal import find_problems

STEADY = {"gpt": {**GPT["gpt"], "dropout": 0.0}}
FINAL = "final/model.safetensors"
ROUND_ROBIN = {"zero_optimization": {"round_robin_gradients": True}}
# What DeepSpeed's own converter does: it takes the parameters to lie in the model's order.
IN_THE_MODELS_ORDER = """
from trainonce.hooks import zero
read = zero._SavedGroup.__init__
zero._SavedGroup.__init__ = lambda self, live, index, shards, shapes: read(
    self, live, index, shards,
    shapes if live.optimizer.param_groups[index]["use_muon"]  # where the size of the momentum would give it away
    else {live.param_names[each]: each.shape for each in live.bit16_groups[index]},
)
"""
ONE_MOMENT_OFF = """
from trainonce.hooks import zero
fill = zero._partition
def faulty(live, saved, rank):
    state = fill(live, saved, rank)
    if rank == 2 and "{0}" in state:
        state["{0}"][[5, 6]] = state["{0}"][[6, 5]]
    return state
zero._partition = faulty
"""


@pytest.fixture
def arm(tmp_path, forker, cpu_adam):
    return lambda name: Ranks(tmp_path / name, forker())


def train(arm, settings, ranks, stop, fault="", **cadence):
    arguments = [SCRIPTS / "noted_trainer.py", json.dumps(settings), arm.output, str(stop)]
    return arm.job(arguments, ranks, {"FAULT": fault}, **cadence)


def samples(arm):
    found = {}
    for when, _, _, ids in lines(arm.output / "samples"):
        found.setdefault(when, []).extend(ids)
    return {when: sorted(ids) for when, ids in found.items()}


@pytest.mark.parametrize(
    ("name", "offload", "precision", "deepspeed", "ranks", "within"),
    [
        ("adamw", False, "fp32", ROUND_ROBIN, (2, 3, 1, 2), 1e-5),
        ("adamw", True, "fp32", {"zero_optimization": {"parameter_alignment": True}}, (4, 1, 3), 1e-5),
        ("adamw", True, "bf16", ROUND_ROBIN, (2, 3), 1e-2),
        ("muon", False, "fp32", ROUND_ROBIN, (2, 3, 1), 1e-5),
        ("muon", True, "fp32", {}, (2, 3, 1), 1e-5),
        ("muon", False, "bf16", {}, (1, 2), 1e-2),
    ],
)
def test_it_ends_where_an_unbroken_run_does(arm, tmp_path, name, offload, precision, deepspeed, ranks, within):
    keys = {"optimizer": {"name": name, "lr": 3e-3, "offload": offload}, "precision": precision}
    settings = describe(tmp_path, "jsonl", model={"gpt": {**STEADY["gpt"], "width": 30}}, deepspeed=deepspeed, **keys)
    unbroken, changed = arm("unbroken"), arm("changed")

    assert train(unbroken, settings, 2, UPDATES) is None
    for count, stop in zip(ranks, (*(5, 10, 15)[: len(ranks) - 1], UPDATES), strict=True):
        assert train(changed, settings, count, stop) is None

    assert distance(unbroken.output / FINAL, changed.output / FINAL) < within
    assert samples(changed) == samples(unbroken)
    for metric in ("loss", "val_loss", "lr", "epoch"):
        assert changed.curve(metric) == pytest.approx(unbroken.curve(metric), rel=10 * within)
    assert len(changed.said("ranks")) == len(ranks) - (ranks[0] == 2)
    assert "every element of" in changed.said("ranks")[-1]
    reports = [inspect(each.path) for each in reversed(changed.checkpoints.find())]
    assert [(each.status, each.world_size) for each in reports] == [("valid", count) for count in ranks]


def test_a_conversion_that_went_wrong_is_refused_and_the_source_is_untouched(arm, tmp_path):
    settings, one = describe(tmp_path, deepspeed=ROUND_ROBIN, optimizer={"name": "muon"}), arm("one")
    train(one, settings, 2, 3)

    for fault, why in {
        IN_THE_MODELS_ORDER: "the master copy of",
        ONE_MOMENT_OFF.format("exp_avg_sq"): "the exp_avg_sq of",
        ONE_MOMENT_OFF.format("momentum_buffer"): "the momentum_buffer of",
    }.items():
        refusal = train(one, settings, 3, 5, fault)
        assert refusal.startswith("The number of ranks cannot change from 2 to 3: ")
        assert why in refusal

    assert (list(one.curve("loss")), one.said("ranks")) == ([1, 2, 3], [])
    assert find_problems(one.output / "checkpoint-3", 3) == []


def test_further_ranks_get_buffers_too_and_the_source_outlasts_keep_1(arm, tmp_path):
    import torch

    settings, one = describe(tmp_path, "own", background_saves=False), arm("one")
    train(one, settings, 2, 3, keep=1)
    one.checkpoints.amend_seal(one.checkpoints.find()[0], {"pinned": False})  # as after a stop for the time limit
    source = shutil.copytree(one.output / "checkpoint-3", tmp_path / "source")
    frozen = "torch.Tensor.lerp_ = lambda *_: None"  # so that the buffers stay as they were loaded
    dies = "run.saving = lambda **_: run.refuse('Planted.')"

    assert train(one, settings, 3, 6, dies, keep=1) == "Planted."
    assert find_problems(one.output / "checkpoint-3", 3) == []
    assert train(one, settings, 3, 6, frozen, keep=1) is None

    assert [each.update for each in one.checkpoints.find()] == [6]
    then, now = (
        [float(torch.load(path)["2.mean"]) for path in sorted(folder.glob("buffers_*"))]
        for folder in (source, one.output / "checkpoint-6")
    )
    assert (now, len(set(then))) == ([*then, then[0]], 2)
