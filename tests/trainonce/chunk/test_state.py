"""Stops, hangs, the lease and monitors, as lists of events."""

import pytest
from support.chunks import WAITING, Play, found

from trainonce.chunk import events as ev
from trainonce.chunk.pacing import Cadence, Hang, Patience
from trainonce.chunk.state import EXIT_WITHIN
from trainonce.chunk.watched import Manner
from trainonce.errors import ContractError, SupersededError
from trainonce.protocol import Attached, Begin, Committed, Decide, Verdict

GO_ON, SAVE = Verdict(), Verdict(save=True)


@pytest.mark.parametrize("event", [ev.StopWanted("cancelled"), ev.Terminated(), ev.MonitorDied("scheduler", "Oh.")])
def test_a_stop_is_a_save_at_the_next_update_and_then_an_exit(event):
    play = Play().begin(2)
    assert play.update(1) == GO_ON

    play.send(event)

    assert (play.update(2), play.save(2), play.state.killed) == (SAVE, Committed(exit=True), False)
    assert "The chunk is over" in str(play.call(Decide(0, 3, {})))


def test_a_script_that_lingers_after_the_save_that_ends_its_chunk_is_killed():
    play = Play().begin()
    play.send(ev.StopWanted("cancelled"))
    play.update(1)
    play.save(1)

    play.wait(int(EXIT_WITHIN) - 1)
    assert play.given(ev.Kill) == []
    play.wait(5)
    assert play.given(ev.Kill) == [ev.Kill()]


def test_the_last_save_is_made_in_time_for_the_deadline():
    play = Play(margin=3).begin()
    play.send(ev.DeadlineSet(8.0, 8.0))
    assert [play.update(n).save for n in range(1, 6)] == [False] * 4 + [True]
    assert play.save(5) == Committed(exit=True)


@pytest.mark.parametrize(
    "event",
    [ev.StopWanted("cancelled", at_once=True), ev.LeaseTaken(), ev.DiskFull(), ev.MonitorDied("nodes", "", True)],
)
def test_some_things_cannot_wait_for_a_save(event):
    play = Play().begin()
    play.send(event)
    assert play.given(ev.Kill) == [ev.Kill()]


def test_a_stop_before_the_training_loop_kills_and_lets_nothing_begin():
    play = Play(manner=Manner(attaches=True))
    play.attach()
    play.send(ev.StopWanted("cancelled"))
    assert play.state.killed
    assert "stopping" in str(play.call(Begin(0, None, 1, {})))


def test_a_chunk_is_not_done_until_the_scheduler_has_said_why_it_was_terminated():
    play = Play(manner=Manner(attaches=True), cleared=False)
    play.send(ev.Terminated(), ev.CommandGone(by_itself=False))
    assert (play.given(ev.AskWhy), play.state.done) == ([ev.AskWhy()], False)

    play.send(ev.StopWanted("preempted"), ev.StopWanted("cancelled"))

    assert (play.state.done, play.state.cause, play.said("stopping")) == (True, "preempted", ["Stopping: preempted."])


def test_the_death_of_a_monitor_is_told():
    play = Play().begin()
    play.send(ev.MonitorDied("requests", "Out of order."))
    assert play.said("warning") == [play.state.broken] == ["The supervisor's requests monitor failed: Out of order."]


def test_an_amendment_applies_from_the_next_update():
    play = Play(every=100).begin()
    play.update(1)
    play.send(ev.Amended(Cadence(until=2), Patience()))
    assert play.update(2) == Verdict(save=True, last=True)


def test_ranks_and_log_lines_wait_until_all_is_verified():
    play = Play(start=4, cleared=False)
    assert play.attach() == [WAITING]
    play.send(ev.LoggedFailure("lost"))
    assert play.account.doubt is None

    play.send(ev.Cleared())

    assert play.ranks[0].reply == Attached("/output/checkpoint-4", 4, "/output", later=False)
    assert play.account.doubt.after == 4


def test_a_launch_that_was_never_verified_changes_no_checkpoint():
    play = Play(start=4, cleared=False)
    play.ends(by_itself=True)
    assert play.log == [ev.Kill()]


def test_nothing_is_trained_or_sealed_while_the_lease_is_unconfirmed():
    play = Play(every=1).begin()
    play.send(ev.LeaseChanged(valid=False))
    assert play.update(1) == WAITING
    play.send(ev.LeaseChanged(valid=True))
    assert play.ranks[0].reply == SAVE

    play.send(ev.LeaseChanged(valid=False))
    assert (play.save(1), play.published) == (WAITING, [])
    play.send(ev.LeaseChanged(valid=True))
    assert (play.ranks[0].reply, play.published) == (Committed(exit=False), [1])


def test_a_save_that_waits_for_a_lease_which_is_then_taken_is_not_published():
    play = Play(every=1).begin()
    play.update(1)
    play.send(ev.LeaseChanged(valid=False))
    play.save(1)
    play.send(ev.LeaseTaken())
    assert (type(play.ranks[0].reply), play.published) == (SupersededError, [])


def test_a_failure_in_the_log_during_the_last_save_disowns_it_and_prunes_nothing():
    play = Play(start=4, keep=1, until=5).begin()
    play.update(5)
    play.log.clear()
    play.slow_hashing = True
    play.save(5)

    play.send(ev.LoggedFailure("optimizer lost"))
    play.hashed()

    assert isinstance(play.ranks[0].reply, ContractError)
    assert (play.published, play.pruned_below, play.account.newest) == ([], [], found(4))
    assert (play.account.refusal, play.given(ev.NoteDoubt)[0].doubt.after) == (
        "The log matched watch.fail: optimizer lost",
        4,
    )


@pytest.mark.parametrize(("end", "waits"), [(ev.CommandEnded(), True), (ev.StopWanted("cancelled", True), False)])
def test_a_save_that_is_being_hashed_outlives_a_crash_but_delays_no_kill(end, waits):
    play = Play(every=1).begin()
    play.slow_hashing = True
    play.update(1)
    play.save(1, stall=0.0)

    play.send(end, ev.CommandGone(by_itself=False))

    assert play.state.done is not waits
    play.hashed()
    assert (play.state.done, play.account.sealed) == (True, 1)


def test_a_hang_blames_the_rank_that_is_behind():
    play = Play(patience=Patience(hang_after=3)).begin(3)
    play.update(1)
    play.call(Decide(0, 2, {}))
    play.call(Decide(2, 2, {}))

    play.wait(4)
    assert not play.state.killed
    play.wait(1)

    assert (play.given(ev.Kill), play.state.blamed) == ([ev.Kill(Hang(3, after=2, training=True))], 1)


def test_start_up_has_an_allowance_of_its_own_and_a_suspension_counts_for_nothing():
    play = Play(patience=Patience(start_within=5, hang_after=1))
    play.wait(4)
    play.send(ev.LeaseChanged(valid=False))
    play.wait(100)
    play.send(ev.LeaseChanged(valid=True))
    assert not play.state.killed
    play.wait(2)
    assert play.state.hang == Hang(5, after=None, training=False)


def test_the_rank_that_left_first_is_blamed_for_a_failure_and_none_for_the_end():
    for total, blamed in ((None, 1), (1, None)):
        play = Play().begin(2, total)
        play.update(1)
        play.send(ev.HungUp(play.ranks[1]), ev.HungUp(play.ranks[0]), ev.CommandEnded())
        assert play.state.blamed == blamed
