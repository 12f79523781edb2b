"""Races, starts in place and early successors, as `show`, the timeline and `logs` tell of them."""

import re

import pytest
from support import showcase
from support.histories import request

ARM = "/api/v1/campaigns/race/arms/a"


@pytest.fixture
def hand_over(lab, database_url):
    hand_over = showcase.write_race(lab.folder / "runs")
    showcase.load(lab)
    return hand_over


def test_show_says_which_shape_won_how_often_and_at_what_pace(lab, hand_over):
    hand_over()

    shapes = [(each["differs"], each["won"], each["pace"], each["dropped"]) for each in lab.show()["shapes"]]
    assert shapes == [
        ({}, 1, pytest.approx(5), None),
        ({"partition": "h100"}, 1, pytest.approx(2), None),
        ({"gpu_type": "v100", "time": "1h"}, 1, None, "A GPU ran out of memory."),
    ]
    text = lab.cli("show", "a").out
    assert re.findall(r"^(\d) +10\d", text, re.MULTILINE) == [*"345689"]
    assert re.search(r"^8 +105 \(in place\) +partition h100 +time_limit +201-700 +17m +2s ", text, re.MULTILINE)
    assert "Not shown: 3 jobs that never started." in text
    assert "Queued as job 105." in (queued := lab.events("queued"))
    assert len(queued) == len(set(queued))


def test_after_an_amendment_earlier_jobs_differ_from_the_new_resources(lab):
    directory = showcase.write_arm(lab.folder / "runs", "c", "a", [showcase.Job(20), showcase.Job(30, None)], 40)
    showcase.load(lab)
    assert [(each["shape"], each["differs"]) for each in lab.allocations()] == [(0, {})] * 2
    spec = (history := directory.history()).spec
    amended = spec.model_copy(update={"resources": spec.resources.model_copy(update={"partition": "new"})})
    directory.append(history, request("amend", spec=amended))

    assert [(each["shape"], each["differs"]) for each in lab.allocations()] == [(None, {"partition": None})] * 2


def test_a_race_waits_once_a_start_in_place_not_at_all_and_a_standby_from_when_it_was_let(lab, hand_over, api):
    assert lab.show()["queued_seconds"] == pytest.approx(100 + 1000)
    hand_over()

    shown, timeline = lab.show(), api.get(f"{ARM}/timeline").json()
    waited = {each["number"]: round(each["waited"]) for each in lab.allocations() if each["waited"] is not None}
    assert waited == {3: 100, 4: 1001, 5: 1000, 6: 500}
    assert [shown["queued_seconds"], timeline["seconds"]["queued"]] == pytest.approx([1600, 1600])
    assert shown["queued_ahead_seconds"] == pytest.approx(500)
    assert shown["gpu_hours"] == pytest.approx(4 * timeline["allocated"] / 3600, abs=0.01)


def test_logs_do_not_stop_at_a_standby_that_a_start_in_place_has_overtaken(lab, hand_over):
    assert re.findall("from .*", lab.cli("logs", "a").out) == ["from 0 to 0", "from 0 to 220", "from 200 to 700"]
