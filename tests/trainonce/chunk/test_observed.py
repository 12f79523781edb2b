"""What the chunk makes of the observer's calls."""

import pytest
from support.chunks import WAITING, Caller, Play

from trainonce import protocol
from trainonce.chunk import events as ev
from trainonce.chunk.pacing import Patience
from trainonce.chunk.watched import Manner
from trainonce.errors import ContractError

NOTE = {"primary": "output/ckpt.pt"}


class Observed(Play):
    """Each update takes a second."""

    def __init__(self, size=1, *, resumes=True, resumed=True, **options):
        super().__init__(manner=Manner(observes=True), **options)
        self.ranks = [Caller() for _ in range(size)]
        for rank in range(size):
            self.call(protocol.Observe(rank, size, resumed, True, 0, resumes, {}))

    def train(self, count, *, can_save=False):
        for update in range(self.account.update + 1, self.account.update + count + 1):
            self.send(ev.Tick(), after=1.0)
            replies = [self.call(protocol.Stepped(n, update, {"loss": 1.0}, can_save, update)) for n in self._numbers]
        return replies

    def write(self, rank=0, files=("output/ckpt.pt",), note=NOTE, update=None, **options):
        update = update or self.account.update
        self.call(protocol.Writing(rank, update))
        reply = self.call(protocol.Wrote(rank, update, list(files), note, [], {}, 0.0, **options))
        self.send(ev.Tick())
        return reply


@pytest.mark.parametrize(("resumes", "saves"), [(True, [30, 60]), (False, [30, 60, 90])])
def test_only_a_script_that_is_known_to_resume_is_held_at_the_last_save_that_fits(resumes, saves):
    play = Observed(resumes=resumes)
    play.send(ev.DeadlineSet(95.0, 95.0))
    while not play.state.killed and play.now < 90:
        play.train(30)
        reply = play.write()
    assert (play.published, reply is WAITING, play.account.stopped) == (saves, resumes, resumes)


def test_a_cancel_waits_for_the_next_save_and_a_preemption_does_not():
    cancelled, preempted = Observed(), Observed()
    for play, event in ((cancelled, ev.StopWanted("cancelled")), (preempted, ev.Terminated())):
        play.train(3)
        play.send(event)
    assert (cancelled.state.killed, preempted.state.killed) == (False, True)
    cancelled.train(1)
    cancelled.write()
    assert (cancelled.state.killed, cancelled.published) == (True, [4])


def test_a_preemption_waits_for_a_save_that_is_under_way():
    play = Observed()
    play.train(3)
    play.call(protocol.Writing(0, 3))
    play.send(ev.Terminated())
    assert not play.state.killed
    play.write()
    assert (play.state.killed, play.published) == (True, [3])


def test_a_script_that_can_be_made_to_save_is_asked_on_all_ranks_at_one_update():
    play = Observed(2)
    play.train(3, can_save=True)
    play.send(ev.Terminated())
    assert ([each.save for each in play.train(1, can_save=True)], play.state.killed) == ([True, True], False)


def test_a_save_waits_for_the_part_of_a_rank_that_wrote_nothing():
    play = Observed(2)
    play.train(4)
    play.write()
    assert (play.published, [each.part_of for each in play.train(1)]) == ([], [None, 4])
    play.write(1, [], None, update=4)
    assert (play.published, sorted(play.given(ev.Keep)[0].states)) == ([4], [0, 1])


@pytest.mark.parametrize(("files", "published"), [(["output/a.pt", "output/b.pt"], [4, 8]), (["output/a.pt"], [4])])
def test_after_a_kill_a_last_save_counts_only_with_as_many_files_as_the_one_before(files, published):
    play = Observed()
    play.train(4)
    play.write(files=["output/a.pt", "output/b.pt"])
    play.train(4)
    play.write(files=files, final=False, whole=True)
    play.ends(by_itself=False)
    assert play.published == published


def test_the_checkpoint_that_was_resumed_from_is_not_kept_a_second_time():
    play = Observed(start=8)
    play.write()
    assert (play.published, len(play.given(ev.Discard))) == ([], 1)


def test_a_script_that_has_not_loaded_its_checkpoint_is_refused():
    play = Observed(start=8, resumed=False)
    assert isinstance(play.ranks[0].reply, ContractError)
    assert "DID NOT RESUME from update 8" in play.account.refusal


@pytest.mark.parametrize(("patience", "hangs"), [(Patience(), False), (Patience(hang_after=600.0), True)])
def test_code_that_moves_on_between_updates_is_no_hang_unless_a_limit_is_set(patience, hangs):
    play = Observed(patience=patience)
    play.train(3)
    for _ in range(10):
        play.wait(400)
        play.call(protocol.LaterUpdate(0))
    assert (play.state.hang is not None) == hangs
    play.wait(1802)
    assert play.state.hang.after == 3
