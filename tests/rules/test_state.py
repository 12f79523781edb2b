import pytest
from support.histories import PENDING, RUNNING, UNCONFIRMED, ended, history

from orchestrator.model.records import Start, State
from orchestrator.rules.failures import verdict
from orchestrator.rules.state import code_of_state, next_step, state_of


@pytest.mark.parametrize(("lengths", "asks"), [((3, 3, 3), True), ((3, 3), False), ((3, 40, 3), False)])
def test_a_chain_that_uses_almost_none_of_its_jobs_time_asks_for_attention(lengths, asks):
    def job(seconds):
        ending = ended("time_limit", limit=60, startup_seconds=2)["ending"]
        return {"start": Start(time=1), "ending": ending.model_copy(update={"time": 1 + seconds})}

    step = next_step(history(*map(job, lengths)), State.QUEUED, "Job 4 is waiting.", None)
    assert (step is not None and "under 10% of their time" in step) == asks


@pytest.mark.parametrize(
    ("code", "step"),
    [
        ("gpu_memory", "Amend resources.gpu_type, then resume."),
        ("disk_full", "Amend checkpoints.keep, then resume."),
        ("mismatch", "Read the log."),
        ("other", "Read the log."),
    ],
)
def test_the_advice_for_a_failure_follows_its_code_whatever_its_words(code, step):
    job = ended("crashed", code=code, fatal=True)
    failed = history(job, requests=[verdict(history(job), {}, 1)])
    assert code_of_state(failed) == code
    assert next_step(failed, *state_of(failed, {}), None).startswith(step)


def test_a_queued_arm_has_a_code_only_while_the_scheduler_has_not_taken_its_job():
    put_off = history({**UNCONFIRMED, "ending": ended("unused", back_off=True)["ending"]})
    codes = [code_of_state(each) for each in (put_off, history(UNCONFIRMED), history(PENDING), history(RUNNING))]
    assert codes == ["job_put_off", "job_unconfirmed", None, None]
    assert "turning jobs away" in next_step(put_off, *state_of(put_off, {}), None)
