"""A job's audit gets a thinned curve, and comes to the same findings as with the whole one."""

import json
import math

import pytest
from support import showcase

from orchestrator.armdir.curve import read_curve, thinned
from orchestrator.rules.audit import REPORTS, Audit
from trainonce.chunk.account import Reading
from trainonce.saving.checkpoints import Choice
from trainonce.saving.pattern import Found

PEAK, TOTAL, WARM = 3e-4, 12_000, 100


def cosine(done):
    return (1 + math.cos(math.pi * done)) / 2


SHAPES = {
    "cosine": lambda n: 0.1 + 0.9 * cosine(n / TOTAL),
    "inverse root": lambda n: (WARM / (n + WARM)) ** 0.5,
    "staircase": lambda n: 0.5 ** (n // 1500),
    "stable, then a decay": lambda n: min(1, (TOTAL - n) / 2000),
    "long restarts": lambda n: cosine(n % 3000 / 3000),
    "short restarts": lambda n: cosine(n % 150 / 150),
    "restarts to half the peak": lambda n: 0.5 ** (n // 3000) * (1 - n % 3000 / 3000),
}


def findings(curve, cut, rate, every):
    audit = Audit(cut, curve)
    return [found for n in range(1, REPORTS + 1) for found in audit.check(cut + n * every, rate(cut + n * every))]


@pytest.mark.parametrize(("every", "digits"), [(1, 17), (10, 2)])
@pytest.mark.parametrize("shape", SHAPES)
def test_thinning_at_every_chunk_changes_no_finding(shape, every, digits):
    def planned(n, factor=1):
        return Reading(1.0, float(f"{factor * PEAK * (n / WARM if n <= WARM else SHAPES[shape](n - WARM)):.{digits}g}"))

    whole, thin, severities = {}, {}, set()
    for cut in (1000, 3090, 3100, 4600, 6090, 7000, 9090, 11_000):
        chunk = {n: planned(n) for n in range(max(whole, default=0) + every, cut + 1, every)}
        whole, thin = whole | chunk, thinned(thin | chunk, cut)
        for rate in (
            planned,
            lambda n, cut=cut: planned(n - cut),
            lambda _: planned(WARM),
            lambda n: planned(n, 0.62),
            lambda _: planned(WARM, 3),
        ):
            expected = findings(whole, cut, rate, every)
            assert findings(thin, cut, rate, every) == expected
            severities |= {found.severity for found in expected}

    assert "mismatch" in severities
    assert len(thin) < len(whole) * (0.15 if every == 1 else 0.7)


def test_what_is_kept_hardly_grows_with_the_run():
    sizes = [len(thinned({n: Reading(1.0, 1 / n) for n in range(1, last + 1)}, last)) for last in (5000, 50_000)]
    assert sizes[1] < 1.6 * sizes[0] < 1000


@pytest.fixture
def arm(tmp_path):
    """Three jobs of 1,000 updates, of which the last saved only 2,500, and each left the curve that it began with."""
    jobs = [showcase.Job(1000), showcase.Job(2000), showcase.Job(3000, "crashed", saved=2500), showcase.Job(2500, None)]
    directory = showcase.write_arm(tmp_path, "c", "a", jobs, metrics=lambda n: {"loss": 1 / n, "lr": 1 / n})
    history = directory.history()
    for number, update in ((2, 1000), (3, 2000)):
        then = type(history)(history.arm, (), history.allocations[: number - 1])
        read_curve(directory, then, number, resuming(update))
    return directory


def resuming(update):
    return Choice(Found(update=update, path=showcase.__file__, name=f"checkpoint-{update}"))


def around(directory, update):
    curve = read_curve(directory, directory.history(), 4, resuming(update))
    return [curve.get(n) for n in (1, *range(update - 50, update + 6))]


def whole_around(update):
    return [Reading(1 / n, 1 / n) for n in (1, *range(update - 50, update + 6))]


def test_a_job_reads_no_journal_before_the_last_one(arm):
    for number in (1, 2):
        arm.allocation(number).journal.unlink()
    assert around(arm, 2500) == whole_around(2500)


@pytest.mark.parametrize("update", [500, 1500])
def test_after_a_fallback_the_curve_is_whole_around_the_older_checkpoint(arm, update):
    assert around(arm, update) == whole_around(update)


@pytest.mark.parametrize("damage", ["", "{", json.dumps({"format": 1, "until": 2000, "rows": [[1]]})])
def test_a_damaged_short_cut_is_not_taken(arm, damage):
    arm.allocation(3).curve.write_text(damage)
    assert around(arm, 2500) == whole_around(2500)
