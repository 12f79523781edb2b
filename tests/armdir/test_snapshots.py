"""A purge of scratch takes single files of an arm's code. They are put back, or the arm says which are lost."""

import os
import shutil
from pathlib import Path

import pytest

from orchestrator.armdir import ignored, snapshots
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.workspace import provide_work_folder, restore_code
from trainonce.errors import ContractError

FILES = {"cfg.json": '{"lr": 3}', "pkg/model.py": "WIDTH = 8", "run.sh": "#!/bin/sh\nPYTHONPATH=src python3 x.py\n"}


class Arm:
    def __init__(self, lab):
        for name, text in FILES.items():
            lab.write(name, text)
        (lab.project / "run.sh").chmod(0o755)
        (lab.project / "latest.json").symlink_to("cfg.json")
        lab.campaign(command="sh run.sh")
        lab.submit("--hold")
        directory = ArmDirectory(Path(lab.show()["directory"]))
        self.history = directory.history()
        self.stored, self.own = self.history.spec.code_folder, lab.project
        self.work = self.provide()
        self.archives = {"root": self.stored.with_suffix(".zip"), "home": lab.home / "code" / f"{self.stored.name}.zip"}

    def provide(self):
        return provide_work_folder(self.history, {})

    def lose(self, *places):
        for place in places:
            if place in self.archives:
                self.archives[place].unlink()
            elif place == "own":  # its user has worked on
                for name in FILES:
                    (self.own / name).write_text("edited since")
            else:
                purge(getattr(self, place))


@pytest.fixture
def arm(lab):
    return Arm(lab)


def purge(folder):
    for path in [path for path in folder.rglob("*") if not path.is_dir()]:
        path.unlink()


def contents(folder):
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return {path: (path.read_bytes(), path.is_symlink(), os.access(path, os.X_OK)) for path in paths}


def test_with_nothing_gone_no_file_is_read_but_the_listing(arm):
    paths = [*contents(arm.stored), *contents(arm.work)]
    for path in paths:
        os.utime(path, (0, 0))
    assert snapshots.restore(arm.history) is None
    assert {path.stat().st_atime for path in paths} == {0}


@pytest.mark.parametrize(
    "lost",
    [("work", "own"), ("stored", "work", "own", "home"), ("stored", "work", "own", "root")],
    ids=["from the snapshot", "from the archive", "from the home"],
)
def test_what_is_gone_is_put_back_as_it_was(arm, lost):
    before = contents(arm.stored), contents(arm.work)
    arm.lose(*lost)

    said = snapshots.restore(arm.history)

    assert (contents(arm.stored), contents(arm.work)) == before
    assert "cfg.json, pkg/model.py, run.sh, latest.json" in said
    assert all(path.exists() for path in arm.archives.values())


@pytest.mark.parametrize("left", ["stored", "work", "own"])
def test_a_file_too_large_for_the_archive_comes_from_any_folder_that_has_it_unchanged(lab, monkeypatch, left):
    monkeypatch.setattr(snapshots, "SMALL", 0)
    arm = Arm(lab)
    for place in {"stored", "work", "own"} - {left}:
        (getattr(arm, place) / "cfg.json").unlink()

    snapshots.restore(arm.history)

    assert [(folder / "cfg.json").read_text() for folder in (arm.stored, arm.work)] == [FILES["cfg.json"]] * 2


def test_with_no_intact_copy_the_files_are_named_and_an_edited_one_is_not_taken(lab, monkeypatch):
    monkeypatch.setattr(snapshots, "SMALL", 0)
    arm = Arm(lab)
    arm.lose("stored", "work", "own")
    with pytest.raises(ContractError, match=r"no copy of them is left: cfg\.json, pkg/model\.py, run\.sh\."):
        snapshots.restore(arm.history)
    assert not (arm.work / "cfg.json").exists()


