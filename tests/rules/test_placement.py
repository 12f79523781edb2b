import pytest

from orchestrator.rules.placement import first_to_start, may_move, much_sooner, wait_ahead

HOUR = 3600


@pytest.mark.parametrize(
    ("starts", "chosen"),
    [
        ({"a": HOUR, "b": 0}, "b"),
        ({"a": 40, "b": 0}, "a"),
        ({"a": None, "b": HOUR}, "b"),
        ({"a": None, "b": None}, "a"),
    ],
)
def test_the_first_to_start_is_taken_and_the_list_breaks_ties(starts, chosen):
    assert first_to_start(starts) == chosen


@pytest.mark.parametrize(
    ("ahead", "starts", "copying", "chosen"),
    [
        (10 * HOUR, {"b": 0}, {"b": 60}, "b"),
        (10 * HOUR, {"b": 0}, {"b": 6 * HOUR}, None),
        (10 * HOUR, {"b": 6 * HOUR}, {"b": 0}, None),
        (10 * HOUR, {"b": 0, "c": HOUR}, {"b": 2 * HOUR, "c": 60}, "c"),
        (10 * HOUR, {"b": None}, {"b": 0}, None),
        (800, {"b": 0}, {"b": 0}, None),
    ],
)
def test_an_arm_moves_only_for_a_start_that_is_much_sooner_with_the_copy(ahead, starts, copying, chosen):
    assert much_sooner(ahead, starts, copying) == chosen


def test_an_arm_that_has_just_arrived_stays():
    assert [may_move(10 * HOUR, since) for since in (None, 600, 2 * HOUR)] == [True, False, True]


def test_with_no_estimate_the_wait_so_far_stands_in():
    assert (wait_ahead(None, HOUR), wait_ahead(60, HOUR)) == (HOUR, 60)
