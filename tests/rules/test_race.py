from dataclasses import replace

import pytest
from support.histories import PENDING, RUNNING, UNCONFIRMED, ended, history, of_today, request, seen

from orchestrator.model.reasons import Reason
from orchestrator.model.records import Start
from orchestrator.model.resources import Resources
from orchestrator.rules.chain import Close, Halt, Submit, Withdraw, can_hold_over, ending_of_refusal, next_actions
from orchestrator.rules.race import dropped_shapes, rival_of
from orchestrator.rules.state import state_of

RESOURCES = Resources(gpus=4, alternatives=[{"gpus": 2}, {"qos": "short"}])
SHAPES = RESOURCES.shapes


def racing(*allocations, resources=RESOURCES, **keys):
    """Each is a shape's place, the parts of an allocation, and the jobs that it is behind."""
    parts = (
        {**each, "intent": {"resources": SHAPES[shape], "shape": shape, "behind": tuple(behind)}}
        for shape, each, *behind in allocations
    )
    return of_today(history(*parts, **keys), resources=resources)


def acts(past, jobs=None, now=1.0):
    return [
        (
            type(act),
            act.shape if isinstance(act, Submit) else getattr(act, "allocation", None) and act.allocation.number,
        )
        for act in next_actions(past, jobs or {}, now)
    ]


def too_small(code=Reason.GPU_MEMORY, **fields):
    return ended("out_of_memory", code=code, fatal=True, **fields)


def test_an_alternative_is_what_differs_and_counts_once():
    resources = Resources(
        gpus=4, time="1h", queue_ahead="never", alternatives=[{"gpus": 2}, {"gpus": 4}, {"time": None}]
    )
    assert resources.shapes == [Resources(gpus=4, time="1h"), Resources(gpus=2, time="1h"), Resources(gpus=4)]
    assert Resources.model_validate(resources.model_dump(mode="json")).shapes == resources.shapes


def test_each_shape_gets_one_job_and_the_winner_gets_a_standby_of_each():
    assert acts(racing()) == [(Submit, 0)]
    assert acts(racing((0, PENDING), (2, PENDING))) == [(Submit, 1)]
    assert acts(racing((0, PENDING), (1, PENDING), (2, PENDING))) == []
    assert acts(racing((0, PENDING), (1, RUNNING), (2, PENDING))) == [(Withdraw, 1), (Withdraw, 3)]
    assert acts(racing((1, RUNNING), (0, PENDING, "1"), (1, PENDING, "1"))) == [(Submit, 2)]


def test_an_arm_with_a_job_of_the_first_release_does_not_race():
    past = racing((0, RUNNING), (0, PENDING, "1"))
    old = replace(past.allocations[0], intent=past.allocations[0].intent.model_copy(update={"runtime": None}))
    assert acts(replace(past, allocations=(old, past.allocations[1]))) == []


def test_of_two_that_have_started_the_later_leaves_and_its_scancel_or_its_presence_harms_nothing():
    past = racing((0, RUNNING), (1, RUNNING), *((shape, PENDING, "1") for shape in range(3)))
    assert [rival_of(past, each) for each in past.allocations[:2]] == [None, past.allocations[0]]
    assert acts(past, {"t1": seen("running"), "t2": seen("ending", "cancelled")}) == []
    [close] = next_actions(past, {"t1": seen("running"), "t2": seen("ended", "cancelled")}, 1)
    assert (type(close), close.ending.outcome, close.ending.external) == (Close, "unused", False)
    assert acts(past, {"t1": seen("ending", "cancelled"), "t2": seen("running")}) == [(Halt, None)]


def test_a_cancelled_racer_sits_out_and_the_last_takes_the_arm_with_it():
    gone, past = seen("ended", "cancelled"), racing(*((shape, PENDING) for shape in range(3)))
    [left] = next_actions(past, {"t1": gone, "t2": seen("pending"), "t3": seen("pending")}, 1)
    assert left.ending.code is Reason.RACER_LEFT
    out = {"start": Start(time=0, withdrawn=left.ending), "ending": left.ending}
    assert acts(racing((0, out), (1, PENDING), (2, PENDING))) == []
    assert acts(racing((0, out), (1, RUNNING))) == [(Submit, 0)]
    assert all(act.ending.external for act in next_actions(past, dict.fromkeys(("t1", "t2", "t3"), gone), 1))


def test_a_shape_is_dropped_while_another_remains_and_a_resume_brings_it_back():
    assert acts(racing((0, too_small()))) == [(Submit, 1)]
    assert acts(racing((0, too_small()), (0, PENDING, "1"))) == [(Withdraw, 2)]
    all_three = [(0, too_small()), (2, too_small(Reason.HOST_MEMORY)), (1, too_small())]
    [halt] = next_actions(racing(*all_three), {}, 1)
    assert halt.request.reason.startswith("Every shape has been dropped")
    assert acts(racing(*all_three, requests=[request("fail"), request("resume", after=3)])) == [(Submit, 0)]


def test_amending_a_dropped_shape_away_does_not_fail_the_arm():
    assert acts(racing((1, too_small()), resources=SHAPES[0])) == [(Submit, 0)]


def test_a_refused_shape_races_again_once_it_asks_for_less_time():
    past = racing((0, ended("refused", code=Reason.JOB_REFUSED, fatal=True)))
    shorter = of_today(past, resources=RESOURCES.model_copy(update={"time": 60.0}))
    assert (list(dropped_shapes(past)), list(dropped_shapes(shorter))) == ([0], [])


@pytest.mark.parametrize(("then", "dropped"), [(None, []), (3, [1])])
def test_a_number_of_ranks_that_was_refused_for_want_of_a_checkpoint_is_tried_again_with_one(then, dropped):
    refused = (1, ended("refused", code=Reason.OTHER_RANKS, fatal=True, sealed=then))
    assert list(dropped_shapes(racing(refused))) == [1]
    assert list(dropped_shapes(racing(refused, (0, ended("time_limit", sealed=5))))) == dropped


def test_a_shape_that_is_put_off_holds_up_no_other():
    put_off = {**UNCONFIRMED, "ending": ending_of_refusal(racing(), SHAPES[0], "limit", temporary=True, now=0)}
    assert acts(racing((0, put_off))) == [(Submit, 1)]
    rest = racing((0, put_off), (1, PENDING), (2, PENDING))
    assert (acts(rest), acts(rest, now=60)) == ([], [(Submit, 0)])


def test_the_state_tells_of_a_job_that_can_start():
    jobs = {"t1": seen("pending", reason="PartitionTimeLimit"), "t2": seen("pending", reason="Priority")}
    reason = state_of(racing((0, PENDING), (1, PENDING)), jobs)[1]
    assert reason == "Job 2 is waiting (Priority), in a race with 1 other shape."


def test_a_job_of_a_dropped_shape_is_requeued_only_to_queue_another_and_gives_way_to_that():
    put_off = {"start": Start(time=0, withdrawn=(refusal := ending_of_refusal(racing(), SHAPES[1], "drain", True, 0)))}
    before = [(0, too_small()), (1, {**put_off, "ending": refusal})]
    assert can_hold_over(racing(*before), racing(*before).allocations[0])

    def with_it_requeued(*later):
        past = racing(*before, (0, PENDING), *later)
        held = replace(past.allocations[2], intent=past.allocations[2].intent.model_copy(update={"held_over": True}))
        return replace(past, allocations=(*past.allocations[:2], held, *past.allocations[3:]))

    assert acts(with_it_requeued(), now=1e6) == [(Submit, 1)]
    assert acts(with_it_requeued((1, PENDING)), now=1e6) == [(Withdraw, 3)]
