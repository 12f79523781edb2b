from support.histories import RUNNING, SPEC, ended, history, request

from orchestrator.rules.slots import AVOID_FOR, Slot, nodes_to_avoid, wanted_slots


def test_a_node_is_avoided_after_two_failures_until_time_passes_or_the_user_resumes():
    failures = [ended("crashed", failed_node=node) for node in ("n1", "n2", "n1")]
    assert nodes_to_avoid(history(*failures), now=1) == ("n1",)
    assert nodes_to_avoid(history(*failures), now=AVOID_FOR) == ()
    assert nodes_to_avoid(history(*failures, requests=[request("resume", after=3)]), now=1) == ()


def test_a_slot_waits_behind_every_running_job_and_a_stopped_arm_has_none():
    assert wanted_slots(history(RUNNING, ended("unused"), RUNNING), 1) == [
        Slot("train", {0: SPEC.resources}, ("1", "3"))
    ]
    assert wanted_slots(history(RUNNING, requests=[request("cancel")]), 1) == []
