import pytest

from simulation.run import find_violation, play
from simulation.safeguards import SAFEGUARDS
from simulation.story import Story

SLICE = 125


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(SLICE, 1000, SLICE))])
def test_no_schedule_breaks_a_promise(first):
    results = [play(seed) for seed in range(first, first + SLICE)]
    assert {seed: violations for seed, _, _, violations in results if violations} == {}
    assert {state for _, state, _, _ in results} == {"completed", "cancelled", "failed"}
    assert any(faults["pruned"] for _, _, faults, _ in results)


@pytest.mark.slow
def test_no_schedule_of_moves_breaks_a_promise():
    results = [play(-number) for number in range(1, 61)]
    assert {seed: violations for seed, _, _, violations in results if violations} == {}
    for event in ("moved", "called off", "cut", "outlived its cut", "unreachable"):
        assert any(faults[event] for _, _, faults, _ in results), event


def test_a_schedule_replays_from_its_seed(capsys):
    def steps(seed):
        Story(seed, verbose=True).play()
        return capsys.readouterr().out

    assert steps(29) == steps(29) != steps(30)


@pytest.mark.slow
@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_without_a_safeguard_its_promise_breaks(safeguard):
    assert find_violation(safeguard, schedules=20_000) is not None
