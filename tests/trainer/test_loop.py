"""The built-in trainer on two real ZeRO-2 ranks, without the jobs around it."""

import json
import math
import shutil
import subprocess
import sys
from array import array
from pathlib import Path

import pytest
from support import zero
from support.trainers import CONTEXT, GPT, SECOND_STAGE, UPDATES, curve, describe, lines

from trainonce.saving import seal

# Stage 1 has 7 updates. Stage 2 has 43 samples, so 6 updates an epoch, of which the last has 3 samples.
RESTARTS = {
    "in warm-up": 2,
    "on the stage boundary": 7,
    "in the second stage": 10,
    "at its epoch's end": 13,
    "in its second epoch": 15,
}
DROP_SOME_STATE = """
import sys, torch
for path in sys.argv[1:]:
    shard = torch.load(path, weights_only=False)
    shard["optimizer_state_dict"]["base_optimizer_state"]["state"].popitem()
    torch.save(shard, path)
"""
NOTE_THE_READS = """
import deepspeed, traceback
reads, watching, update = [], [], loop._update
def noting(read):
    return lambda *given: (watching and reads.append(traceback.format_stack()[-2]), read(*given))[1]
for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
    setattr(torch.Tensor, name, noting(getattr(torch.Tensor, name)))
accelerator = deepspeed.get_accelerator()
accelerator.synchronize = noting(accelerator.synchronize)
def watched(*given):
    watching.append(True)
    return update(*given[:-1], watching.clear)
loop._update, train = watched, loop.train
loop.train = lambda *given: (train(*given), print("read back:", reads))
"""
OVERFLOW_ONCE = """
loss = loop._loss
def overflowing(*given):
    value = loss(*given)
    if run.update == 2 and value.requires_grad:
        value.register_hook(lambda slope: slope * float("inf"))
    return value
loop._loss = overflowing
"""


def samples(output):
    """Workers load ahead, so an update may have been loaded twice."""
    return sorted(
        {(when, step, rank, tuple(ids)) for when, step, rank, ids in lines(output / "samples") if when != "validation"}
    )


@pytest.mark.parametrize(
    ("optimizer", "offload", "precision", "schedule", "kind", "restarts"),
    [
        ("adamw", True, "bf16", "cosine", "jsonl", set(RESTARTS.values())),
        ("adamw", False, "fp32", "constant", "txt", {7, 10}),
        ("muon", True, "bf16", "linear", "own", {2, 15}),
        ("muon", False, "fp32", "wsd", "bin", {17}),
    ],
)
def test_chunked_equals_unbroken(train, tmp_path, optimizer, offload, precision, schedule, kind, restarts):
    keys = {"optimizer": {"name": optimizer, "lr": 3e-3, "offload": offload}, "precision": precision}
    keys["schedule"] = {"kind": schedule, "updates": UPDATES, "warmup": 4}
    keys["batch"] = {"micro": 2, "accumulation": 2, "coalesce": kind in ("bin", "txt")}
    unbroken, chunked = tmp_path / "unbroken", tmp_path / "chunked"

    train(describe(tmp_path, kind, **keys), unbroken, UPDATES, tmp_path)
    # What is said to change no weight changes between the chunks.
    for number, stop in enumerate([*sorted(restarts), UPDATES]):
        free = {"workers": number % 2, "activation_checkpointing": kind != "own" and number > 0}
        train(describe(tmp_path, kind, **keys, **free), chunked, stop, tmp_path)

    assert [update for update, _ in curve(chunked)] == list(range(1, UPDATES + 1))
    assert curve(chunked) == curve(unbroken)
    assert samples(chunked) == samples(unbroken)
    assert zero.masters_in(chunked / f"checkpoint-{UPDATES}") == zero.masters_in(unbroken / f"checkpoint-{UPDATES}")
    assert (chunked / "final/model.safetensors").read_bytes() == (unbroken / "final/model.safetensors").read_bytes()
    assert sorted(each for when, *_, ids in samples(chunked) if 8 <= when <= 13 for each in ids) == list(range(43))


