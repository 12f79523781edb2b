import math

import pytest

from trainonce.chunk.pacing import DEFAULT_SAVE_INTERVAL, Cadence, Pacer, Patience, Stopwatch, Timings


def run(pacer, update_seconds, save_seconds, total=None, block=1):
    """The updates that are saved, and the time at which the chunk ends."""
    now, saved = 0.0, []
    pacer.begin(total, now, block)
    for update in range(1, 10**6):
        now += update_seconds(update)
        verdict = pacer.after_update(update, now)
        if verdict.save:
            now += save_seconds
            pacer.after_save(now - save_seconds, now)
            saved.append(update)
            if verdict.last or pacer.must_stop(now):
                return saved, now
    raise AssertionError("it never stopped")


def limited(seconds, cadence, earlier=None):
    pacer = Pacer(cadence, earlier)
    pacer.deadline = pacer.limit = seconds
    return pacer


def test_it_saves_on_the_cadence_at_first_at_pins_and_at_the_end():
    pacer = Pacer(Cadence(every=10, first=3, pins=(15,), until=25))
    assert run(pacer, lambda _: 1, 0, total=100)[0] == [3, 10, 15, 20, 25]


def test_without_a_cadence_it_saves_by_the_clock():
    assert run(Pacer(Cadence()), lambda _: DEFAULT_SAVE_INTERVAL / 4, 0, total=9)[0] == [4, 8, 9]


@pytest.mark.parametrize(("update", "save"), [(25, 120), (2, 900), (600, 5)])
def test_the_automatic_margin_fits_the_last_save_and_wastes_little(update, save):
    day = 86_400
    _, end = run(limited(day, Cadence(every=round(7000 / update))), lambda _: update, save)
    assert day - 2 * (update + save) - 31 < end < day


def test_the_margin_allows_for_a_slow_evaluation_but_not_for_warm_up():
    pacer = limited(10_000, Cadence(every=10))
    run(pacer, lambda update: {1: 3000, 50: 200}.get(update, 1), 2)
    assert pacer.margin() == 2 * (200 + 2) + 30


def test_a_first_update_that_takes_most_of_the_chunk_is_saved_but_does_not_end_it():
    saved, _ = run(limited(1000, Cadence(every=10**6)), lambda update: 600 if update == 1 else 1, 1)
    assert (saved[0], saved[1] > 300) == (1, True)


def test_the_last_allocations_timings_count_before_any_is_measured():
    assert limited(86_400, Cadence(), Timings(update=25, save=2000)).margin() == 2 * 2025 + 30


@pytest.mark.parametrize("pause", [40, 3000])
def test_one_long_pause_costs_later_jobs_little_and_is_then_forgotten(pause):
    first = limited(60, Cadence(every=10**6))
    run(first, lambda update: pause if update == 5 else 0.1, 0.1)
    second = limited(60, Cadence(every=10**6), first.timings)
    _, end = run(second, lambda _: 0.1, 0.1)

    assert 54 <= end < 60
    assert limited(60, Cadence(), second.timings).margin() == pytest.approx(2 * 0.2 + 3)


def test_one_stalled_save_is_forgotten_by_the_job_after_the_next():
    second = limited(60, Cadence(every=10**6), Timings(0.1, 40))
    _, end = run(second, lambda _: 0.1, 0.1)
    assert (end >= 30, second.timings.save) == (True, pytest.approx(0.1))


def test_a_pause_that_recurs_is_allowed_for_up_to_half_of_the_job():
    for pause, margin in ((100, 2 * 101 + 30), (290, 500)):
        pacer = limited(1000, Cadence(every=1), Timings(pause, 1))
        pacer.updates.add(pause)
        pacer.saves.add(1)
        assert pacer.margin() == margin


def test_an_update_during_which_the_ranks_were_suspended_is_not_timed():
    pacer = Pacer(Cadence())
    for update, now in enumerate((1, 2, 500, 501), 1):
        pacer.held_up() if now == 500 else None
        pacer.after_update(update, now)
    assert pacer.timings.update == 1


def test_a_given_margin_is_kept_to():
    assert run(limited(100, Cadence(every=1000, margin=30)), lambda _: 1, 1)[0] == [70]


def test_a_chunk_that_starts_late_still_trains_one_update():
    assert run(limited(1, Cadence()), lambda _: 5, 1)[0] == [1]


def test_an_automatic_cadence_saves_early_to_learn_the_cost_and_then_follows_young_and_daly():
    pacer = Pacer(Cadence(between_failures=86400))
    pacer.begin(None, 0)
    assert [pacer.after_update(update, now).save for update, now in ((1, 299), (2, 300))] == [False, True]

    pacer.after_save(300, 350)
    assert round(pacer.interval()) == 2889  # sqrt(2 * 50 * 86400) - 50
    assert [pacer.after_update(update, now).save for update, now in ((3, 3200), (4, 3240))] == [False, True]
    pacer.after_save(3240, 3290, stall=0.5)
    pacer.after_save(4000, 4050)
    assert round(pacer.interval()) == 965  # at a cost of 0.5 + 49.5 / 10


def test_saves_and_the_stop_wait_for_the_end_of_a_block_and_the_margin_allows_for_it():
    pacer = Pacer(Cadence(every=10, pins=(15,), until=25))
    assert run(pacer, lambda _: 1, 0, block=4)[0] == [12, 15, 20, 25]

    for margin, latest in ((None, 10_000), (300, 9705)):
        pacer = limited(10_000, Cadence(every=10**6, margin=margin), Timings(50, 5))
        (saved,), end = run(pacer, lambda _: 50, 5, block=16)
        assert (saved % 16, 8800 < end <= latest) == (0, True)


def test_a_block_that_cannot_end_in_time_is_saved_from_inside():
    (saved,), end = run(limited(1000, Cadence(every=10**6)), lambda _: 10, 1, block=500)
    assert (saved > 80, end < 1000) == (True, True)


def test_the_automatic_allowance_follows_slow_updates_and_spares_commands_that_show_no_progress():
    assert Patience().allowance(Timings(1, 5), training=True, shows_progress=True) == 1800
    assert Patience().allowance(Timings(600, 300), training=True, shows_progress=True) == 9000
    assert Patience().allowance(Timings(), training=False, shows_progress=False) == math.inf
    assert Patience(hang_after=math.inf).allowance(Timings(), training=True, shows_progress=True) == math.inf


def test_time_spent_suspended_or_frozen_is_no_hang():
    watch = Stopwatch(0)
    readings = [(0, False), (1, False), (2, True), (3600, False)]
    assert [watch.read("update 1", now, suspended=suspended) for now, suspended in readings] == [0, 1, 1, 3]
    assert watch.read("update 2", 3601, suspended=False) == 0