def test_what_the_script_has_changed_stays_and_nothing_is_written_through_a_link(arm, tmp_path):
    (arm.work / "cfg.json").write_text("the script's own")
    shutil.rmtree(arm.work / "pkg")
    (tmp_path / "elsewhere").mkdir()
    (arm.work / "pkg").symlink_to(tmp_path / "elsewhere")
    assert snapshots.restore(arm.history) is None
    assert ((arm.work / "cfg.json").read_text(), os.listdir(tmp_path / "elsewhere")) == ("the script's own", [])


def test_a_whole_snapshot_with_no_listing_gets_one(arm):
    arm.lose("root", "home")
    assert snapshots.restore(arm.history) is None
    arm.lose("stored", "work", "own")
    snapshots.restore(arm.history)
    assert (arm.work / "cfg.json").read_text() == FILES["cfg.json"]


def test_no_working_folder_is_made_of_a_snapshot_with_holes_and_no_listing_until_a_submit_mends_it(lab, arm):
    arm.lose("root", "home", "stored")
    assert "lacks 3 of its 3 files" in snapshots.restore(arm.history)
    shutil.rmtree(arm.work)
    with pytest.raises(ContractError, match="Submit the campaign file again"):
        snapshots.restore(arm.history)

    lab.submit("--hold")

    assert snapshots.restore(arm.history) is None
    assert (arm.provide() / "pkg/model.py").read_text() == FILES["pkg/model.py"]


@pytest.fixture
def with_ignored(lab):
    for name in ("local.json", "out/old.json"):
        os.utime(lab.write(name, "first"), (0, 10**9))
    lab.write(".gitignore", "local.json\nout/\n")
    return lambda: Arm(lab)


@pytest.mark.parametrize("original", ["edited", "purged"])
@pytest.mark.parametrize("gone", ["the copy", "the home's archive", "the whole working folder"])
def test_a_purged_copy_of_an_ignored_file_comes_back_as_it_first_was(lab, with_ignored, original, gone):
    arm = with_ignored()
    own = lab.project / "local.json"
    own.write_text("edited") if original == "edited" else own.unlink()
    (arm.work / "local.json").unlink()
    if gone == "the home's archive":
        next(lab.home.glob("code/ignored-*.zip")).unlink()
    if gone == "the whole working folder":
        purge(arm.work)

    assert restore_code(arm.history).endswith("put back: local.json.")

    assert (arm.provide() / "local.json").read_text() == "first"
    assert arm.work / "local.json" in ignored.untouched_copies(arm.work)


def test_an_ignored_output_that_the_script_deleted_stays_deleted(with_ignored):
    arm = with_ignored()
    (arm.work / "out/old.json").unlink()
    assert (restore_code(arm.history), (arm.provide() / "out/old.json").exists()) == (None, False)


def test_an_ignored_file_with_no_room_in_the_archive_is_copied_again_only_if_unchanged(lab, with_ignored, monkeypatch):
    monkeypatch.setattr(ignored, "MOST_ARCHIVED", 4)
    arm = with_ignored()
    (arm.work / "local.json").unlink()
    assert (restore_code(arm.history), (arm.provide() / "local.json").read_text()) == (None, "first")

    (arm.work / "local.json").unlink()
    lab.write("local.json", "edited")
    with pytest.raises(ContractError, match=r"local\.json has changed since it was copied"):
        arm.provide()


@pytest.mark.processes
def test_an_arm_outlives_a_purge_of_all_its_code_and_ours_between_two_jobs(lab):
    lab.tally(total=4, until=2)
    lab.submit()
    directory = Path(lab.wait()["directory"])
    shared = lab.project / "runs/.trainonce"
    for folder in (shared, *directory.glob("attempt-1/work-*")):
        purge(folder)
    (lab.project / "tally.py").write_text("raise SystemExit('edited since')")

    lab.cli("amend", "a", "--set", "until=4")

    lab.wait()
    lab.assert_weights(4)
    assert lab.events("warning") == ["Files of its code were gone, as after a purge, and have been put back: tally.py."]
