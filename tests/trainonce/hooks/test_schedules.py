"""A branch with a schedule of its own ends as one unbroken run with that schedule would."""

import pytest
from support import loops

CONSTANT = "--lr_scheduler_type constant_with_warmup"
COOLING = """--lr_scheduler_type warmup_stable_decay --lr_scheduler_kwargs '{"num_decay_steps": 5}'"""


@pytest.mark.parametrize(
    ("framework", "stable", "cooling"),
    [
        ("transformers", {"flags": f"{CONSTANT} --max_steps 14"}, {"flags": COOLING}),
        *(
            (name, {"launcher": "env RATE_DROPS_AT=99 python3"}, {"launcher": "env RATE_DROPS_AT=8 python3"})
            for name in ("lightning", "accelerate")
        ),
    ],
)
def test_a_cooldown_from_the_middle_of_an_epoch(lab, forked, framework, stable, cooling):
    trunk, cooldown = (loops.command(lab, framework, **each) for each in (stable, cooling))
    lab.campaign(arms={"a": {"command": trunk, "until": 8}, "b": {"command": cooldown, "from": "a@7"}})
    lab.submit()
    lab.wait()

    shown = lab.wait(arm="b")

    assert (shown["warnings"], lab.allocations("b")[0]["first_update"], shown["update"]) == ([], 8, 12)
    assert loops.weights(lab) == loops.weights_without_us(lab, cooldown)
