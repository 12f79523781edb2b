"""Branches: queued by their parent's job, from a checkpoint that is kept for them, and told what became of it."""

import os
from pathlib import Path

from support import campaigns
from support.campaigns import on_disk, states, trained, weight
from support.waiting import until

COOLDOWN = {"from": "trunk@4", "until": 7, "params": {"decay": 5}}


def test_a_cooldown_begins_while_its_trunk_trains_and_ends_as_one_unbroken_run_would(lab):
    arms = {
        "cooldown": COOLDOWN,
        "trunk": {},
        "further": {"from": "cooldown", "until": 9, "params": {"decay": 5}},
        "unbroken": {"until": 9, "params": {"decay": 5}},
    }
    campaigns.write(lab, arms=arms, checkpoints={"every": 3})
    for name in ("pause-trunk-2", "pause-trunk-8", "pause-cooldown-5"):
        lab.plant(name)
    lab.submit()
    waiting = lab.show("cooldown")
    assert (waiting["state"], waiting["reason"]) == ("queued", "Waiting for update 4 of c/trunk.")
    assert (lab.allocations("cooldown"), waiting["origin"]) == ([], {"arm": "c/trunk", "update": 4})
    assert "waiting for update 4" in lab.cli("join", "cooldown", expect=3).err

    lab.lift("pause-trunk-2")
    lab.reached("pause-cooldown-5")  # with no command run
    ours, theirs = (Path(lab.show(arm)["output"], "checkpoint-4") for arm in ("cooldown", "trunk"))
    shared = {name: os.path.samefile(ours / name, theirs / name) for name in ("ballast", "model.safetensors")}
    assert shared == {"ballast": True, "model.safetensors": False}
    lab.lift("pause-cooldown-5")
    lab.lift("pause-trunk-8")
    lab.cli("wait", "c")

    assert (trained(lab, "cooldown"), trained(lab, "further")) == ([5, 6, 7], [8, 9])
    assert weight(lab, "further") == weight(lab, "unbroken")
    assert (on_disk(lab, "trunk"), on_disk(lab, "cooldown")) == ([4, 9, 10], [6, 7])
    assert lab.show("cooldown")["warnings"] == []
    assert "Nothing is new" in lab.submit().out

    lab.cli("restart", "cooldown")
    assert (lab.wait(arm="cooldown")["update"], trained(lab, "cooldown")) == (7, [5, 6, 7] * 2)


def test_a_branch_stops_and_goes_on_with_its_parent(lab):
    campaigns.write(lab, arms={"trunk": {}, "cooldown": COOLDOWN}, checkpoints={"every": 2})
    lab.plant("crash-trunk-3")
    lab.submit()
    shown = lab.wait("failed", "cooldown")
    assert (shown["code"], "update 4 of c/trunk, which has failed" in shown["reason"]) == ("no_origin", True)

    lab.lift("crash-trunk-3")
    lab.plant("pause-trunk-3")
    lab.cli("resume", "trunk")
    assert states(lab)["cooldown"] == "queued"
    lab.reached("pause-trunk-3")
    lab.cli("cancel", "trunk", "--now")
    assert "which was cancelled" in lab.wait("cancelled", "cooldown")["reason"]

    lab.lift("pause-trunk-3")
    lab.cli("resume", "trunk")
    assert (lab.wait(arm="cooldown")["update"], trained(lab, "cooldown")) == (7, [5, 6, 7])


def test_a_mended_trunk_takes_its_waiting_branch_along_at_a_plain_submit(lab):
    campaigns.write(lab, "--lr oops", arms={"trunk": {}, "cooldown": COOLDOWN}, policy={"max_failures": 1})
    lab.submit()
    lab.wait("failed", "cooldown")
    campaigns.write(lab, arms={"trunk": {}, "cooldown": COOLDOWN})
    lab.submit()
    assert (lab.wait(arm="cooldown")["update"], weight(lab, "cooldown")) == (7, 4.875)


