import pytest
from support.histories import SPEC, ended, history, request

from orchestrator.rules.failures import between_failures, verdict


def test_failures_that_lose_work_shorten_the_expected_time_between_them():
    def after_an_hour_each(outcome, **fields):
        job = ended(outcome, **fields)
        return between_failures(history(*[{**job, "ending": job["ending"].model_copy(update={"time": 3600})}] * 30))

    assert between_failures(history()) == 7 * 86400
    assert after_an_hour_each("preempted") == pytest.approx(3600, rel=0.05)
    assert after_an_hour_each("preempted", saved_at_stop=True) == after_an_hour_each("time_limit") > 7 * 86400


def crash(error="KeyError: 'label'", line=9, **fields):
    return ended("crashed", log=(f'  File "train.py", line {line}, in step', "    x = batch[key]", error), **fields)


@pytest.mark.parametrize(
    ("second", "fails"),
    [
        (crash(sealed=5), True),
        (crash(sealed=10), False),
        (crash(line=12, sealed=5), False),
        (crash("KeyError: 'text'", sealed=5), False),
    ],
)
def test_the_same_traceback_twice_with_no_progress_fails_the_arm(second, fails):
    assert (verdict(history(crash(sealed=5), ended("unused"), second), {}, 1) is not None) == fails


@pytest.mark.parametrize(
    "job", [crash("RuntimeError: CUDA error: uncorrectable ECC error"), ended("crashed", log=("x",))]
)
def test_what_another_node_may_cure_gets_its_third_job(job):
    assert verdict(history(job, job), {}, 1) is None


def test_a_traceback_does_not_count_against_a_job_after_a_resume_or_an_amendment():
    for between in (request("resume", after=1), request("amend", spec=SPEC)):
        assert verdict(history(crash(), crash(), requests=[between]), {}, 1) is None