@pytest.mark.parametrize(
    ("name", "tolerance", "offload", "coalesce", "pack"),
    [
        ("adamw", 1e-4, False, False, True),
        ("adamw", 1e-4, True, True, True),
        ("adamw", 1e-4, False, True, False),
        ("muon", 1e-2, False, True, False),
        ("muon", 1e-2, True, False, False),
    ],
)
def test_the_loss_agrees_with_a_plain_loop_on_one_process(train, tmp_path, coalesce, offload, pack, name, tolerance):
    import torch

    from trainer.gpt import Gpt
    from trainer.seeding import seed_all

    model = {"gpt": {**GPT["gpt"], "dropout": 0.0}}
    keys = {"optimizer": {"name": name, "lr": 3e-3, "offload": offload}}
    if offload == coalesce:  # as on several GPUs, where a large parameter outgrows the bucket
        keys["deepspeed"] = {"zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 5000}}
    batch = {"micro": 1, "accumulation": 4, "pack": True} if pack else {"micro": 2, "accumulation": 2}
    described = describe(tmp_path, "jsonl", model=model, batch={**batch, "coalesce": coalesce}, **keys)
    train(described, tmp_path / "out", UPDATES, tmp_path)

    seed_all(0, "model")
    gpt = Gpt(**described["model"]["gpt"])
    hidden = {p for p in gpt.blocks.parameters() if p.ndim > 1 and name == "muon"}
    groups = [
        {
            "params": [p for p in gpt.parameters() if (p.ndim > 1) == decays and p not in hidden],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizers = [torch.optim.AdamW(groups, betas=(0.9, 0.95)), *([torch.optim.Muon(list(hidden))] if hidden else [])]
    for update, metrics in curve(tmp_path / "out"):
        records, losses = lines(Path(described["data"][update >= SECOND_STAGE]["path"])), []
        for record in (records[each] for when, *_, ids in samples(tmp_path / "out") if when == update for each in ids):
            tokens = torch.tensor(list((record["prompt"] + record["completion"]).encode()[: CONTEXT + 1]))
            losses.append(
                torch.nn.functional.cross_entropy(gpt(tokens[None, :-1])[0], tokens[1:], reduction="none")[2:]
            )
        gpt.zero_grad()
        (loss := torch.cat(losses).mean()).backward()
        if not hidden:
            assert metrics["grad_norm"] == pytest.approx(
                torch.nn.utils.clip_grad_norm_(gpt.parameters(), 1.0).item(), rel=tolerance
            )
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = metrics["lr"]
            optimizer.step()
        assert metrics["loss"] == pytest.approx(loss.item(), rel=tolerance)
    assert curve(tmp_path / "out")[-1][1]["loss"] < 0.9 * curve(tmp_path / "out")[0][1]["loss"]


def test_validation_changes_no_weight_and_tensorboard_has_one_curve_though_updates_are_redone(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    plain, out = tmp_path / "plain", tmp_path / "out"
    train(describe(tmp_path, validation=None), plain, 12, tmp_path)
    described = describe(tmp_path, tensorboard=True)
    for stop in (9, 11):
        train(described, out, stop, tmp_path)
    shutil.rmtree(out / "checkpoint-11")

    log = train(described, out, 12, tmp_path)

    assert "stage 1: 60 samples; 56 used, and 0 to come in 0 updates" in log
    assert "stage 2: 43 samples; 16 used, and 78 to come in 11 updates" in log
    assert zero.masters_in(out / "checkpoint-12") == zero.masters_in(plain / "checkpoint-12")
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [[each.step for each in events.Scalars(name)] for name in ("loss", "val_loss")] == [
        [*range(1, 13)],
        [4, 8, 12],
    ]
    assert all(events.Scalars(name)[-1].value > 0 for name in ("tokens_per_second", "peak_memory_gb", "grad_norm"))


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_an_optimizer_whose_state_is_missing_never_goes_on_cold(train, forked, tmp_path, name):
    described, checkpoint = describe(tmp_path, optimizer={"name": name}), tmp_path / "out/checkpoint-3"
    train(described, tmp_path / "out", 3, tmp_path)
    subprocess.run([sys.executable, "-c", DROP_SOME_STATE, *checkpoint.glob("*/*optim_states.pt")], check=True)
    old = seal.read_seal(checkpoint)
    seal.write_seal(checkpoint, seal.Seal(3, seal.measure(checkpoint, old.files), old.contract))

    log = train(described, tmp_path / "out", 5, tmp_path, fails=True)

    assert ("state of update 3 was not loaded" in log, len(curve(tmp_path / "out"))) == (True, 3)


def test_records_that_are_cut_to_nothing_are_warned_of_and_refused_if_all_are(train, tmp_path):
    long, short = (json.dumps({"prompt": "x" * length, "completion": "y"}) + "\n" for length in (CONTEXT + 1, 2))
    for name, text in {"half.jsonl": (long + short) * 80, "all.jsonl": long * 160}.items():
        (tmp_path / name).write_text(text)

    warned = train(describe(tmp_path, data="half.jsonl"), tmp_path / "half", 1, tmp_path)
    refused = train(describe(tmp_path, validation="all.jsonl"), tmp_path / "all", 1, tmp_path, fails=True)

    assert "About 50% of the records" in warned
    assert "all.jsonl have nothing to learn in their first 16 tokens" in refused


def test_a_bad_sample_that_is_loaded_ahead_fails_its_own_update_and_not_the_one_before(train, tmp_path):
    (tmp_path / "t.bin").write_bytes(array("H", [1] * CONTEXT * 20 + [999] + [1] * CONTEXT * 160).tobytes())
    described = describe(tmp_path, data={"path": "t.bin", "shuffle": False}, validation=None)

    log = train(described, tmp_path / "out", UPDATES, tmp_path, fails=True)

    assert ("The data has the token 999" in log, len(curve(tmp_path / "out"))) == (True, 2)


def test_an_update_reads_nothing_back_from_the_device_before_its_step(train, tmp_path):
    described = describe(tmp_path, "jsonl", batch={"micro": 2, "accumulation": 2, "coalesce": False})
    assert "read back: []" in train(described, tmp_path / "out", 4, tmp_path, FAULT=NOTE_THE_READS)


def test_an_arm_goes_on_after_a_step_that_deepspeed_has_skipped(train, tmp_path):
    described = describe(tmp_path, precision="bf16")
    train(described, tmp_path / "out", 3, tmp_path, FAULT=OVERFLOW_ONCE)
    train(described, tmp_path / "out", 4, tmp_path)
    assert [metrics["grad_norm"] == math.inf for _, metrics in curve(tmp_path / "out")] == [False, True, False, False]
