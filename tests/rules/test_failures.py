import pytest
from support.histories import SPEC, ended, history, request

from orchestrator.model.records import Start, State
from orchestrator.rules import diagnosis
from orchestrator.rules.advice import next_step
from orchestrator.rules.exits import Exit, judge
from orchestrator.rules.failures import between_failures, verdict
from orchestrator.rules.slots import AVOID_FOR, nodes_to_avoid

SHARED_LOG = """\
\x1b[32mepoch 1\x1b[0m
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 9, in step
[rank0]: Traceback (most recent call last):
[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB
[rank0]: torch.distributed.DistBackendError: NCCL error
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
"""


def test_the_decisive_lines_are_the_failed_ranks_and_not_the_aftermath():
    lines = diagnosis.decisive_lines(SHARED_LOG, rank=1)
    assert [line.split()[0] for line in lines] == ["Traceback", "File", "torch.OutOfMemoryError:"]
    assert judge(Exit(clean=False, failure="x", lines=tuple(lines))).outcome == "out_of_memory"


def test_memory_that_ran_out_and_was_recovered_from_is_not_the_cause():
    lines = diagnosis.decisive_lines("RuntimeError: CUDA out of memory\nretrying with less\nKeyError: 'label'\n")
    assert judge(Exit(clean=False, failure="Failed.", lines=tuple(lines))).reason.endswith("KeyError: 'label'")


def test_a_warning_is_no_cause_and_full_shared_memory_is_no_disk():
    assert not judge(Exit(clean=False, lines=("WARNING: CUDA out of memory, skipping a batch",))).fatal
    shared = "RuntimeError: unable to write to file </torch_1_2>: No space left on device (28)"
    assert "resources.memory" in judge(Exit(clean=False, lines=(shared,))).reason


def test_slurms_word_of_a_kill_for_memory_and_a_full_quota_are_recognised():
    killed = "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0."
    assert judge(Exit(clean=False, lines=("update 9", killed))).outcome == "out_of_memory"
    assert "quota is full" in judge(Exit(clean=False, lines=("OSError: [Errno 122] Disk quota exceeded",))).reason


def test_a_node_is_avoided_after_two_failures_until_time_passes_or_the_user_resumes():
    failures = [ended("crashed", failed_node=node) for node in ("n1", "n2", "n1")]
    assert nodes_to_avoid(history(*failures), now=1) == ("n1",)
    assert nodes_to_avoid(history(*failures), now=AVOID_FOR) == ()
    assert nodes_to_avoid(history(*failures, requests=[request("resume", after=3)]), now=1) == ()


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


@pytest.mark.parametrize(("lengths", "asks"), [((3, 3, 3), True), ((3, 3), False), ((3, 40, 3), False)])
def test_a_chain_that_uses_almost_none_of_its_jobs_time_asks_for_attention(lengths, asks):
    def job(seconds):
        ending = ended("time_limit", limit=60, startup_seconds=2)["ending"]
        return {"start": Start(time=1), "ending": ending.model_copy(update={"time": 1 + seconds})}

    step = next_step(history(*map(job, lengths)), State.QUEUED, "Job 4 is waiting.", None)
    assert (step is not None and "under 10% of their time" in step) == asks


def test_a_script_that_was_to_log_its_updates_and_ends_without_any_is_not_complete():
    assert judge(Exit(clean=True, watched=True)).fatal
    assert judge(Exit(clean=True, watched=True, sealed=5, update=5)).outcome == "finished"
