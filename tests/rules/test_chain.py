import pytest
from support.histories import PENDING, RUNNING, SPEC, TTL, UNCONFIRMED, ended, history, request, seen

from orchestrator.model.observation import jobs_of_interest
from orchestrator.model.records import Ending, Outcome, Runtime, Start, UnknownRequest
from orchestrator.model.resources import Resources
from orchestrator.rules.chain import (
    Close,
    Halt,
    RecordJob,
    RemoveJob,
    Submit,
    Withdraw,
    ending_of_refusal,
    next_actions,
)
from orchestrator.rules.slots import Slot
from orchestrator.rules.state import state_of


def only(kind, past, jobs=None, now=1.0, me=None):
    [action] = next_actions(past, jobs or {}, now, me)
    assert isinstance(action, kind)
    return action


def test_an_arm_gets_one_job_and_a_standby_once_that_runs():
    assert only(Submit, history()) == Submit(1, Slot("train", {0: SPEC.resources}), 0)
    assert next_actions(history(PENDING), {}, 1) == []
    assert only(Submit, history(RUNNING)) == Submit(2, Slot("train", {0: SPEC.resources}, ("1",)), 0)
    assert next_actions(history(RUNNING, PENDING), {}, 1) == []


def test_a_standby_waits_for_every_running_job():
    assert only(Submit, history(RUNNING, ended("unused"), RUNNING)).slot.after == ("1", "3")


def test_a_held_arm_waits_for_resume():
    assert next_actions(history(held=True), {}, 1) == []
    only(Submit, history(held=True, requests=[request("resume")]))


def test_no_news_changes_nothing_however_long_it_lasts():
    assert next_actions(history(RUNNING, UNCONFIRMED), {}, 10**9) == []


def test_a_submission_with_no_known_outcome_is_found_by_token_or_given_up_after_a_ttl():
    past = history(UNCONFIRMED)
    assert only(RecordJob, past, {"t1": seen("pending", job_id="9")}).submission.job_id == "9"
    assert next_actions(past, {"t1": seen("unseen")}, TTL) == []
    assert only(Withdraw, past, {"t1": seen("unseen")}, now=TTL + 1).ending.outcome == "unused"


def test_a_job_that_appears_after_it_was_given_up_is_removed():
    gone = Ending(outcome=Outcome.UNUSED, reason="", time=0)
    past = history({**UNCONFIRMED, "start": Start(time=0, withdrawn=gone), "ending": gone}, PENDING)
    assert only(RemoveJob, past, {"t1": seen("pending", job_id="9")}).allocation.number == 1


@pytest.mark.parametrize(("status", "outcome"), [(seen("ended", "time_limit"), "time_limit"), (seen("absent"), "lost")])
def test_a_job_that_ended_without_a_word_gets_the_schedulers(status, outcome):
    assert only(Close, history(RUNNING, PENDING), {"t1": status}).ending.outcome == outcome


def test_a_cancelled_standby_is_replaced_but_the_last_job_takes_the_arm_with_it():
    cancelled = seen("ended", "cancelled")
    assert (
        only(Withdraw, history(RUNNING, PENDING), {"t1": seen("running"), "t2": cancelled}).ending.outcome == "unused"
    )
    assert only(Withdraw, history(PENDING), {"t1": cancelled}).ending.external
    assert only(Halt, history(ended("cancelled", external=True))).request.kind == "cancel"


def test_a_job_that_vanished_without_starting_fails_the_arm():
    assert only(Withdraw, history(PENDING), {"t1": seen("absent")}).ending.fatal


def test_cancel_removes_the_standby_and_only_now_kills_the_running_job():
    jobs = {"t1": seen("running"), "t2": seen("pending")}
    gentle, urgent = (history(RUNNING, PENDING, requests=[request("cancel", now=now)]) for now in (False, True))
    assert only(Withdraw, gentle, jobs).allocation.number == 2
    assert [type(action) for action in next_actions(urgent, jobs, 1)] == [Close, Withdraw]
    evicted = history(ended("cancelled", evicted=True), requests=[request("cancel", now=True)])
    only(RemoveJob, evicted, jobs)
    assert state_of(gentle, jobs)[0] == "stopping"


def test_a_job_that_outlived_cancel_now_and_a_resume_can_still_be_scancelled():
    past = history(RUNNING, PENDING, requests=[request("cancel", now=True), request("resume", after=1, live=(1,))])
    assert only(Halt, past, {"t1": seen("ending", "cancelled")}).request.kind == "cancel"


