import math
import random

import pytest

from orchestrator.rules.audit import REPORTS, Audit
from trainonce.chunk.account import Reading

PEAK, TOTAL, WARM = 3e-4, 1200, 60


def cosine(done, floor=0.1):
    return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2


def warmed(rest):
    return lambda n: PEAK * (n / WARM if n <= WARM else rest(n - WARM))


SCHEDULES = {
    "cosine": warmed(lambda n: cosine(n / (TOTAL - WARM))),
    "cosine to zero": warmed(lambda n: cosine(n / (TOTAL - WARM), 0)),
    "linear": warmed(lambda n: 1 - n / (TOTAL - WARM)),
    "constant": warmed(lambda n: 1),
    "inverse root": warmed(lambda n: (WARM / (n + WARM)) ** 0.5),
    "step decay": warmed(lambda n: 0.1 ** (n // 400)),
    "gentle steps": lambda n: PEAK * 0.87 ** (n // 100),
    "cosine with a step": warmed(lambda n: cosine(n / TOTAL) * (0.5 if n > 500 else 1)),
    "warm-up, stable, decay": warmed(lambda n: min(1, (TOTAL - WARM - n) / 100)),
    "warm restarts": warmed(lambda n: cosine(n % 300 / 300, 0)),
    "warm restarts to a floor": lambda n: PEAK * cosine((n - 1) % 300 / 300),
    "restarts to half the peak": lambda n: PEAK * 0.5 ** ((n - 1) // 400) * cosine((n - 1) % 400 / 400, 0),
    "restarts with a warm-up": lambda n: PEAK * min(n % 400 / 40, cosine(max(0, n % 400 - 40) / 360)),
    "sawtooth": lambda n: PEAK * (1 - (n - 1) % 300 / 300),
    "triangles": lambda n: PEAK * (0.1 + abs(n % 200 - 100) / 100),
}


def audit(before, after, cut, every=1, digits=17, redone=0):
    """The findings on a resume at `cut`, each with the number of reports that it took."""

    def row(rate, update):
        return Reading(lr=float(f"{rate(update):.{digits}g}"))

    checking = Audit(cut, {n: row(before, n) for n in range(every, cut + redone + 1, every)})
    updates = range((cut // every + 1) * every, TOTAL + 1, every)[: 2 * REPORTS]
    return [(count, found) for count, n in enumerate(updates, 1) for found in checking.check(n, row(after, n))]


def mismatches(*arguments, **options):
    return [(count, found.message) for count, found in audit(*arguments, **options) if found.severity == "mismatch"]


@pytest.mark.parametrize(("every", "digits"), [(1, 17), (1, 3), (10, 3), (25, 2)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_planned_schedule_passes_wherever_it_is_cut(name, every, digits):
    rate = SCHEDULES[name]
    bends = [n for n in range(2, TOTAL) if abs(rate(n + 1) - 2 * rate(n) + rate(n - 1)) > PEAK / 1000]
    cuts = {*range(1, TOTAL, 37), *(cut for n in bends for cut in range(max(1, n - 6 * every), n + 2 * every, every))}
    assert [(cut, found) for cut in sorted(cuts) if (found := mismatches(rate, rate, cut, every, digits))] == []


@pytest.mark.parametrize("late", range(REPORTS))
def test_a_jump_near_the_end_of_a_cosine_is_no_warm_restart(late):
    rate = SCHEDULES["cosine"]
    [(count, message)] = mismatches(rate, lambda n: rate(n) if n <= 1152 else 2.89e-4, 1152 - late, digits=3)
    assert count == late + 1
    assert "from 3.12e-05 at update 1152 to 2.89e-04 at update 1153" in message


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("cut", [500, 900])
@pytest.mark.parametrize("name", ["cosine", "linear", "constant", "step decay", "inverse root"])
def test_a_scheduler_that_starts_again_is_caught(name, cut, every):
    rate = SCHEDULES[name]
    [(count, _)] = mismatches(rate, lambda n: rate(n - cut), cut, every, digits=3)
    assert count <= 2


@pytest.mark.parametrize("name", ["cosine", "linear", "step decay"])
@pytest.mark.parametrize("wrong", [PEAK, 0.0])
def test_a_rate_that_sticks_at_its_peak_or_at_zero_is_caught(name, wrong):
    assert mismatches(SCHEDULES[name], lambda _: wrong, 900)


def test_an_update_that_is_redone_must_use_the_rate_that_it_had():
    rate = SCHEDULES["constant"]
    assert not mismatches(rate, lambda _: PEAK / 10, 500)
    assert "first trained, it used 3.00e-04" in mismatches(rate, lambda _: PEAK / 10, 500, redone=3)[0][1]


@pytest.mark.parametrize(
    ("every", "first", "skipped"), [(1, 101, False), (1, 102, True), (10, 110, False), (10, 120, True)]
)
def test_the_first_update_is_the_next_that_the_script_would_report(every, first, skipped):
    checking = Audit(100, {n: Reading(loss=1.0) for n in range(every, 101, every)})
    assert [found.severity for found in checking.check(first, Reading(loss=1.0))] == ["mismatch"] * skipped


@pytest.mark.parametrize(("jump", "expected"), [(0.0, []), (1.5, ["warning"])])
def test_a_jump_in_loss_is_one_warning_and_noise_is_none(jump, expected):
    noise = random.Random(0)
    for _ in range(200):
        checking = Audit(50, {n: Reading(noise.gauss(2, 0.1), PEAK) for n in range(1, 51)})
        findings = [
            found for n in range(51, 60) for found in checking.check(n, Reading(noise.gauss(2 + jump, 0.1), PEAK))
        ]
        assert [found.severity for found in findings] == expected
        assert checking.summary().startswith("Boundary check passed: update 51 followed checkpoint 50")


def severities(checking, *updates):
    found = [each for update in updates for each in checking.check(update, Reading(loss=1.0))]
    return [each.severity for each in (*found, *checking.conclude())]


@pytest.mark.parametrize(
    "reports", [(1, 2, 3), (250, 500, 750), (1, 11, 21), (6, 7, 8), (40, 75, 120), (500,), (1, 500, 1000)], ids=str
)
def test_a_fresh_start_may_report_as_seldom_as_it_likes(reports):
    assert severities(Audit(0, {}), *reports) == []


@pytest.mark.parametrize("reports", [(211, 212, 213), (211, 212), (11, 12, 13), (220, 230, 240)], ids=str)
@pytest.mark.parametrize("began", [0, 3])
def test_a_first_update_that_does_not_follow_from_where_the_job_began_is_a_mismatch(reports, began):
    assert severities(Audit(began, {}), *reports) == ["mismatch"]


def test_a_single_report_is_held_against_how_often_an_earlier_job_reported():
    assert severities(Audit(0, dict.fromkeys(range(1, 128), Reading())), 211) == ["mismatch"]


def test_the_rate_may_jump_once_where_a_finished_run_was_lengthened():
    curve = {n: Reading(lr=SCHEDULES["linear"](n)) for n in range(1, TOTAL + 1)}
    for lengthened, expected in ((True, ["warning"]), (False, ["mismatch"])):
        checking = Audit(TOTAL, curve, lengthened=lengthened)
        findings = [
            found for n in range(1, 6) for found in checking.check(TOTAL + n, Reading(lr=PEAK * (0.43 - n / 1e4)))
        ]
        assert [found.severity for found in findings] == expected
