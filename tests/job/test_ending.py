"""From a chunk's state to its outcome, with no job."""

from support.chunks import Play

from orchestrator.job.ending import Blame, exit_of
from orchestrator.model.records import Outcome
from orchestrator.rules.exits import judge
from trainonce.chunk import events as ev
from trainonce.chunk.watched import Manner


def verdict(play, *, by_itself=True):
    play.ends(by_itself=by_itself)
    cause = play.state.cause and Outcome(play.state.cause)
    judged = judge(exit_of(play.state, Blame(), cause, succeeded=by_itself))
    return judged.outcome, judged.fatal


def test_a_script_that_leaves_early_is_carried_on_only_if_it_has_saved_something_new():
    for saves, fatal in ((True, False), (False, True)):
        play = Play(start=5, until=20, manner=Manner(logs_updates=True))
        play.logs(6)
        if saves:
            play.settles(10)
        assert verdict(play) == ("crashed", fatal)


def test_a_script_that_is_killed_for_training_beyond_until_has_finished():
    play = Play(until=5, manner=Manner(logs_updates=True))
    play.settles(5)
    play.logs(6)
    assert verdict(play, by_itself=False) == ("finished", False)


def test_a_cancelled_script_that_has_reached_its_next_save_is_cancelled():
    play = Play(manner=Manner(logs_updates=True))
    play.logs(1)
    play.send(ev.StopWanted("cancelled"))
    play.settles(5)
    assert (play.state.killed, verdict(play, by_itself=False)) == (True, ("cancelled", False))


def test_a_stop_for_a_dead_monitor_is_no_completion_unless_the_last_update_came_first():
    for total, outcome in ((None, "crashed"), (1, "finished")):
        play = Play().begin(total=total)
        play.send(ev.MonitorDied("scheduler", "planted"))
        play.update(1)
        play.save(1)
        assert verdict(play) == (outcome, False)


def test_a_script_with_no_hook_that_is_asked_to_make_way_has_not_finished():
    play = Play(manner=Manner("file", logs_updates=True))
    play.logs(1)
    play.send(ev.MonitorDied("scheduler", "planted"))
    play.settles(2)
    assert verdict(play) == ("crashed", False)
