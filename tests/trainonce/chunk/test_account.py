"""What is pruned, pinned and disowned, as lists of events."""

from support.chunks import Play, found

from orchestrator.rules.audit import Audit
from trainonce.chunk import events as ev
from trainonce.chunk.account import Reading
from trainonce.chunk.watched import Manner
from trainonce.protocol import Conclude, ReportMetrics


def audit_from(update):
    return Audit(update, {n: Reading(1.0, 1 - n / 1000) for n in range(1, update + 1)})


def test_a_checkpoint_lets_older_ones_go_only_after_a_later_loss():
    play = Play(keep=1).begin()
    play.update(1)
    play.save(1)
    assert play.pruned_below == []
    play.update(2)
    play.update(3)
    assert play.pruned_below == [2]


def test_a_loss_that_is_not_finite_prunes_nothing_whichever_rank_reports_it():
    for reports in (lambda play: play.update(5, "NaN"), lambda play: play.call(ReportMetrics(0, 5, {"loss": "NaN"}))):
        play = Play(start=4, keep=1).begin()
        reports(play)
        play.send(ev.Tick())
        assert play.account.refusal.startswith("The loss at update 5 is NaN. /output/checkpoint-4 may hold the fault")
        assert (play.pruned_below, play.state.killed) == ([], True)


def test_the_last_checkpoint_is_pinned_and_counts_at_once():
    play = Play(keep=1).begin(total=1)
    play.update(1)
    play.save(1)
    assert (play.given(ev.Publish)[0].seal.pinned, play.pruned_below) == (True, [2])


def test_a_conclusion_is_sealed_into_the_checkpoint_of_its_update():
    play = Play().begin(total=9)
    play.update(1)
    play.save(1)
    play.call(Conclude(0))
    assert play.given(ev.AmendSeal)[0] == ev.AmendSeal(found(1), {"concluded": True, "total": 9, "pinned": True})
    assert play.account.finished


def test_a_wrong_rate_disowns_what_was_saved_after_the_last_right_one():
    play = Play(start=10, audit=audit_from(10)).begin()
    for update, rate in ((11, 0.989), (12, 0.5 * 0.988)):
        play.update(update, lr=rate)
        play.save(update)

    play.update(13, lr=0.9)

    assert "as in a new warm-up. Update 11 is saved." in play.account.refusal
    assert (play.account.newest, play.account.doubt.after, play.pruned_below) == (found(11), 11, [11])


def test_a_refusal_says_so_if_the_script_has_deleted_the_last_good_checkpoint():
    play = Play(start=10, audit=audit_from(10), manner=Manner(logs_updates=True))
    play.logs(11, lr=3.0)
    assert "Update 10 is saved." in play.account.refusal
    play.send(ev.Vanished(found(10)))
    assert "has deleted the last good checkpoint" in play.account.refusal


def test_a_passed_audit_is_told_once_even_if_the_job_ends_first():
    for last in (11, 30):
        play = Play(start=10, audit=audit_from(10)).begin()
        for update in range(11, last + 1):
            play.update(update, lr=1 - update / 1000)
        play.ends()
        assert [said[:21] for said in play.said("boundary")] == ["Boundary check passed"]


def test_a_deletion_of_ours_is_not_told_again_as_the_scripts():
    play = Play()
    play.send(ev.Pruned(found(1), "keep is 1"), ev.Vanished(found(1)), ev.Vanished(found(2)))
    assert play.said("pruned") == [
        "Deleted checkpoint-1: keep is 1.",
        "checkpoint-2 was removed by the script, or by hand.",
    ]


def test_a_resumed_script_that_reports_after_it_saves_prunes_nothing_before_its_first_loss():
    play = Play(start=4, keep=1).begin()
    play.update(5, loss=None)
    assert play.pruned_below == []
    play.call(ReportMetrics(0, 5, {"loss": 1.0}))
    assert play.pruned_below == [5]
