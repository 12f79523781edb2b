import pytest

from orchestrator.model.records import Outcome
from orchestrator.rules import diagnosis
from orchestrator.rules.exits import Exit, judge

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
    judged = judge(Exit(clean=False, failure="x", lines=tuple(lines)))
    assert (judged.outcome, judged.fatal, "resources.gpu_type=" in judged.reason) == ("out_of_memory", True, True)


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


@pytest.mark.parametrize(
    ("end", "outcome", "fatal"),
    [
        (Exit(clean=True, begun=True, update=9, sealed=9, last=9), "finished", False),
        (Exit(clean=True), "finished", False),
        (Exit(clean=True, begun=True, update=9, sealed=9, last=9, cause=Outcome.CANCELLED), "finished", False),
        (Exit(clean=True, begun=True, update=9, sealed=5, last=9), "crashed", True),
        (Exit(clean=True, begun=True, update=5, sealed=5, last=9), "crashed", True),
        (Exit(clean=True, last=9), "crashed", True),
        (Exit(clean=True, begun=True, update=5, sealed=5, stopped=True, cause=Outcome.TIME_LIMIT), "time_limit", False),
        (Exit(clean=False, begun=True, update=9, sealed=9, last=9, failure="export failed"), "crashed", False),
        (Exit(clean=False, failure="killed", cause=Outcome.PREEMPTED), "preempted", False),
        (Exit(clean=False, failure="killed", cause=Outcome.OUT_OF_MEMORY), "out_of_memory", True),
        (Exit(clean=False, failure="raised", refusal="batch changed"), "refused", True),
    ],
)
def test_what_an_exit_means(end, outcome, fatal):
    assert (judge(end).outcome, judge(end).fatal) == (outcome, fatal)


def test_a_script_that_was_to_log_its_updates_and_ends_without_any_is_not_complete():
    assert judge(Exit(clean=True, watched=True)).fatal
    assert judge(Exit(clean=True, watched=True, sealed=5, update=5)).outcome == "finished"
