"""How a script with no hook is followed and stopped, as lists of events."""

import pytest
from support.chunks import Play, found

from orchestrator.rules.audit import Audit
from trainonce.chunk import events as ev
from trainonce.chunk.watched import Manner


def watched(stop_by="checkpoint", **options):
    return Play(manner=Manner(stop_by, logs_updates=True), **options)


def test_a_chunk_ends_after_the_last_save_that_fits():
    play = watched(margin=1)
    play.send(ev.DeadlineSet(15.0, 15.0))
    for update in range(4, 100, 4):
        play.logs(*range(update - 3, update + 1))
        play.settles(update)
        if play.state.killed:
            break
    assert (play.account.sealed, play.account.stopped) == (12, True)


def test_a_cancel_waits_for_the_next_save_unless_nothing_was_trained():
    idle, play = watched(), watched()
    play.logs(1)
    for each in (idle, play):
        each.send(ev.StopWanted("cancelled"))
        each.wait(100)
    assert (idle.state.killed, play.state.killed) == (True, False)
    play.settles(5)
    assert play.state.killed


def test_a_script_with_no_log_that_is_known_to_save_is_taken_to_be_training():
    play = Play(manner=Manner(saves=True))
    play.send(ev.StopWanted("cancelled"))
    assert not play.state.killed


@pytest.mark.parametrize("saving", [True, False])
def test_a_sigterm_waits_only_for_a_save_that_is_under_way(saving):
    play = watched()
    play.logs(1)
    if saving:
        play.appears(1)
    play.send(ev.Terminated())
    assert play.state.killed is not saving


@pytest.mark.parametrize("way", ["signal", "file"])
def test_a_script_is_asked_once_and_killed_if_it_lingers_after_its_answer(way):
    play = watched(way, margin=1)
    play.logs(1)
    play.send(ev.StopWanted("cancelled"), ev.Signalled())
    play.wait(100)
    assert (play.given(ev.AskToStop), play.state.killed) == ([ev.AskToStop()], False)

    play.settles(2)
    play.wait(4)
    play.appears(3)
    play.wait(100)
    assert not play.state.killed
    play.settles(3)
    assert play.state.killed


def test_a_script_that_has_no_handler_yet_is_killed_in_its_start_up():
    play = watched("signal")
    play.send(ev.StopWanted("cancelled"))
    play.wait(3)
    assert play.state.killed


def test_a_signal_that_no_process_handles_is_noted():
    play = watched("signal")
    play.logs(1)
    play.send(ev.StopWanted("cancelled"))
    assert play.state.watched.unheard
    play.send(ev.Signalled())
    assert not play.state.watched.unheard


@pytest.mark.parametrize(("last", "ours"), [(13, True), (15, False)])
def test_the_save_with_which_it_leaves_is_ours_unless_it_was_due_anyway(last, ours):
    play = watched("file", start=5)
    play.settles(10)
    play.send(ev.StopWanted("cancelled"))
    play.settles(last)

    play.ends(own=frozenset([found(5)]))

    assert play.given(ev.AmendSeal) == [ev.AmendSeal(found(last), {"asked": True})] * ours
    assert not play.state.watched.clean


def test_a_script_that_trains_beyond_until_is_killed_and_has_finished():
    play = watched(until=5)
    play.settles(5)
    assert not play.state.killed
    play.logs(6)
    assert play.state.killed
    assert isinstance(play.settles(10), Exception)

    play.ends(by_itself=False)
    assert (play.published, play.state.watched.clean) == ([5], True)


@pytest.mark.parametrize(
    ("shows", "sign"),
    [(lambda play: play.logs(1), "its log shows update 1"), (lambda play: play.settles(5), "it wrote checkpoint-5")],
)
def test_a_script_that_starts_over_is_refused(shows, sign):
    play = watched(start=10)
    shows(play)
    assert f"DID NOT RESUME from update 10: {sign}" in play.account.refusal
    assert (play.state.killed, play.published, play.account.doubt.after) == (True, [], 10)


def test_a_save_that_is_torn_at_the_end_keeps_the_one_before_from_being_the_last():
    play = watched()
    play.settles(5)
    play.ends(not_whole={found(10): ["done is missing"]})
    assert (play.state.watched.torn, play.given(ev.AmendSeal)) == ("checkpoint-10: done is missing", [])
    assert play.said("rejected") == ["checkpoint-10 is not whole: done is missing."]


def test_a_log_that_never_matches_is_a_warning():
    play = watched()
    play.settles(5)
    play.ends()
    assert play.said("warning") == ["No line of the log matched watch.update, so the resume cannot be checked."]


def test_a_few_reports_that_do_not_follow_from_the_start_are_refused_at_the_end():
    play = watched(audit=Audit(0, {}))
    play.logs(21, 22)
    assert play.account.refusal is None
    play.ends()
    assert "the first update that the script reported is 21" in play.account.refusal