def test_a_branch_never_begins_from_an_origin_that_is_gone_changed_or_rolled_back(lab):
    arms = {"trunk": {}}
    campaigns.write(lab, arms=arms, checkpoints={"every": 2, "pin": [2, 4, 6]})
    lab.submit()
    output = Path(lab.wait(arm="trunk")["output"])
    arms |= {"late": {"from": "trunk@3"}, "damaged": {"from": "trunk@2"}, "held": {"from": "trunk@6"}}
    campaigns.write(lab, arms=arms, checkpoints={"every": 2, "pin": [2, 4, 6]})
    (output / "checkpoint-2/ballast").write_bytes(bytes(1 << 20))
    lab.submit("held", "--hold")
    lab.submit("late", "damaged", expect=1)

    assert "past that update and has no checkpoint of it. It has: 2, 4, 6, 8, 10" in lab.show("late")["reason"]
    assert "ballast has changed" in lab.wait("failed", "damaged")["reason"]
    assert "has yet to read" in lab.cli("delete", "trunk", "--yes", expect=3).err

    lab.plant("pause-trunk-5")
    lab.cli("rollback", "trunk", "--to", 4, "--set", "params.lr=2", "--accept", "faster")
    lab.cli("resume", "held")
    assert "was rolled back to update 4, so this waits" in lab.show("held")["reason"]
    lab.lift("pause-trunk-5")
    assert (lab.wait(arm="held")["update"], weight(lab, "held")) == (10, 4 + 2 * 2 + 4)
    assert trained(lab, "late") == trained(lab, "damaged") == []


def test_branches_follow_a_rename_and_are_told_of_a_deletion_and_a_move(lab):
    names = ("renamed", "deleted", "moved")
    arms = {name: {"seed": seed} for seed, name in enumerate(names)}
    arms |= {f"of-{name}": {**COOLDOWN, "from": f"{name}@4"} for name in names}
    campaigns.write(lab, arms=arms)
    lab.submit("--hold")
    lab.cli("resume", *(f"of-{name}" for name in names))
    assert (
        "has not taken its copy"
        in lab.cli("handoff", "of-moved", "--out", lab.folder / "b", "--to", "anyone", expect=3).err
    )

    lab.cli("rename", "renamed", "trunk")
    lab.cli("rename", "of-renamed", "cooldown")
    assert "of-deleted branches from it, and will fail" in lab.cli("delete", "deleted", "--yes").out
    lab.cli("handoff", "moved", "--out", lab.folder / "bundle", "--to", "anyone")

    assert "which has been deleted" in lab.wait("failed", "of-deleted")["reason"]
    assert "which was handed off" in lab.wait("failed", "of-moved")["reason"]
    lab.cli("resume", "trunk")
    until(lambda: trained(lab, "of-renamed") == [5, 6, 7], "the branch, with no command run")
    assert lab.wait(arm="cooldown")["origin"]["arm"] == "c/trunk"


def test_waiting_branches_take_no_turn(lab):
    arms = {"trunk": {"until": 5}, "cooldown": COOLDOWN, "other": {"seed": 1, "until": 2}}
    campaigns.write(lab, arms=arms, policy={"max_running": 1})
    lab.submit()
    until(lambda: trained(lab, "cooldown") == [5, 6, 7] and trained(lab, "other") == [1, 2], "all, with no command run")
    assert lab.cli("wait", "c").status == 0


def test_a_neighbouring_file_with_grids_and_branches_is_not_code(lab):
    campaigns.write(lab)
    lab.submit("--hold")
    lab.write("one.yaml", "campaign: one\ninclude: other.yaml\ngrid: {lr: [1, 2]}\ntags: [x]\n")
    lab.write("two.yaml", "campaign: two\ncommand: x\narms: {a: {grid: {lr: [1]}}, b: {from: a@1, note: y}}\n")
    assert "Nothing is new" in lab.submit("--hold").out


def test_a_branch_is_no_other_experiment_for_a_rename_and_keeps_its_attempt_when_its_parent_is_gone(lab):
    campaigns.write(lab, arms={"trunk": {}, "a": COOLDOWN})
    lab.submit()
    lab.cli("wait", "c")
    lab.cli("rename", "trunk", "base")
    campaigns.write(lab, arms={"base": {}, "a": {**COOLDOWN, "from": "base@4"}})
    assert "differs" not in lab.cli("resume", "a").out
    lab.cli("delete", "base", "--yes")

    assert "not here any more" in lab.cli("restart", "a", expect=3).err
    assert (lab.show()["state"], len(lab.show()["attempts"])) == ("completed", 1)
