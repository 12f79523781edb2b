"""Going on from an earlier checkpoint."""

from pathlib import Path
from unittest import mock

import pytest
from support import campaigns
from support.campaigns import evaluations, graded, grading, on_disk, trained, weight
from support.waiting import until

from trainonce.saving.checkpoints import Checkpoints

pytestmark = pytest.mark.processes
KEPT = {"every": 2, "keep": "all"}


def completed(lab):
    campaigns.write(lab, "--total 6", checkpoints=KEPT)
    lab.submit()
    lab.wait()


def set_aside(lab):
    folder = Path(lab.show()["output"]).with_name("quarantine")
    return sorted(int(path.name.split("-")[1]) for path in folder.iterdir())


def test_a_running_arm_is_stopped_and_goes_on_at_another_rate_with_nothing_deleted(lab):
    campaigns.write(lab, checkpoints=KEPT, evaluate=grading(lab, every=2))
    lab.plant("pause-a-8")
    lab.submit()
    lab.reached("pause-a-8")
    until(lambda: evaluations(lab) == dict.fromkeys((2, 4, 6), "completed"), "its evaluations")
    lab.plant("pause-a-3")

    said = lab.cli("rollback", "a", "--to", 2, "--set", "params.lr=0.25", "--accept", "a spike").out

    assert "Rolled back to update 2" in said
    assert (lab.show()["update"], lab.checkpoints(), set_aside(lab)) == (2, [2], [4, 6])
    assert lab.json("results", "a")[0]["metrics"] == {"loss": 0.5, "lr": 1, "rare": 1, "score": -2, "weight": 2}
    lab.lift("pause-a-3")
    lab.lift("pause-a-8")
    shown = lab.wait()
    assert (weight(lab), trained(lab), shown["warnings"]) == (4, [*range(1, 8), *range(3, 11)], [])
    assert [each["metrics"].get("weight") for each in lab.json("updates", "a")][1::2] == [2, 2.5, 3, 3.5, 4]
    assert sum(not each["counts"] for each in lab.json("updates", "a", "--redone")) == 5
    assert (graded(lab), shown["evaluations"]) == ([2, 4, 4, 6, 6, 8, 10], {"completed": 5})
    assert not lab.events("fell_back")
    assert "stays as amended" in lab.submit().out


def test_a_completed_arm_trains_its_end_again_and_a_reindex_sees_the_same(lab, arranged, monkeypatch):
    arranged(completed)
    lab.cli("rollback", "a", "--to", 4)
    before = lab.wait()
    assert (trained(lab), on_disk(lab), set_aside(lab), weight(lab)) == ([*range(1, 7), 5, 6], [2, 4, 6], [6], 6)

    monkeypatch.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
    lab.cli("reindex", lab.project / "runs")
    assert {key: lab.show()[key] for key in ("update", "checkpoints")} == {
        "update": 6,
        "checkpoints": before["checkpoints"],
    }


def test_it_says_that_edited_code_is_not_taken(lab):
    completed(lab)
    lab.write("helper.py", "mended = True\n")
    assert "helper.py" in lab.cli("rollback", "a", "--to", 4).out


def test_one_that_is_cut_short_before_its_moves_is_finished_by_the_next_job(lab, arranged):
    arranged(completed)
    with mock.patch.object(Checkpoints, "set_aside", side_effect=KeyboardInterrupt):
        lab.cli("rollback", "a", "--to", 2, expect=130)
    assert lab.json("export", "a", "--out", lab.folder / "weights")[0]["update"] == 2
    assert (lab.wait()["update"], trained(lab)[6:], set_aside(lab)) == (6, [3, 4, 5, 6], [4, 6])


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        (["--to", 3], 2, "has no checkpoint of update 3. It has: 2, 4, 6."),
        (["--to", 2], 1, "ballast is missing"),
        (["--to", 4, "--set", "params.lr=2"], 3, "only with --accept REASON"),
        (["--to", 4, "--set", "until=3"], 3, "and end at 3"),
        (["--to", 4, "--skip", "5-6"], 2, "--skip is for the built-in trainer"),
        (["--to", 4, "--skip", "2-6"], 2, "--skip takes updates after 4"),
    ],
)
def test_one_that_cannot_be_made_changes_nothing(lab, arranged, options, status, said):
    arranged(completed)
    Path(lab.show()["output"], "checkpoint-2/ballast").unlink()
    assert said in lab.cli("rollback", "a", *options, expect=status).err
    assert (lab.show()["state"], on_disk(lab)) == ("completed", [2, 4, 6])


def test_a_branch_keeps_the_trunk_of_its_seed_when_a_rollback_has_changed_a_value_of_the_grid(lab):
    arms = {"trunk": {"grid": {"lr": [1]}}, "cool": {"grid": {"lr": [1]}, "from": "trunk@2", "until": 3}}
    campaigns.write(lab, "--total 4", checkpoints=KEPT, seeds=[1, 2], arms=arms)
    lab.submit()
    lab.cli("wait", "c")
    lab.cli("rollback", "trunk-lr=1-s1", "--to", 2, "--set", "params.lr=0.5", "--accept", "a spike")
    lab.cli("wait", "c")

    assert "Nothing is new" in lab.submit().out
    assert lab.show("cool-lr=1-s1")["origin"] == {"arm": "c/trunk-lr=1-s1", "update": 2}


def test_an_arm_that_drops_to_another_arms_rate_is_no_twin_of_it_and_its_group_has_its_own_name(lab):
    grid = {"checkpoints": KEPT, "seeds": [1, 2]}
    campaigns.write(lab, "--total 4", arms={"a": {"grid": {"lr": [1]}}, "b": {"params": {"lr": 2}}}, **grid)
    lab.submit()
    lab.cli("wait", "c")

    lab.cli("rollback", "a-lr=1-s1", "--to", 2, "--set", "params.lr=2", "--accept", "a spike")
    lab.cli("rollback", "b-s1", "--to", 2, "--set", "params.lr=3", "--accept", "a spike")
    lab.cli("wait", "c")
    lab.cli("amend", "b-s1", "--set", "params.decay=7", "--accept", "again")

    assert {each["name"] for each in lab.json("results", "a", "--group")} == {"a-lr=1-s1", "a-lr=1-s2"}
    campaigns.write(lab, "--total 4", arms={"fresh": {"params": {"lr": 3, "decay": 7}}}, **grid)
    assert [arm["new"] for arm in lab.json("submit", lab.file, "--dry-run")["arms"]] == [True, True]
