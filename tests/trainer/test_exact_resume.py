"""Chunked training on real DeepSpeed ZeRO-2 equals one unbroken run, to the last bit."""

import pytest
from support import zero
from support.waiting import until

pytestmark = pytest.mark.frameworks
SHAPES = pytest.mark.parametrize("shape", [{"ranks": 2}, {"nodes": 2}], ids=["one node", "two nodes"])


def train_unbroken(lab, updates):
    lab.submit("unbroken", "--set", f"until={updates}", "--duplicate", "the reference")
    lab.wait(arm="unbroken")
    assert lab.outcomes("unbroken") == ["finished"]


def train_with_restarts(lab, restarts, last):
    lab.submit("chunked", "--set", f"until={restarts[0]}")
    for stop in [*restarts[1:], last]:
        lab.wait(arm="chunked")
        lab.cli("amend", "chunked", "--set", f"until={stop}")
    lab.wait(arm="chunked")
    firsts = [each["first_update"] for each in lab.allocations("chunked") if each["first_update"]]
    assert firsts == [1, *(restart + 1 for restart in restarts)]


@SHAPES
def test_an_arm_cut_by_its_time_limit_ends_as_an_unbroken_one(lab, slurm, cpu_adam, shape):
    arms = {"chunked": {"resources": {"time": "16s"}}, "unbroken": {}}
    lab.campaign(trainer=zero.trainer(lab, updates=100_000), resources=shape, arms=arms)
    lab.submit("chunked")

    # How far two chunks get depends on the machine, so the end is set once that is known.
    until(lambda: len(lab.outcomes("chunked")) >= 2, "two chunks", timeout=300)
    last = max(lab.checkpoints(arm="chunked")) + 20
    lab.cli("amend", "chunked", "--set", f"until={last}", "--set", "resources.time=10m")
    train_unbroken(lab, lab.wait(arm="chunked")["update"])

    *cut, final = lab.outcomes("chunked")
    assert (len(cut) >= 2, set(cut), final) == (True, {"time_limit"}, "finished")
    assert not any(allocation["redone"] for allocation in lab.allocations("chunked"))
    assert lab.allocations("chunked")[0]["nodes"] == ("n[1-2]" if "nodes" in shape else "n1")
    zero.assert_same_run(lab, "chunked", "unbroken")


@SHAPES
def test_restarts_where_cpu_adam_drifts_and_in_the_second_epoch_are_exact(lab, slurm, cpu_adam, shape):
    lab.campaign(trainer=zero.trainer(lab, updates=40), resources=shape, arms={"chunked": {}, "unbroken": {}})

    train_with_restarts(lab, [2, 5, 13, zero.UPDATES_PER_EPOCH + 5], last=40)
    train_unbroken(lab, 40)

    assert 1 < lab.json("updates", "chunked")[zero.UPDATES_PER_EPOCH + 4]["metrics"]["epoch"] < 2
    zero.assert_same_run(lab, "chunked", "unbroken")
