import pytest
from support.histories import TTL, seen

from orchestrator.model.observation import Claim, Holder
from orchestrator.model.records import Outcome
from orchestrator.rules.exits import Exit, judge
from orchestrator.rules.takeover import Move, next_move

HOLDER = Holder(1, 1, "t1", "1", TTL)
HELD, RELEASED = Claim(1, HOLDER, 5, None), Claim(1, HOLDER, 5, {})


@pytest.mark.parametrize(
    ("claim", "job", "visible", "still_for", "move"),
    [
        (None, None, False, 0, Move.CLAIM),
        (RELEASED, None, True, 0, Move.CLAIM),
        (RELEASED, None, False, 0, Move.ASK_AGAIN),
        (HELD, seen("running"), False, 10 * TTL, Move.LEAVE),
        (HELD, seen("ending"), False, 0, Move.ASK_AGAIN),
        (HELD, seen("ended"), False, 0, Move.CLAIM_AND_WAIT),
        (HELD, None, False, TTL - 1, Move.ASK_AGAIN),
        (HELD, None, False, TTL, Move.CLAIM_AND_WAIT),
    ],
)
def test_what_a_newcomer_does(claim, job, visible, still_for, move):
    assert next_move(claim, 1, job=job, outcome_visible=visible, work_visible=visible, still_for=still_for) is move


@pytest.mark.parametrize(
    ("end", "outcome", "fatal"),
    [
        (Exit(clean=True, begun=True, update=9, sealed=9, last=9), "finished", False),
        (Exit(clean=True), "finished", False),
        (Exit(clean=True, begun=True, update=9, sealed=9, last=9, cause=Outcome.CANCELLED), "finished", False),
        (Exit(clean=True, begun=True, update=9, sealed=5, last=9), "crashed", True),
        (Exit(clean=True, begun=True, update=5, sealed=5, last=9), "crashed", True),
        (Exit(clean=True, last=9), "crashed", True),
        (Exit(clean=True, begun=True, update=5, sealed=5, stopped=True, cause=Outcome.TIME_LIMIT), "time_limit", False),
        (Exit(clean=False, begun=True, update=9, sealed=9, last=9, failure="export failed"), "crashed", False),
        (Exit(clean=False, failure="killed", cause=Outcome.PREEMPTED), "preempted", False),
        (Exit(clean=False, failure="killed", cause=Outcome.OUT_OF_MEMORY), "out_of_memory", True),
        (Exit(clean=False, failure="raised", refusal="batch changed"), "refused", True),
    ],
)
def test_what_an_exit_means(end, outcome, fatal):
    assert (judge(end).outcome, judge(end).fatal) == (outcome, fatal)
