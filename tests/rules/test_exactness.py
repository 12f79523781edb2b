"""Verdicts on two runs of four updates, of which one was stopped after the second."""

import pytest

from orchestrator.rules.exactness import Trace, compare

LOSSES, RATES = (8, 4, 2, 1), (0.4, 0.3, 0.2, 0.1)


def run(losses=LOSSES, rates=RATES):
    return Trace({update: {"loss": losses[update - 1], "lr": rates[update - 1]} for update in range(1, 5)})


@pytest.mark.parametrize(
    ("resumed", "verdict", "named"),
    [
        (run(), "exact", []),
        (run((8, 4, 2, 3), (0.4, 0.3, 0.4, 0.3)), "inexact", ["The scheduler's state: update 3 used the rate 0.4,"]),
        (run((8, 4, 2, 3)), "inexact", ["The optimizer's state: update 3 is right"]),
        (run((8, 4, 5, 3)), "inexact", ["A random state, the position in the data"]),
        (run((9, 5, 3, 2)), "not_deterministic", []),
    ],
    ids=["nothing", "the rate", "momentum", "the data", "the seed"],
)
def test_what_a_script_forgets_is_named(resumed, verdict, named):
    found = compare(run(), resumed, stop=2)

    assert (found.verdict, len(found.missing)) == (verdict, len(named))
    assert all(said.startswith(words) for said, words in zip(found.missing, named, strict=True))
