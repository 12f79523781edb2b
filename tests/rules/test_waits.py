from dataclasses import replace

import pytest
from support.histories import PENDING, RUNNING, ended, history, of_today

from orchestrator.model.records import Start
from orchestrator.model.resources import Resources
from orchestrator.rules.chain import Withdraw, next_actions
from orchestrator.rules.waits import lead, may_wait_ahead, recent_waits

HOUR, DAY = 3600.0, 86400.0


def job(start, end, *behind, **intent):
    ending = ended("time_limit", sealed=int(end))["ending"].model_copy(update={"time": end})
    return {"start": Start(time=start), "ending": ending, "intent": {"behind": behind, **intent}}


def test_a_wait_begins_when_the_job_ahead_has_ended_or_has_let_it_begin():
    past = history(job(10, 100), job(130, 200, "1"), job(200, 300, in_place=True), job(320, 400, "3"))
    assert recent_waits(past) == [10, 30, 20]
    early = replace(past.allocations[3], ahead_since=250)
    assert recent_waits(replace(past, allocations=(*past.allocations[:3], early))) == [10, 30, 70]


@pytest.mark.parametrize(
    ("setting", "waited", "to_make_way", "expected"),
    [
        ("auto", 4 * HOUR, 0, 5 * HOUR),
        ("auto", 3 * DAY, 0, DAY / 2),
        ("auto", 60, 0, 0),
        ("auto", 4 * HOUR, 2 * HOUR, 0),
        ("never", 4 * HOUR, 0, 0),
        ("2h", 0, 2 * HOUR, 2 * HOUR),
        ("20h", 0, 0, DAY / 2),
    ],
)
def test_the_lead_is_about_the_last_wait_and_at_most_half_a_job(setting, waited, to_make_way, expected):
    past = of_today(history({"start": Start(time=waited)}), resources=Resources(queue_ahead=setting))
    assert lead(past, DAY, to_make_way) == expected


def test_only_a_job_that_runs_alone_lets_its_standby_wait_and_none_of_the_first_release():
    standby = {**PENDING, "intent": {"behind": ("1",)}}
    assert [each.number for each in may_wait_ahead(of_today(history(RUNNING, standby)), 1)] == [2]
    assert may_wait_ahead(history(RUNNING, standby), 1) == []
    assert may_wait_ahead(of_today(history(RUNNING, RUNNING, standby)), 1) == []


def test_a_standby_that_has_begun_its_wait_is_not_replaced_by_a_shorter_one():
    day = {"resources": Resources(time="24h")}
    first = {**ended("time_limit", sealed=99, pace=1.0), "intent": day}
    past = of_today(history(first, {"intent": {**day, "behind": ("1",)}}), **day)
    assert [type(act) for act in next_actions(past, {}, 1)] == [Withdraw]
    waiting = replace(past.allocations[1], ahead_since=0.0)
    assert next_actions(replace(past, allocations=(past.allocations[0], waiting)), {}, 1) == []
