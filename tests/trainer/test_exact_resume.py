"""Chunked training on real DeepSpeed ZeRO-2 equals one unbroken run, to the last bit."""

from support import zero


def test_an_arm_on_two_nodes_that_is_cut_and_restarted_ends_as_an_unbroken_one(lab, slurm, forked, cpu_adam):
    """CPU Adam drifts only at some restarts, so there are several. The last one is in the second epoch."""
    in_the_second_epoch = zero.UPDATES_PER_EPOCH + 5
    chunked = {"resources": {"nodes": 2, "time": "1s"}, "stop": {"margin": "1s"}, "until": 2}
    arms = {"chunked": chunked, "unbroken": {"resources": {"ranks": 2}}}
    lab.campaign(trainer=zero.trainer(lab, updates=40), arms=arms)
    lab.submit("--duplicate", "the reference")
    for stop in (5, 13, in_the_second_epoch, 40):
        lab.wait(arm="chunked")
        lab.cli("amend", "chunked", "--set", f"until={stop}", "--set", "resources.time=10m")
    for arm in arms:
        lab.wait(arm=arm)

    jobs = [each for each in lab.allocations("chunked") if each["first_update"]]
    assert [each["first_update"] for each in jobs] == [1, 2, 3, 6, 14, in_the_second_epoch + 1]
    assert {(each["nodes"], each["redone"]) for each in jobs} == {("n[1-2]", 0)}
    assert (lab.outcomes("chunked"), lab.outcomes("unbroken")) == (["time_limit", *["finished"] * 5], ["finished"])
    assert 1 < lab.json("updates", "chunked")[in_the_second_epoch - 1]["metrics"]["epoch"] < 2
    zero.assert_same_run(lab, "chunked", "unbroken")


def test_a_cooldown_ends_as_one_unbroken_run_with_its_schedule(lab, forked):
    trainer = zero.trainer(lab, updates=20, offload=False)
    trainer["schedule"]["kind"] = "constant"
    cooling = {"trainer": {"schedule": {"kind": "wsd", "updates": 12, "decay": 4}}}
    lab.campaign(trainer=trainer, arms={"a": {}, "cooldown": {**cooling, "from": "a@8"}, "unbroken": cooling})
    lab.submit()

    shown = [lab.wait(arm=arm) for arm in ("a", "cooldown", "unbroken")]

    assert ([each["warnings"] for each in shown], lab.allocations("cooldown")[0]["first_update"]) == ([[], [], []], 9)
    assert zero.masters(lab, "cooldown") == zero.masters(lab, "unbroken")


def test_a_rollback_that_skips_batches_trains_on_those_that_follow_them(lab, forked):
    trainer = zero.trainer(lab, updates=8, offload=False)
    trainer["model"]["gpt"]["dropout"], trainer["optimizer"]["lr"] = 0, 1e-12  # so a loss tells its batch
    lab.campaign(trainer=trainer, checkpoints={"every": 4, "keep": "all"})
    lab.submit()
    lab.wait()
    before = [each["metrics"]["loss"] for each in lab.json("updates", "a")]

    lab.cli("rollback", "a", "--to", 4, "--skip", "6-7")

    assert lab.wait()["warnings"] == []
    after = [each["metrics"]["loss"] for each in lab.json("updates", "a")]
    assert (after[:6], len(set(after + before))) == ([*before[:5], before[7]], 10)
