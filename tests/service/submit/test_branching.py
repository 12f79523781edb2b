"""A branch that is asked for through the API, with no campaign file."""

from pathlib import Path

import pytest
from support import campaigns
from support.campaigns import trained, weight

ARMS = "/api/v1/campaigns/c/arms"


def save(lab, arm, name):
    """A submit only looks for the folder."""
    Path(lab.show(arm)["output"], name).mkdir(parents=True)


@pytest.fixture
def branch(lab, api):
    """Branches from update 4 of a held arm of a grid."""
    lab.write("train.py", "print(1)\n")
    keys = {"until": 8, "tags": ["paper"], "note": "The trunk.", "arms": {"a": {"grid": {"lr": [0.5]}}}}
    lab.campaign(command="python3 train.py {{params.lr}}", checkpoints={"path": "step-{update}"}, **keys)
    lab.submit("--hold")
    save(lab, "a", "step-4")

    def send(status=200, **body):
        reply = api.post(f"{ARMS}/a-lr=0.5/branches", json={"name": "b", "update": 4, "hold": True, **body})
        assert reply.status_code == status, reply.text
        return reply.json() if status == 200 else reply.json()["detail"]

    return send


@pytest.mark.processes
def test_it_trains_from_its_origin_under_its_own_name_and_ends_as_one_unbroken_run_would(lab, api):
    arms = {"first": {"until": 4}, "unbroken": {"until": 7, "params": {"decay": 5}}}
    campaigns.write(lab, arms=arms)
    lab.submit()
    lab.cli("wait", "c")
    lab.cli("rename", "first", "trunk")

    body = {"name": "cooldown", "update": 4, "set": ["until=7", "params.decay=5"]}
    assert api.post(f"{ARMS}/trunk/branches", json=body).status_code == 200

    assert lab.wait(arm="cooldown")["origin"] == {"arm": "c/trunk", "update": 4}
    assert (trained(lab, "cooldown"), weight(lab, "cooldown")) == ([5, 6, 7], weight(lab, "unbroken"))


def test_the_plan_says_how_it_differs_and_what_was_planned_is_recorded_once(lab, branch):
    changes = {"set": ["params.lr=3e-4", "until=12"]}
    stale = branch(dry_run=True, **changes)["fingerprint"]
    lab.write("train.py", "print(2)\n")
    assert "changed since the plan" in branch(409, confirm=stale, **changes)

    plan = branch(dry_run=True, **changes)
    assert plan["arms"][0]["notes"][:4] == [
        "Differs from c/a-lr=0.5: params.lr: 0.5 -> 0.0003",
        "Differs from c/a-lr=0.5: until: 8 -> 12",
        "Differs from c/a-lr=0.5: code: train.py (changed)",
        "It takes today's code, which is not what its parent ran.",
    ]
    assert campaigns.states(lab) == {"a-lr=0.5": "held"}

    sent = [branch(confirm=plan["fingerprint"], **changes)["arms"][0] for _ in range(2)]
    assert [(each["new"], each["state"]) for each in sent] == [(True, "held"), (False, "held")]
    shown = lab.show("b")
    assert (shown["tags"], shown["note"], shown["submit"], shown["params"]) == ([], None, None, {"lr": 3e-4})
    assert list(campaigns.states(lab, "a")) == ["a-lr=0.5"]


def test_a_twin_needs_a_reason_and_a_name_is_not_taken_twice(lab, branch):
    assert "so it trains on as that arm would" in branch()["arms"][0]["notes"][0]
    assert "same science and code as c/b" in branch(409, name="again")
    branch(name="again", duplicate="To see the noise.")
    assert lab.show("again")["duplicate_reason"] == "To see the noise."
    assert "c/b exists already" in branch(409, set=["until=9"])
    assert "c/a-lr=0.5 exists already" in branch(409, name="a-lr=0.5")


def test_what_could_not_train_is_refused_with_the_way_on(lab, branch):
    assert "no checkpoint of update 3. It has: 4." in branch(422, update=3)
    assert "Give it a later end, such as --set until=5" in branch(422, set=["until=4"])
    assert "cannot go from 1 rank to 2" in branch(409, set=["resources.ranks=2"])
    assert "campaign cannot be set" in branch(422, set=["campaign=d"])
    assert "cannot be the branch's name" in branch(422, name="../b")
    assert list(campaigns.states(lab)) == ["a-lr=0.5"]


def test_the_built_in_trainer_may_get_another_schedule_but_no_other_model(lab, api):
    lab.write("text.txt", "abcdefgh" * 4000)
    model = {"gpt": {"layers": 1, "width": 16, "heads": 1}}
    lab.campaign(trainer={"model": model, "data": "text.txt", "schedule": {"updates": 4}})
    lab.submit("--hold")
    save(lab, "a", "checkpoint-4")

    def send(*changes):
        return api.post(f"{ARMS}/a/branches", json={"name": "b", "update": 4, "set": changes, "hold": True}).json()

    assert "--set trainer.schedule.updates=5" in send()["detail"]
    assert "another trainer.model" in send("trainer.schedule.updates=6", "trainer.model.gpt.layers=2")["detail"]
    assert send("trainer.schedule.updates=6")["arms"][0]["until"] == 6
