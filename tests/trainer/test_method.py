"""What `auto` comes to for `batch.coalesce` and `compile`, and that an attempt keeps it."""

import json
import shutil

import pytest
from support import zero
from support.releases import Installation
from support.trainers import UPDATES, curve, describe

from trainonce.saving.seal import read_seal

FREE = "from trainer import method; method.free_memory = lambda: {}\n"
AS_ON_A_GPU = "from trainer import method; method.compiles_unasked = lambda device: True\n"
RUN_OUT_OF_MEMORY = """
def run_out(_):
    raise torch.OutOfMemoryError("on purpose")
loss = loop._loss
def doomed(engine, *given):
    if run.rank == 1 and torch.is_grad_enabled():
        engine.module.blocks[0].qkv.weight.register_hook(run_out)
    return loss(engine, *given)
loop._loss = doomed
"""
SAY_THE_MISSES = """
from torch._dynamo.utils import counters
train = loop.train
loop.train = lambda *given: (train(*given), print("missed:", counters["inductor"]["fxgraph_cache_miss"]))
"""


def chosen(output, update):
    contract = read_seal(output / f"checkpoint-{update}").contract
    return contract["coalesce"], contract["compile"]


@pytest.mark.parametrize(("first", "then", "coalesced"), [(1e9, 1e6, True), (1e6, 1e9, False)])
def test_the_first_job_coalesces_if_it_has_room_and_the_later_ones_do_as_it_did(
    train, tmp_path, first, then, coalesced
):
    """The factory's model has buffers, in which trying it must leave no trace."""
    model, batch = {"factory": "trainer:build", "options": {"width": 4000}}, {"micro": 2, "accumulation": 2}
    described, auto, told = describe(tmp_path, "own", model=model), tmp_path / "auto", tmp_path / "told"

    train(described, auto, 2, tmp_path, FAULT=FREE.format(first))
    train(described, auto, 4, tmp_path, FAULT=FREE.format(then))

    train(describe(tmp_path, "own", model=model, batch={**batch, "coalesce": coalesced}), told, 4, tmp_path)
    assert chosen(auto, 4) == (coalesced, False)
    assert zero.masters_in(auto / "checkpoint-4") == zero.masters_in(told / "checkpoint-4")


def test_the_room_that_is_needed_counts_what_the_batch_keeps(train, tmp_path):
    for micro in (1, 400):
        described = describe(tmp_path, batch={"micro": micro, "accumulation": 2}, epochs=100, data="60.txt")
        train(described, tmp_path / str(micro), 1, tmp_path, FAULT=FREE.format(5e6))
    assert [chosen(tmp_path / name, 1)[0] for name in ("1", "400")] == [True, False]


def test_a_file_cannot_change_the_choice_within_an_attempt(lab, forked):
    trainer = zero.trainer(lab, updates=4, offload=False)
    lab.campaign(trainer=trainer, until=2)
    lab.submit()
    assert lab.wait()["attempts"][0]["contract"]["coalesce"] is True

    trainer["batch"]["coalesce"] = False
    lab.campaign(trainer=trainer)

    assert "trainer.batch.coalesce: (not set) -> false" in lab.submit().out
    assert "as it coalesces its gradients, which only a branch can change" in lab.submit("--amend", expect=3).err
    lab.campaign(trainer=trainer, arms={"a": {}, "b": {"from": "a@2"}})
    lab.submit("b")
    assert lab.wait(arm="b")["attempts"][0]["contract"]["coalesce"] is False


def test_one_ranks_error_in_a_backward_pass_is_not_hidden_by_a_reduction(train, tmp_path):
    log = train(describe(tmp_path), tmp_path / "out", 1, tmp_path, fails=True, FAULT=RUN_OUT_OF_MEMORY)
    assert ("coalesce: true" in log, "OutOfMemoryError: on purpose" in log) == (True, True)


def test_an_arm_of_the_first_release_keeps_its_bytes(lab, forked, monkeypatch):
    trainer, arms = zero.trainer(lab, updates=6, offload=False), {"then": {}, "begun": {"until": 3}}
    with monkeypatch.context() as patch:
        Installation(lab, patch).install_first_release()
        lab.plant("cold")
        lab.campaign(trainer=trainer, arms=arms)
        lab.process("submit", lab.file, "--duplicate", "the reference")
        lab.campaign(trainer=trainer, arms={"held": {}})
        lab.process("submit", lab.file, "--duplicate", "the reference", "--hold")
        lab.process("wait", "then", "begun")
        lab.lift("cold")

    lab.campaign(trainer=trainer, arms={"begun": {}})
    lab.cli("submit", lab.file, "--accept", "today's file, and so today's defaults")
    lab.cli("resume", "held")

    for arm in ("begun", "held"):
        assert lab.wait(arm=arm)["attempts"][0]["contract"]["tuned"] is False
        zero.assert_same_run(lab, arm, "then")


def test_a_compiled_arm_resumes_exactly_and_from_its_cache_on_another_node(train, tmp_path):
    """Its records come to two shapes, which a resume meets in another order."""
    sizes = {"vocab_size": 256, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 128, "attn_pdrop": 0.0}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    model = {"hf": "model", "pretrained": False}
    (tmp_path / "r.jsonl").write_text("".join(f'{{"text": "{"lease seal " * (1 + n % 11)}"}}\n' for n in range(160)))
    keys = {"model": model, "data": "r.jsonl", "validation": None, "precision": "bf16", "compile": True}
    unbroken, chunked = tmp_path / "unbroken", tmp_path / "chunked"

    def job(output, stop, **free):
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "node"), "FAULT": SAY_THE_MISSES}
        return train(describe(tmp_path, **keys, **free), output, stop, tmp_path, **variables)

    assert "missed: 0" not in job(chunked, 9)
    for graphs in ("fxgraph", "aotautograd"):  # the C++ libraries stay, which saves this test a minute
        shutil.rmtree(tmp_path / "node" / graphs)
    (chunked / ".compiled/0/damaged.bin").write_bytes(next(chunked.glob(".compiled/1/*.bin")).read_bytes()[:999])
    assert job(chunked, UPDATES, activation_checkpointing=True).count("missed: 0") == 2
    job(unbroken, UPDATES)

    assert (curve(chunked), chosen(chunked, UPDATES)) == (curve(unbroken), (True, True))
    assert zero.masters_in(chunked / f"checkpoint-{UPDATES}") == zero.masters_in(unbroken / f"checkpoint-{UPDATES}")


def test_a_node_with_no_compiler_trains_uncompiled_unless_it_was_told_to_compile(train, tmp_path):
    bare = {"FAULT": AS_ON_A_GPU + "torch._inductor.config.cpp.cxx = ('/none',)", "TORCHINDUCTOR_CACHE_DIR": "cache"}

    log = train(describe(tmp_path), tmp_path / "auto", 2, tmp_path, **bare)
    train(describe(tmp_path, compile=True), tmp_path / "told", 2, tmp_path, fails=True, **bare)

    assert ("The model could not be compiled" in log, chosen(tmp_path / "auto", 2)) == (True, (True, False))


@pytest.mark.frameworks
def test_a_trial_leaves_a_model_that_caches_by_length_as_it_was():
    import torch

    from trainer.method import _trial

    model = torch.nn.BatchNorm1d(2)
    model.longest = 0
    with _trial(model, training=True):
        model(torch.randn(3, 2))
        model.longest = 9
        model.register_buffer("table", torch.zeros(9))
    assert (model.longest, hasattr(model, "table"), model.running_mean.any()) == (0, False, False)
