"""An unmodified Trainer script goes on with another number of real ranks."""

import json

import pytest
from support.lab import SCRIPTS
from support.ranks import Ranks, distance

FINAL = "final/model.safetensors"
BEST = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "save_strategy": "steps"}


def zero(stage, **keys):
    sizes = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000, "round_robin_gradients": True}
    batch = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    return {"deepspeed": {**batch, "zero_optimization": {"stage": stage, **sizes}, **keys}}


def train(arm, ranks, options, **cadence):
    options = {"output_dir": str(arm.output), "samples": 32, "num_train_epochs": 3, **options}
    return arm.job([SCRIPTS / "hf_any_ranks.py", json.dumps(options)], ranks, **cadence)


@pytest.mark.parametrize(
    ("release", "options", "ranks"),
    [
        ("torch", {"samples": 28}, (2, 1, 2)),  # an epoch ends with half an update
        ("torch", {"gradient_accumulation_steps": 1, "num_train_epochs": 1.5}, (4, 2)),  # the micro-batch shrinks
        ("older", {"gradient_accumulation_steps": 1, "num_train_epochs": 1.5}, (4, 1)),
        ("torch", zero(2, train_batch_size=8), (2, 4, 1)),
        ("torch", {**zero(1), **BEST, "eval_steps": 2, "save_steps": 2}, (2, 1)),
    ],
)
def test_it_ends_where_an_unbroken_run_does(tmp_path, forker, release, options, ranks):
    unbroken, changed = (Ranks(tmp_path / name, forker(release)) for name in ("unbroken", "changed"))

    assert train(unbroken, 2, options) is None
    for count, stop in zip(ranks, (*(3, 8)[: len(ranks) - 1], None), strict=True):
        assert train(changed, count, options, until=stop) is None

    assert distance(unbroken.output / FINAL, changed.output / FINAL) < 1e-5
    assert list(changed.curve("loss")) == list(range(1, 13))
    for metric in ("loss", "lr"):
        assert changed.curve(metric) == pytest.approx(unbroken.curve(metric), rel=1e-5)
    drawn = [set((arm.output / "drawn").read_text().splitlines()) for arm in (unbroken, changed)]
    assert drawn[0] == drawn[1]
    assert len(changed.said("ranks")) == len(ranks) - (ranks[0] == 2)
    assert "the samples of every update" in changed.said("ranks")[-1]
    assert ("ZeRO shards" in changed.said("ranks")[-1]) == ("deepspeed" in options)
    assert changed.said("warning") == []


def test_an_epochs_last_update_that_would_get_other_samples_is_refused(tmp_path, forker):
    arm = Ranks(tmp_path / "arm", forker())
    train(arm, 2, {"samples": 30}, until=1)

    refusal = train(arm, 1, {"samples": 30})

    assert refusal.startswith("The number of ranks cannot change from 2 to 1: 30 samples leave 6 after")
    assert "an update of 8 with 2 and of 6 with 1" in refusal
    assert list(arm.curve("loss")) == [1]
