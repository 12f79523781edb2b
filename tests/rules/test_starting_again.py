from dataclasses import replace

import pytest
from support.histories import PENDING, RUNNING, ended, history, of_today, request

from orchestrator.model.reasons import Reason
from orchestrator.model.records import Joined
from orchestrator.model.resources import Resources
from orchestrator.rules.in_place import obstacle, would_start_again
from orchestrator.rules.slots import nodes_to_avoid


def ending(outcome="crashed", **fields):
    return ended(outcome, **fields)["ending"]


def one_job(*allocations):
    past = of_today(history(*allocations))
    first, *later = past.allocations
    same = {"name": first.intent.name, "in_place": True}
    return replace(past, allocations=(first, *(replace(a, intent=a.intent.model_copy(update=same)) for a in later)))


@pytest.mark.parametrize(
    ("end", "again"),
    [
        (ending(), True),
        (ending("hang"), True),
        (ending("preempted"), False),
        (ending(fatal=True), False),
        (ending(code=Reason.EXITED_TOO_SOON), False),
    ],
)
def test_only_a_crash_or_a_hang_that_the_arm_survives_leads_to_another_start(end, again):
    assert would_start_again(of_today(history(RUNNING, PENDING)), 1, end) == again


def test_no_start_follows_the_last_allowed_failure_a_cancel_or_a_join_or_in_an_arm_of_the_first_release():
    assert not would_start_again(of_today(history(ended("lost"), ended("lost"), RUNNING)), 3, ending())
    assert not would_start_again(of_today(history(RUNNING, requests=[request("cancel")])), 1, ending())
    joined = {**RUNNING, "intent": {"joined": Joined(job_id="7", nodes=("n1",))}}
    assert not would_start_again(of_today(history(joined)), 1, ending())
    assert not would_start_again(history(RUNNING), 1, ending())


@pytest.mark.parametrize(
    ("past", "end", "left", "why"),
    [
        (one_job(RUNNING), ending(startup_seconds=100, save_seconds=50), 301, None),
        (one_job(RUNNING), ending(startup_seconds=100, save_seconds=50), 299, "needs about 5m"),
        (one_job(RUNNING), ending(limit=86400), 3600, "needs about 1h12m"),
        (one_job(RUNNING), ending(log=("RuntimeError: CUDA error: uncorrectable ECC error",)), 999, "blames the node"),
        (one_job(ended("crashed", sealed=5), RUNNING), ending(sealed=5), 999, None),
        (one_job(ended("crashed"), RUNNING), ending(sealed=5), 999, None),
        (one_job(ended("crashed"), RUNNING), ending(), 999, "two starts in a row"),
        (of_today(history(ended("crashed"), RUNNING)), ending(), 999, None),
        (of_today(history(ended("crashed", failed_node="n1"), RUNNING)), ending(failed_node="n1"), 999, "two starts"),
        (of_today(history(RUNNING, RUNNING)), ending(), 999, "job 1 has started"),
        (of_today(history(RUNNING), resources=Resources(memory="2G")), ending(), 999, "resources"),
    ],
)
def test_what_leaves_it_to_the_next_job(past, end, left, why):
    found = obstacle(past, len(past.allocations), end, left)
    assert why in found if why else found is None


def test_the_same_traceback_twice_in_one_job_is_tried_once_in_another():
    log = ('  File "train.py", line 3, in <module>', "FileExistsError: /scratch/local/cache")
    crash = ended("crashed", sealed=5, log=log)
    assert would_start_again(one_job(crash, RUNNING), 2, crash["ending"])
    assert "the same way" in obstacle(one_job(crash, RUNNING), 2, crash["ending"], 999)
    assert not would_start_again(of_today(history(crash, RUNNING)), 2, crash["ending"])


def test_a_node_on_which_the_job_has_trained_on_is_not_avoided():
    crashes = [ended("crashed", failed_node="n1", sealed=sealed) for sealed in (2, 4, 4)]
    assert nodes_to_avoid(one_job(*crashes[:2]), now=1) == ()
    assert nodes_to_avoid(one_job(*crashes, RUNNING), now=1) == ()
    assert nodes_to_avoid(one_job(*crashes), now=1) == ("n1",)
