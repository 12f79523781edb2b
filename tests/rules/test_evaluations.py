"""Which checkpoints are due, how far an evaluation is, and which checkpoint is the best."""

from dataclasses import replace

import pytest
from support.histories import PENDING, RUNNING, SPEC, ended, history, request

from orchestrator.model.arm import Evaluate
from orchestrator.model.evaluation import Evaluation
from orchestrator.model.reasons import Reason
from orchestrator.model.records import Due, Evaluated, Saved
from orchestrator.model.script import Best
from orchestrator.rules.evaluations import best_of, due, is_unsettled, may_run, status_of, wants_a_job
from orchestrator.rules.failures import MIN_PREEMPTIONS

RESULT = Evaluated(metrics={"accuracy": 1.0}, time=0, job_id="1", gpu_seconds=0)
GONE = {**RUNNING, "ending": ended("crashed")["ending"].model_copy(update={"code": Reason.NOTHING_TO_EVALUATE})}
ROLLBACK = request("rollback", to=15, after=1)


def arm(*allocations, every=10, requests=()):
    plain = history(*allocations, requests=requests)
    spec = SPEC.model_copy(update={"evaluate": Evaluate(command="grade", every=every)})
    return replace(plain, arm=plain.arm.model_copy(update={"spec": spec}))


def saved(update, seal="first"):
    return Saved(update=update, path=f"checkpoint-{update}", seal=seal)


def evaluation(*allocations, update=20, requests=(), result=None):
    own, asked = arm(*allocations, requests=requests), Due(checkpoint=saved(update), time=0, requests=0)
    return Evaluation(own.arm, own.requests, own.allocations, number=1, due=asked, result=result)


def updates_due(of, updates, evaluations=()):
    return [each.update for each in due(of, [*map(saved, updates)], evaluations)]


def test_each_multiple_is_due_once_oldest_first():
    assert updates_due(arm(), [30, 5, 10, 15, 20]) == [10, 20, 30]
    assert updates_due(arm(), [10, 20, 25], [evaluation(update=10), evaluation(ended("crashed"))]) == []
    assert updates_due(history(), [10, 20]) == []


def test_the_first_save_after_a_missing_multiple_stands_in_for_it():
    assert updates_due(arm(), [7, 14, 18, 21, 28]) == [14, 21]
    assert updates_due(arm(), [18, 21], [evaluation(update=14)]) == [21]


@pytest.mark.parametrize(("every", "updates"), [(None, [100]), (30, [90, 100])])
def test_the_last_update_is_due_once_the_arm_is_complete(every, updates):
    assert updates_due(arm(ended("finished", sealed=100, until=100), every=every), [90, 95, 100]) == updates
    assert updates_due(arm(RUNNING, every=every), [90, 95, 100]) == updates[:-1]


def test_a_checkpoint_that_was_saved_again_is_due_again():
    assert due(arm(), [saved(20, "second")], [evaluation(result=RESULT)]) == [saved(20, "second")]


def test_after_a_rollback_only_what_was_set_aside_is_due_again():
    earlier = [evaluation(update=update, requests=[ROLLBACK], result=RESULT) for update in (10, 20)]
    assert updates_due(arm(requests=[ROLLBACK]), [10, 20], earlier) == [20]


def test_a_checkpoint_that_jobs_do_not_find_is_tried_three_times():
    assert [updates_due(arm(), [20], [evaluation(GONE)] * tries) for tries in (1, 2, 3)] == [[20], [20], []]


STATES = {
    "new": (evaluation(), "queued"),
    "waiting": (evaluation(PENDING), "queued"),
    "running": (evaluation(RUNNING, PENDING), "running"),
    "done": (evaluation(ended("finished"), result=RESULT), "completed"),
    "done, and then its node was lost": (evaluation(ended("node_failure"), result=RESULT), "completed"),
    "crashed": (evaluation(ended("crashed")), "failed"),
    "crashed and resumed": (evaluation(ended("crashed"), requests=[request("resume")]), "queued"),
    "preempted": (evaluation(*[ended("preempted")] * (MIN_PREEMPTIONS - 1)), "queued"),
    "always preempted": (evaluation(*[ended("preempted")] * MIN_PREEMPTIONS), "failed"),
    "on two bad nodes": (evaluation(*[ended("node_failure")] * 2), "queued"),
    "on three": (evaluation(*[ended("node_failure")] * 3), "failed"),
    "its job cancelled": (evaluation(ended("cancelled")), "cancelled"),
    "its checkpoint gone": (evaluation(GONE), "cancelled"),
    "its arm cancelled": (evaluation(requests=[request("cancel")]), "cancelled"),
    "its arm failed": (evaluation(requests=[request("fail")]), "queued"),
    "its arm out of budget": (evaluation(requests=[request("cancel", hold=True)]), "held"),
    "rolled back past": (evaluation(requests=[ROLLBACK]), "cancelled"),
    "rolled back to later": (evaluation(update=10, requests=[ROLLBACK]), "queued"),
    "no longer wanted": (evaluation(requests=[request("amend", spec=SPEC)]), "cancelled"),
}


@pytest.mark.parametrize(("one", "state"), STATES.values(), ids=STATES)
def test_the_state_of_an_evaluation_and_whether_it_wants_a_job(one, state):
    assert (status_of(one).state, wants_a_job(one)) == (state, state in ("queued", "running"))


def test_a_standby_runs_only_if_the_job_before_it_was_lost():
    before = (RUNNING, ended("crashed"), ended("preempted"))
    assert [may_run(evaluation(each, RUNNING), 2) for each in before] == [False, False, True]
    assert not may_run(evaluation(ended("finished"), RUNNING, result=RESULT), 2)


def test_an_evaluation_is_unsettled_until_its_standby_has_gone():
    standbys = (PENDING, ended("unused"))
    assert [is_unsettled(evaluation(ended("finished"), each, result=RESULT)) for each in standbys] == [True, False]


def test_the_best_is_the_first_of_equals_and_never_one_that_is_not_finite():
    values = {40: 1.0, 10: "NaN", 20: 1.0, 30: 2, 50: None, 60: "Infinity"}
    lowest, highest = (Best(metric="m", mode=mode) for mode in ("min", "max"))
    assert (best_of(lowest, values), best_of(highest, values), best_of(lowest, {10: "NaN"})) == (20, 30, None)
