"""Labels, the archive, rename, delete, du and clean."""

import io
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import campaigns
from support.campaigns import on_disk, states, trained

from orchestrator.armdir import usage
from orchestrator.service import reconciler

pytestmark = pytest.mark.processes
ARMS = {"a": {"until": 4}, "b": {"seed": 1}}


def two_arms(lab):
    """One that is complete, and one that has failed."""
    campaigns.write(lab, arms=ARMS, checkpoints={"every": 1}, tags=["first"], policy={"max_failures": 1})
    lab.plant("crash-b-1")
    lab.submit()
    lab.wait("failed", "b")
    return Path(lab.wait()["directory"])


@pytest.fixture
def folder(arranged):
    return arranged(two_arms)


def test_tags_and_notes_come_from_the_file_and_the_verbs_and_outlive_the_database(lab, folder, monkeypatch):
    lab.cli("tag", "a", "paper", "größe")
    lab.cli("tag", "c", "first", "--remove")
    lab.cli("note", "a", "=1+1\n<b>two lines</b>")
    assert "Nothing to change" in lab.cli("tag", "a", "paper").out
    assert "no space or comma" in lab.cli("tag", "a", "two words", expect=2).err
    assert "at most 4,000" in lab.cli("note", "a", "x" * 4001, expect=2).err
    campaigns.write(lab, arms=ARMS, checkpoints={"every": 1}, tags=["first", 2026], policy={"max_failures": 1})
    lab.submit("a", "--amend")

    monkeypatch.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
    lab.cli("reindex", lab.project / "runs")

    assert (lab.show()["tags"], lab.show()["note"]) == (["2026", "größe", "paper"], "=1+1\n<b>two lines</b>")
    assert states(lab, "--tag", "paper") == states(lab, "--state", "completed") == {"a": "completed"}
    assert (states(lab, "--tag", "first"), trained(lab)) == ({}, [1, 2, 3, 4])


def test_an_archived_arm_leaves_the_lists_still_is_a_twin_and_comes_back_at_a_resume(lab, folder, api):
    lab.cli("archive", "b")
    overview = api.get("/api/v1/overview").json()
    assert (overview["needing_attention"], [each["name"] for each in overview["arms"]]) == (0, ["a"])
    assert list(states(lab)) == list(states(lab, "c")) == [each["name"] for each in lab.json("results")] == ["a"]
    assert (list(states(lab, "b")), list(states(lab, "--archived"))) == (["b"], ["a", "b"])
    assert lab.cli("wait", "c").status == 0
    assert "same science and code as c/b" in lab.submit("--set", "campaign=d", "b", expect=3).err

    lab.cli("archive", "c", "--undo")
    assert lab.show("b")["next_step"]
    lab.cli("archive", "b")
    lab.plant("pause-b-1")
    lab.cli("resume", "b")
    assert list(states(lab)) == ["a", "b"]
    assert "has not ended" in lab.cli("archive", "b", expect=3).err
    for verb in (["delete", "c", "--yes"], ["rename", "b", "other"]):
        assert "c/b has a job" in lab.cli(*verb, expect=3).err
    assert folder.exists()


def test_a_renamed_arm_keeps_its_history_trains_on_and_frees_its_name(lab, folder, monkeypatch):
    assert "exists already" in lab.cli("rename", "a", "b", expect=3).err
    assert "neither a slash" in lab.cli("rename", "a", "../x", expect=2).err

    lab.cli("rename", "a", "base")

    assert (folder.exists(), lab.show("base")["directory"]) == (False, str(folder.with_name("base")))
    assert lab.checkpoints(arm="base") == [3, 4]
    lab.cli("amend", "base", "--set", "until=6")
    paths = [each["path"] for each in lab.wait(arm="base")["checkpoints"]]
    assert trained(lab) == [1, 2, 3, 4, 5, 6]  # {{arm}} is what it was
    assert "same science and code as c/base" in lab.submit("a", expect=3).err
    lab.submit("a", "--set", "seed=7", "--hold")
    monkeypatch.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
    lab.cli("reindex", lab.project / "runs")
    assert [(each["path"], each["status"]) for each in lab.show("base")["checkpoints"]] == [
        (each, "valid") for each in paths
    ]


def test_an_arm_that_had_several_jobs_before_it_was_renamed_is_reindexed(lab, folder, monkeypatch):
    lab.cli("amend", "a", "--set", "until=5")
    lab.wait()
    lab.cli("rename", "a", "base")
    before = lab.show("base")["checkpoints"]

    monkeypatch.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
    lab.cli("reindex", lab.project / "runs")

    assert lab.show("base")["checkpoints"] == before
    assert [Path(each["path"]).parents[2].name for each in before] == ["base", "base"]


@pytest.mark.parametrize("step", [(reconciler, "_move"), (Path, "rename")], ids=["before the move", "in the move"])
def test_a_rename_that_is_cut_short_is_finished_by_the_next_look(lab, folder, step):
    with mock.patch.object(*step, side_effect=KeyboardInterrupt):
        lab.cli("rename", "a", "base", expect=130)
    assert (states(lab)["base"], lab.checkpoints(arm="base"), folder.exists()) == ("completed", [3, 4], False)


