"""A command that starts a second training loop after the arm's own."""

import json


def test_the_same_script_started_twice_fails_the_arm_at_once_and_the_next_step_works(lab):
    once = json.loads(lab.tally(total=3).read_text())
    lab.campaign(**{**once, "command": f"{once['command']} && {once['command']}"})
    lab.submit()
    assert "called twice in one job" in lab.wait("failed")["reason"]
    assert (lab.outcomes(), lab.checkpoints()) == (["refused"], [3])

    reads = "python3 -c 'import trainonce; print(\"then read\", trainonce.attach().checkpoint.name)'"
    lab.campaign(**{**once, "command": f"{once['command']} && {reads}"})
    lab.submit("--accept", "one loop")

    lab.wait()
    assert (lab.trained(), "then read checkpoint-3" in lab.cli("logs", "a").out) == ([1, 2, 3], True)
