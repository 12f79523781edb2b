import pytest

from orchestrator.model.reasons import Reason
from orchestrator.model.records import Ending, FailRequest

# As the first release wrote them. They stay as they are when a reason is reworded.
STORED = {
    "Finished at update 8. The script stopped itself, short of its 9 updates.": "finished",
    "The command finished.": "command_finished",
    "Saved update 4 and stopped for the time limit.": "saved_and_stopped",
    "Was stopped for a preemption, at update 5. Update 4 is saved.": "stopped_unsaved",
    "Was stopped on request, without waiting for a save.": "evicted",
    "The command exited with status 0 after update 3, short of update 9.": "exited_too_soon",
    "A GPU ran out of memory. Nothing is saved. Ask for a larger one with `amend --set resources.gpu_type=TYPE` and "
    "resume, or restart with a smaller batch.": "gpu_memory",
    "Job 7 ran out of memory. Ask for more with `amend --set resources.memory=SIZE`, then resume.": "host_memory",
    "A disk or quota is full (Disk quota exceeded). Nothing is saved. Free some space, or keep less with "
    "`amend --set checkpoints.keep=1`, then resume.": "disk_full",
    "The rate has changed. To go on with the change, `amend --set policy.on_mismatch=warn` and resume.": "mismatch",
    "3 allocations in a row saved nothing new. The last: Job 7 was killed at its time limit.": "killed_at_limit",
    "Job 7 ended without a word (FAILED).": "no_word",
    "Job 7, the standby, left the queue.": "standby_left",
    "It was replaced, as the nodes to avoid have changed.": "replaced",
    "The scheduler refused the job: Invalid account.": "job_refused",
    "The scheduler would not take a job, and will be asked again: MaxSubmitJobs.": "job_put_off",
    "The command exited with status 1. Its log says: Job 7 was preempted.": "other",
}


@pytest.mark.parametrize(("words", "code"), STORED.items(), ids=STORED.values())
def test_a_record_with_no_code_gets_that_of_its_words(words, code):
    assert Ending.model_validate({"outcome": "crashed", "reason": words, "time": 0}).code == code
    assert FailRequest.model_validate({"kind": "fail", "by": "trainonce", "reason": words, "time": 0}).code == code


def test_a_stored_code_counts_whatever_the_words_unless_it_is_a_later_releases():
    record = {"outcome": "finished", "reason": "The command finished.", "time": 0}
    assert Ending.model_validate({**record, "code": "disk_full"}).code is Reason.DISK_FULL
    assert Ending.model_validate({**record, "code": "over_budget"}).code is Reason.COMMAND_FINISHED
