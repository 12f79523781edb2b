"""An unmodified Lightning script goes on with another number of real ranks."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from support.lab import SCRIPTS
from support.ranks import Ranks, distance

from trainonce.hooks import BRIEFING_VARIABLE
from trainonce.hooks.briefing import Briefing
from trainonce.hooks.lightning.dealing import Deal, Layout
from trainonce.rescaling import split

FINAL = "final.safetensors"
WHOLE = {"accumulate_grad_batches": 1}


def train(arm, ranks, options, **cadence):
    brief = Briefing(str(arm.output), str(arm.output / "work"), True, None, None, False, "", False, False)
    variables = {BRIEFING_VARIABLE: brief.as_text(), "RANKS_TO_USE": str(ranks)}
    arguments = [SCRIPTS / "lightning_any_ranks.py", json.dumps({"output": str(arm.output), **options})]
    return arm.job(arguments, ranks, variables, **cadence)


def noted(arm, name):
    return [json.loads(line) for line in (arm.output / name).read_text().splitlines()]


def samples_by_update(arm):
    found = defaultdict(set)
    for update, places in noted(arm, "drawn"):
        found[update].update(places)
    return found


@pytest.mark.parametrize(
    ("release", "options", "written", "jobs"),
    [
        ("torch", {"trainer": {"val_check_interval": 4}}, 2, {3: 2, 6: 4, 8: 1, None: 2}),
        ("torch", {"samples": 27, "loader": {"num_workers": 1}}, 2, {2: 1, 5: 4, None: 1}),  # padding, a short batch
        ("older", {"samples": 29, "loader": {"batch_size": 4}, "trainer": WHOLE}, 2, {3: 2, None: 4}),
        ("torch", {"samples": 15}, 1, {3: 1, 9: 2, None: 1}),  # one device has a shuffle of its own
        ("older", {"trainer": {"limit_train_batches": 7, "val_check_interval": 0.6}}, 1, {5: 2, None: 1}),
    ],
)
def test_it_ends_where_an_unbroken_run_does(tmp_path, forker, release, options, written, jobs):
    unbroken, changed = (Ranks(tmp_path / name, forker(release), written) for name in ("unbroken", "changed"))

    assert train(unbroken, written, options) is None
    for until, ranks in jobs.items():
        assert train(changed, ranks, options, until=until) is None

    assert distance(unbroken.output / FINAL, changed.output / FINAL) < 1e-5
    assert samples_by_update(changed) == samples_by_update(unbroken)
    assert (changed.curve("lr"), changed.curve("epoch")) == (unbroken.curve("lr"), unbroken.curve("epoch"))
    assert noted(changed, "validated") == noted(unbroken, "validated")
    assert "every parameter and moment" in changed.said("ranks")[-1]
    assert changed.said("warning") == []
    if "val_check_interval" in options.get("trainer", {}) and written == 2:  # no pass is made only to keep in step
        assert noted(changed, "counted") == [[32, 32]] * 3


@pytest.mark.parametrize(
    ("options", "written", "said"),
    [
        ({"summed": True, "trainer": WHOLE}, 1, "the loss is no mean over samples"),
        (
            {"layer": "norm", "loader": {"batch_size": 4}, "trainer": WHOLE},
            1,
            "statistics from 2 samples in place of 4",
        ),
        ({"layer": "dropout"}, 1, "later epochs would get another order"),
        ({"loader": {"shuffle": False, "sampler": [3, 1, 2, 0] * 8}}, 1, "the script's own list"),
        ({"tampers": True}, 1, "the optimizer's state differs"),
        ({"own_seeds": 1}, 2, "different seeds"),
    ],
)
def test_what_would_train_otherwise_is_refused_before_an_update_counts(tmp_path, forker, options, written, said):
    arm, other = Ranks(tmp_path / "arm", forker(), written), 3 - written
    train(arm, written, options, until=1)

    refusal = train(arm, other, options)

    assert refusal.startswith(f"The number of ranks cannot change from {written} to {other}: ")
    assert (said in refusal, list(arm.curve("lr"))) == (True, [1]), refusal


def test_an_amended_arm_and_the_branch_that_waited_for_it_end_as_an_unbroken_run(lab, forked, forker):
    """Lightning starts its own ranks. The branch keeps two, and its origin is saved by one."""
    lab.write("train.py", (SCRIPTS / "lightning_any_ranks.py").read_text())
    lab.campaign(
        command=["python3", "train.py", '{"output": "{{output}}", "samples": 29}'],
        env={"RANKS_TO_USE": "{{ranks}}"},
        resources={"ranks": 2},
        arms={"a": {"until": 12}, "b": {"from": "a@6"}},
    )
    lab.submit("--hold")
    lab.cli("amend", "a", "--set", "until=3")
    lab.cli("resume", "a")
    lab.wait()
    lab.cli("amend", "a", "--set", "resources.ranks=1", "--set", "until=12", "--accept", "one is free")
    lab.wait()
    lab.cli("resume", "b")
    lab.wait(arm="b")

    unbroken = Ranks(lab.folder / "unbroken", forker())
    train(unbroken, 2, {"samples": 29})
    for arm, change in {"a": "from 2 to 1", "b": "from 1 to 2"}.items():
        shown = lab.show(arm)
        assert distance(unbroken.output / FINAL, Path(shown["output"], FINAL)) < 1e-5
        assert (change in lab.events("ranks", arm)[0], shown["warnings"]) == (True, [])


@pytest.mark.frameworks
def test_every_sample_keeps_its_weight_in_every_update():
    """Beside torch's own samplers. Lightning divides each micro-batch's mean by the accumulation."""
    from torch.utils import data

    checked = 0
    for first in (Layout(r, m, a, True) for r in (1, 2, 3) for m in (1, 4, 6) for a in (1, 2)):
        for samples, drop in ((n, drop) for n in range(20, 45) for drop in (False, True)):
            shards = (
                data.DistributedSampler(range(samples), first.ranks, k, shuffle=False) for k in range(first.ranks)
            )
            batches = [list(data.BatchSampler(shard, first.micro, drop)) for shard in shards]
            wanted = Counter()
            for number, batch in (pair for each in batches for pair in enumerate(each)):
                for place in batch:
                    wanted[number // first.accumulation, place] += first.micro / len(batch) / first.global_batch
            for ranks in (n for n in (1, 2, 3, 4, 8) if first.global_batch % n == 0):
                now = Layout(ranks, *split(first.global_batch, ranks, first.micro), True)
                deal, given = Deal(first, now, samples, len(batches[0])), Counter()
                for update in range(deal.updates):
                    for piece in deal.pieces(update):
                        for place in piece.places:
                            given[update, place] += piece.weight * now.micro / len(piece.places) / now.global_batch
                assert given == pytest.approx(wanted)
                assert deal.fits or first.micro % now.micro
                checked += 1
    assert checked > 2000
