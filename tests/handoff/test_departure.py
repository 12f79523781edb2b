"""What a hand-off adds to an arm's requests."""

import pytest
from support.histories import RUNNING, history, request

from orchestrator.errors import ConflictError
from orchestrator.handoff.send.departure import ask_to_leave
from orchestrator.model.records import Handoff

FIRST, SECOND = (Handoff(id=digit * 16, source="here", out="/bundle") for digit in "12")


def test_running_it_again_with_now_hurries_the_same_hand_off_once():
    leaving = [request("handoff", handoff=FIRST)]
    assert ask_to_leave(history(RUNNING, requests=leaving), "me", 0, SECOND, now=False) is None

    hurried = ask_to_leave(history(RUNNING, requests=leaving), "me", 0, SECOND, now=True)

    assert (hurried.handoff, hurried.now) == (FIRST, True)
    assert ask_to_leave(history(RUNNING, requests=[*leaving, hurried]), "me", 0, SECOND, now=True) is None


def test_a_hand_off_that_was_reclaimed_meanwhile_does_not_go_on():
    past = history(requests=[request("handoff", handoff=FIRST), request("reclaim", handoff=FIRST)])
    with pytest.raises(ConflictError, match="reclaimed"):
        ask_to_leave(past, "me", 0, FIRST, now=False)