def test_delete_asks_frees_the_name_and_the_science_and_follows_no_link(lab, folder, monkeypatch, database_url):
    lab.cli("reindex", lab.project / "runs")
    precious = lab.write("../precious/data.txt", "mine")
    (folder / "attempt-1/output/data").symlink_to(precious.parent)
    (folder / "attempt-1/output/checkpoint-4").chmod(0o500)
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    assert "add --yes" in lab.cli("delete", "a", expect=2).err
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    assert str(folder) in lab.cli("delete", "a", expect=1).err
    newest = max(each["id"] for each in lab.json("events", "c"))

    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert "Deleted 2 arms" in lab.cli("delete", "c").out

    assert (sorted(path.name for path in folder.parent.iterdir()), precious.read_text()) == ([".gitignore"], "mine")
    assert (states(lab), list(lab.home.glob("records/*"))) == ({}, [])
    assert "new: held" in lab.submit("--hold").out
    assert min(each["id"] for each in lab.json("events", "a")) > newest  # or a follower and the alerts would miss it


def test_a_delete_that_is_cut_short_and_one_of_a_folder_removed_by_hand_are_finished(lab, folder):
    def stop_at_the_tree(path, remove=usage.remove):
        if path.name.startswith(".deleted") and path.exists():
            raise KeyboardInterrupt
        remove(path)

    with mock.patch.object(usage, "remove", stop_at_the_tree):
        lab.cli("delete", "a", "--yes", expect=130)
    shutil.rmtree(folder.with_name("b"))
    lab.cli("delete", "a", "b", "--yes")
    assert (sorted(path.name for path in folder.parent.iterdir()), states(lab)) == ([".gitignore"], {})


def test_a_duplicate_inherits_the_science_and_what_another_arm_reads_stays(lab, folder):
    lab.submit("a", "--set", "campaign=twin", "--duplicate", "again", "--hold")
    lab.submit("a", "--set", "campaign=next", "--from", folder / "attempt-1/output", "--hold")
    assert "next/a has yet to read" in lab.cli("delete", "c/a", "--yes", expect=3).err
    assert lab.json("clean", "c", "--dry-run") == []
    lab.cli("delete", "c/a", "next", "--yes")
    assert "same science and code as twin/a" in lab.submit("a", expect=3).err


def test_du_counts_by_kind_and_clean_frees_only_what_nothing_needs(lab, folder):
    lab.cli("amend", "a", "--set", "checkpoints.pin=[5]", "--set", "until=8")
    lab.wait()
    lab.cli("rollback", "a", "--to", 7)
    lab.wait()
    outside = lab.write("../outside/checkpoint-1/weights", "mine")
    (folder / "attempt-1/quarantine/link").symlink_to(outside.parent)
    (folder / "attempt-1/output/notes.txt").write_text("the script's own")
    megabytes = {kind: size >> 20 for kind, size in lab.json("du", "a")[0]["kinds"].items()}
    assert megabytes == {"checkpoints": 4, "set_aside": 1, "output": 0, "code": 0, "logs": 0}
    assert lab.cli("du").out.splitlines()[-1].startswith("(all)")

    listed = lab.json("clean", "--dry-run")
    assert (sorted(each["kind"] for each in listed), on_disk(lab)) == (
        ["checkpoints", "set_aside", "set_aside"],
        [4, 5, 7, 8],
    )
    assert lab.json("clean", "--yes") == listed

    assert (on_disk(lab), lab.checkpoints(), outside.read_text()) == ([4, 5, 8], [4, 5, 8], "mine")
    assert (folder / "attempt-1/output/notes.txt").exists()
    assert "nothing to free" in lab.cli("clean").out


def test_clean_takes_the_checkpoints_of_a_restarted_attempt_but_for_its_end_while_the_next_trains(lab, folder):
    lab.plant("pause-a-3")
    lab.cli("restart", "a")
    lab.reached("pause-a-3")
    assert [Path(each["path"]).relative_to(folder).as_posix() for each in lab.json("clean", "--yes")] == [
        "attempt-1/output/checkpoint-3"
    ]
    assert ((folder / "attempt-1/output/checkpoint-4").exists(), on_disk(lab)[-1]) == (True, 2)


def test_an_arm_that_has_left_is_archived_here_and_can_still_come_back(lab, folder, monkeypatch):
    lab.cli("handoff", "a", "--out", lab.folder / "out", "--to", "anyone")
    lab.cli("archive", "a")
    lab.cli("tag", "c/a", "gone")
    assert (list(states(lab)), lab.show()["tags"]) == (["b"], ["first", "gone"])
    with monkeypatch.context() as there:
        there.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
        lab.cli("adopt", lab.folder / "out", "--set", f"root={lab.folder}/there")
        lab.cli("handoff", "a", "--out", lab.folder / "back", "--to", "anyone")
    lab.cli("adopt", lab.folder / "back")
    assert states(lab)["a"] == "completed"


def test_deleting_an_arm_whose_output_is_a_link_says_where_its_files_stay(lab):
    campaigns.write(lab, "--total 2")
    lab.submit()
    output = Path(lab.wait()["output"])
    output.symlink_to(output.rename(lab.folder / "elsewhere"))

    assert f"the files in {lab.folder / 'elsewhere'} stay" in lab.cli("delete", "a", "--yes").out
    assert (lab.folder / "elsewhere/checkpoint-2").is_dir()