def test_allocations_are_limited_only_while_they_save_nothing_new():
    only(Submit, history(*(ended("crashed", sealed=update) for update in range(1, 50))))
    only(Submit, history(ended("time_limit", sealed=5), ended("crashed", sealed=5), ended("lost")))
    stuck = history(
        ended("time_limit", sealed=5), ended("crashed", sealed=5), ended("lost"), ended("time_limit", sealed=4)
    )
    assert only(Halt, stuck).request.reason.startswith("3 allocations in a row")


def test_preemptions_have_a_larger_limit():
    only(Submit, history(*[ended("preempted")] * 19))
    assert only(Halt, history(*[ended("preempted")] * 20)).request.kind == "fail"


def test_resume_forgives_what_had_ended_and_not_what_was_still_running():
    failed = [ended("refused", fatal=True), ended("refused", fatal=True)]
    only(Submit, history(*failed, requests=[request("fail"), request("resume", after=2)]))
    only(Halt, history(*failed, requests=[request("fail"), request("resume", after=2, live=(2,))]))


def test_a_completed_arm_drops_its_standby_and_goes_on_if_until_rises():
    done = ended("finished", sealed=100, until=100)
    only(Withdraw, history(done, PENDING))
    assert state_of(history(done), {})[0] == "completed"
    only(Submit, history(done, requests=[request("amend", spec=SPEC.model_copy(update={"until": 101}))]))


def test_amended_resources_replace_a_waiting_job():
    amended = request("amend", spec=SPEC.model_copy(update={"resources": Resources(memory="2G")}))
    assert only(Withdraw, history(RUNNING, PENDING, requests=[amended])).allocation.number == 2


def test_a_refusal_is_final_only_for_a_request_that_was_never_taken():
    assert ending_of_refusal(history(), SPEC.resources, "no", temporary=False, now=0).fatal
    assert ending_of_refusal(history(), SPEC.resources, "limit", temporary=True, now=0).back_off
    assert ending_of_refusal(history(ended("time_limit")), SPEC.resources, "no", temporary=False, now=0).back_off


def test_refusals_are_retried_ever_more_slowly_but_a_leaving_job_tries_at_once():
    refused = {**UNCONFIRMED, "ending": ending_of_refusal(history(), SPEC.resources, "limit", temporary=True, now=-1)}
    past = history(ended("time_limit", sealed=1), refused, refused)
    assert next_actions(past, {}, 58) == []
    assert "limit" in state_of(past, {})[1]
    only(Submit, past, now=59)
    only(Submit, past, me="t1")


@pytest.mark.parametrize(("before", "after"), [([], []), (["cancel"], []), ([], ["resume"])])
def test_a_request_of_an_unknown_kind_halts_a_job_for_good_and_leaves_the_chain_to_others(before, after):
    unknown = UnknownRequest(kind="archive", time=0, by="me", reason="")
    past = history(RUNNING, PENDING, requests=[*map(request, before), unknown, *map(request, after)])
    assert (past.goes_on, past.stops_at_once) == (False, False)
    assert next_actions(past, {"t1": seen("running"), "t2": seen("pending")}, 1, me="t1") == []


def test_a_new_pin_replaces_a_waiting_job_of_another_copy_but_not_one_that_runs_the_installed_code():
    old, new = (Runtime(digest=digit * 64, level=1) for digit in "01")
    amended = [request("amend", runtime=new)]
    assert "another release" in only(Withdraw, history({"intent": {"runtime": old}}, requests=amended)).ending.reason
    assert next_actions(history({"intent": {"runtime": new}}, requests=amended), {}, 1) == []
    assert next_actions(history(PENDING, requests=amended), {}, 1) == []


def test_a_job_whose_ending_shows_before_its_start_is_not_taken_for_a_stray():
    past = history({"ending": ended("crashed")["ending"]}, PENDING)
    actions = next_actions(past, {"t1": seen("running"), "t2": seen("pending")}, 1.0)
    assert not any(isinstance(action, RemoveJob) for action in actions)


@pytest.mark.parametrize(("trained", "asked"), [({}, True), ({"startup_seconds": 1.0}, False)])
def test_a_job_that_guessed_at_a_preemption_is_asked_about_until_a_later_one_has_trained(trained, asked):
    past = history(ended("preempted"), ended("lost", **trained), ended("lost"), RUNNING)
    assert ("t1" in [job.token for job in jobs_of_interest(past)]) == asked
