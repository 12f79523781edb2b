"""Which jobs may have another number of ranks, and with which batch settings."""

import pytest
from support.chunks import Caller, Play

from orchestrator.model.reasons import Reason, code_of
from trainonce.chunk import events as ev
from trainonce.chunk.watched import Manner
from trainonce.protocol import Begin, Compared, Declare, Fit, Fitted, Observe, Stepped, Writing
from trainonce.rescaling import Leeway, split

OF_TWO = {"world_size": 2, "batch": 2, "accumulation": 2}


def job(ranks, sealed=None, settings=(2, 2), leeway=None, reader=None, turns=False):
    """As a hook goes about it, in an arm that is written for two ranks."""
    play = Play(start=4 if sealed else 0, sealed=sealed, leeway=leeway or Leeway(2, 2, ranks), turns=turns)
    play.attach(ranks, any_world_size=True)
    if isinstance(fitted := play.account.refusal or play.call(Fit(0, *settings, reader)), Fitted):
        play.call(Declare(0, {"batch": fitted.micro, "accumulation": fitted.accumulation}))
        play.call(Begin(0, None, 1, {}))
    return play


def settings_of(play):
    assert play.account.refusal is None
    return play.account.contract.terms["batch"], play.account.contract.terms["accumulation"]


def assert_refused(play, before, after, why):
    assert play.account.refusal.startswith(f"The number of ranks cannot change from {before} to {after}: ")
    assert why in play.account.refusal
    assert code_of(play.account.refusal) is Reason.OTHER_RANKS


def test_the_accumulation_is_scaled_and_the_micro_batch_only_shrinks():
    assert [split(24, ranks, 6) for ranks in (1, 3, 4, 8, 5)] == [(6, 4), (4, 2), (6, 1), (3, 1), None]
    assert split(24, 5, 4, uneven=True) == (3, 2)


@pytest.mark.parametrize("first", [None, OF_TWO, {**OF_TWO, "batch": [2]}])
def test_the_global_batch_holds_over_many_changes(first):
    sealed, seen = first, []
    for ranks in (4, 4, 1, 8, 2):
        play = job(ranks, sealed)
        sealed = play.account.contract.terms
        seen.append((*settings_of(play), len(play.said("ranks"))))
    assert seen == [(2, 1, 1), (2, 1, 0), (2, 4, 1), (1, 1, 1), (2, 2, 1)]


def test_a_change_is_recorded_with_what_was_compared():
    play = Play(start=4, sealed={**OF_TWO, "order": "old"}, leeway=Leeway(2, 2, 1))
    (attached,) = play.attach(1, any_world_size=True)
    assert (attached.saved_by, attached.written_for) == (2, 2)
    assert play.call(Fit(0, 2, 2)) == Fitted(2, 4, 8, 2, 2, 2)
    for call in (Compared(0, "the order", {"order": "old"}), Declare(0, {"order": "new"}), Begin(0, None, 1, {})):
        play.call(call)
    assert play.said("ranks") == [
        "The number of ranks changed from 2 to 1. The micro-batch is 2 and the accumulation 4, for the same global "
        "batch of 8. Compared before training: the order. From here on the bytes will differ from an unbroken run's."
    ]


def test_a_term_that_follows_from_the_ranks_is_still_held_against_the_checkpoint():
    play = Play(start=4, sealed={**OF_TWO, "order": "old"}, leeway=Leeway(2, 2, 1))
    play.attach(1, any_world_size=True)
    assert 'order was "old" and is now "other"' in str(play.call(Compared(0, "the order", {"order": "other"})))


def test_settings_that_already_come_to_the_global_batch_are_left():
    assert settings_of(job(4, OF_TWO, (2, 1), reader="train.py")) == (2, 1)


def test_settings_that_come_to_another_global_batch_are_refused():
    assert_refused(job(4, OF_TWO, (2, 3)), 2, 4, "a global batch of 8")
    assert "accumulation was 2 and is now 3" in job(2, OF_TWO, (2, 3)).account.refusal
    assert_refused(job(3, OF_TWO), 2, 3, "cannot be shared evenly")


def test_a_script_that_reads_the_world_size_must_first_train_as_written():
    assert_refused(job(4, reader="train.py"), 2, 4, "train.py reads the number of ranks")
    assert settings_of(job(2, reader="train.py")) == (2, 2)
    assert settings_of(job(4, OF_TWO, reader="train.py")) == (2, 1)


def test_nothing_is_scaled_by_a_ratio_that_the_real_ranks_do_not_bear_out():
    assert settings_of(job(2, leeway=Leeway(2, 2, 4))) == (2, 2)
    assert settings_of(job(2, leeway=Leeway(1, 1, 1))) == (2, 2)
    assert_refused(job(4, leeway=Leeway(1, 1, 2)), 1, 2, "a count of its own")
    assert settings_of(job(2, OF_TWO, (2, 4), Leeway(1, 1, 1), turns=True)) == (2, 4)
    on_two_nodes = job(4, OF_TWO, leeway=Leeway(1, 2, 2))
    assert settings_of(on_two_nodes) == (2, 1)
    assert settings_of(job(8, on_two_nodes.account.contract.terms, leeway=Leeway(1, 4, 4))) == (1, 1)


def test_a_branch_has_the_same_batch_whichever_shape_wins():
    assert settings_of(job(4, OF_TWO, turns=True)) == (2, 1)
    assert [settings_of(job(ranks, OF_TWO, (2, 4), turns=True)) for ranks in (2, 1)] == [(2, 4), (2, 8)]
    assert settings_of(job(1, OF_TWO, (2, 4), Leeway(2, 1, 1), turns=True)) == (2, 4)


def test_an_arm_that_keeps_its_ranks_refuses_even_a_script_that_could_change():
    play = Play(start=4, sealed=OF_TWO)
    assert "world_size was 2 and is now 4" in str(play.attach(4, any_world_size=True)[0])


@pytest.mark.parametrize(
    "trains",
    [
        lambda play: play.attach(4),
        lambda play: play.logs(1),
        lambda play: play.settles(1),
        lambda play: play.send(ev.Called(Caller(), Stepped(0, 1, {}, False, 0))),
        lambda play: play.send(ev.Called(Caller(), Writing(0, 1))),
        lambda play: play.ends(),
    ],
)
def test_a_script_that_cannot_change_is_refused_before_it_seals_anything(trains):
    other, written = (Play(leeway=Leeway(2, 2, ranks), manner=Manner(observes=True)) for ranks in (4, 2))
    for play in (other, written):
        play.send(ev.Called(Caller(), Observe(0, 1, True, True, 0, False, {})))
        trains(play)
    assert_refused(other, 2, 4, "any_world_size=True")
    assert (other.published, written.account.refusal) == ([], None)


def test_what_a_refused_script_has_saved_is_disowned():
    play = Play(start=4, sealed=OF_TWO, leeway=Leeway(2, 2, 4))
    play.appears(6)
    assert play.account.doubt.after == 4
