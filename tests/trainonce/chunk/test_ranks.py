"""What ranks are told, as lists of events."""

from support.chunks import WAITING, Caller, Play

from trainonce import protocol
from trainonce.chunk import events as ev
from trainonce.protocol import Attach, Committed, Decide, FilesSynced, FilesWritten, Lister, StageSave, Verdict


def test_a_stop_that_comes_between_two_ranks_waits_for_the_next_update():
    play = Play().begin(2)
    play.call(Decide(0, 1, {}))
    play.send(ev.StopWanted("cancelled"))
    assert (play.call(Decide(1, 1, {})), play.update(2)) == (Verdict(), Verdict(save=True))


def test_the_first_rank_of_each_node_lists_its_files_once_all_have_written():
    play = Play().begin(3)
    play.update(1)
    assert [play.call(FilesWritten(rank, 1, 0)) for rank in (2, 1)] == [WAITING] * 2
    play.call(FilesWritten(0, 1, 0))
    assert [rank.reply for rank in play.ranks] == [Lister(True), Lister(False), Lister(True)]


def test_a_file_that_two_ranks_have_hashed_is_hashed_again():
    play = Play().begin(2)
    play.update(1)
    for rank in (0, 1):
        play.call(FilesSynced(rank, 1, ["both"], {"both": {}, f"own-{rank}": {}}, 0.0, None, None, True))
    assert set(play.given(ev.Measure)[0].save.known) == {"own-0", "own-1"}


def test_ranks_do_not_wait_for_one_that_has_gone_or_gone_on():
    for strays, why in (
        (lambda play: play.send(ev.HungUp(play.ranks[1])), "Rank 1 ended before it had saved update 1"),
        (lambda play: play.call(Decide(1, 2, {})), "Rank 1 went on without saving update 1"),
    ):
        play = Play().begin(2)
        play.update(1)
        play.call(FilesWritten(0, 1, 0))
        strays(play)
        assert why in str(play.ranks[0].reply)


def test_a_rank_may_go_on_while_it_saves_in_the_background():
    play = Play().begin(2)
    play.update(1)
    assert [play.call(StageSave(rank, 1, background=True)).background for rank in (0, 1)] == [True, True]
    play.call(FilesWritten(0, 1, 0))
    play.call(Decide(1, 2, {}))
    assert play.ranks[0].reply == WAITING


def test_a_save_in_the_background_ends_no_chunk_and_the_last_save_is_never_one():
    play = Play(every=1).begin()
    play.slow_hashing = True
    play.update(1)
    play.save(1, stall=0.1)
    play.send(ev.StopWanted("cancelled"))
    play.hashed()
    assert play.ranks[0].reply == Committed(exit=False)

    play.update(2)
    assert not play.call(StageSave(0, 2, background=True)).background


def test_a_second_save_of_one_update_is_dropped():
    play = Play().begin()
    play.update(1)
    assert [play.save(1), play.save(1)] == [Committed(exit=False)] * 2
    assert (play.published, [each.staged.name for each in play.given(ev.Discard)]) == ([1], ["checkpoint-1"])


def test_a_rank_attaches_once():
    play = Play().begin()
    play.send(ev.Called(twin := Caller(), Attach(0, 1, 0, {})))
    play.update(1)
    play.send(ev.HungUp(play.ranks[0]), ev.Called(again := Caller(), Attach(0, 1, 0, {})))
    assert "Two processes attached as rank 0" in str(twin.reply)
    assert "would repeat updates" in str(again.reply)


def test_a_process_that_starts_after_the_training_gets_its_last_checkpoint():
    play = Play().begin(total=1)
    play.update(1)
    play.save(1)
    play.send(ev.HungUp(play.ranks[0]), ev.Called(later := Caller(), Attach(0, 1, 0, {})))
    assert later.reply == protocol.Attached("/output/checkpoint-1", 1, "/output", later=True, saved_by=1)


def test_a_rank_that_begins_after_another_was_refused_is_told_the_same_cause():
    play = Play()
    play.attach(2)
    play.call(protocol.Refuse(1, "The data is too short."))
    play.send(ev.HungUp(play.ranks[1]))
    assert play.given(ev.Kill)
    assert str(play.call(protocol.Begin(0, None, 1, {}))) == "The data is too short."
