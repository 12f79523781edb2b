import pytest
from support.histories import TTL, seen

from orchestrator.chain.takeover import LeaseMove, next_move
from orchestrator.model.observation import Claim, Holder

HOLDER = Holder(1, 1, "t1", "1", TTL)
HELD, RELEASED = Claim(1, HOLDER, 5, None), Claim(1, HOLDER, 5, {})


@pytest.mark.parametrize(
    ("claim", "job", "visible", "still_for", "move"),
    [
        (None, None, False, 0, LeaseMove.CLAIM),
        (RELEASED, None, True, 0, LeaseMove.CLAIM),
        (RELEASED, None, False, 0, LeaseMove.ASK_AGAIN),
        (HELD, seen("running"), False, 10 * TTL, LeaseMove.LEAVE),
        (HELD, seen("ending"), False, 0, LeaseMove.ASK_AGAIN),
        (HELD, seen("ended"), False, 0, LeaseMove.CLAIM_AND_WAIT),
        (HELD, None, False, TTL - 1, LeaseMove.ASK_AGAIN),
        (HELD, None, False, TTL, LeaseMove.CLAIM_AND_WAIT),
    ],
)
def test_what_a_newcomer_does(claim, job, visible, still_for, move):
    assert next_move(claim, 1, job=job, outcome_visible=visible, work_visible=visible, still_for=still_for) is move
