"""A purge takes old files and leaves the folders. A gap in the records is damage, never a shorter history."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.waiting import until

pytestmark = pytest.mark.processes


def cancelled_after_4(lab):
    lab.tally(total=6, until=4, checkpoints={"every": 2})
    lab.submit()
    folder = Path(lab.wait()["directory"])
    lab.plant("pause-5")
    lab.cli("amend", "a", "--set", "until=6")
    lab.reached("pause-5")
    lab.cli("cancel", "a", "--now")
    lab.wait("cancelled")
    lab.lift("pause-5")
    return folder


@pytest.fixture
def folder(arranged):
    return arranged(cancelled_after_4)


def purge(folder, pattern):
    files = [path for path in folder.glob(pattern) if path.is_file()]
    assert files
    for path in files:
        path.unlink()


def sql(lab, statement):
    with closing(sqlite3.connect(lab.home / "trainonce.db")) as database, database:
        return database.execute(statement).fetchall()


GAPS = ["control/*000002*", "control/*000001*", "attempt-1/allocations/0001/*", "attempt-1/allocations/*/*.json"]


@pytest.mark.parametrize("pattern", [*GAPS, "*arm*.json"])
def test_records_are_put_back_from_the_database_as_private_as_they_were(lab, folder, pattern):
    def records():
        names = ("arm", "0*", "intent", "submitted", "started", "outcome")
        return {path: path.stat().st_mode for name in names for path in folder.rglob(f"{name}.json")}

    before, outcomes = records(), lab.outcomes()
    purge(folder, pattern)

    assert (lab.show()["state"], lab.outcomes(), records()) == ("cancelled", outcomes, before)
    assert "put back from the database" in lab.events("restored")[0]


@pytest.mark.parametrize("pattern", GAPS)
def test_a_gap_that_the_database_cannot_fill_is_named_and_nothing_is_queued(lab, folder, pattern):
    sql(lab, "DELETE FROM records")
    purge(folder, pattern)

    shown = lab.show()

    assert (shown["state"], "is missing, and the database has no copy" in shown["reason"]) == ("cancelled", True)
    assert "is missing" in lab.cli("resume", "a", expect=1).err
    assert lab.allocations() == shown["attempts"][0]["allocations"]


@pytest.mark.parametrize("pattern", ["lease/*", "lease/??????", "lease/000001*"])
def test_it_trains_on_after_a_purge_of_its_lease(lab, folder, pattern):
    purge(folder, pattern)
    lab.cli("resume", "a")
    lab.wait()
    lab.assert_weights(6)


def test_show_does_not_call_a_checkpoint_valid_that_is_gone(lab, folder):
    purge(folder, "attempt-1/output/checkpoint-2/*")
    purge(folder, "attempt-1/output/checkpoint-4/rank-0")
    found = [(each["status"], each["problems"]) for each in lab.show()["checkpoints"]]
    assert found == [("invalid", ["it has no trainonce-seal.json"]), ("invalid", ["rank-0 is missing"])]


def test_an_arm_whose_folder_is_gone_says_so_and_is_not_made_again(lab, folder):
    shutil.rmtree(folder)
    shown = lab.show()
    assert ("Its directory is gone" in shown["reason"], bool(shown["next_step"]), folder.exists()) == (
        True,
        True,
        False,
    )
    assert lab.checkpoints() == []


def test_a_job_puts_back_the_records_that_were_purged_while_it_ran(lab):
    lab.tally(total=2, resources={"time": "1m"}, stop={"margin": "1m"})
    lab.plant("pause-1")
    lab.submit()
    lab.reached("pause-1")
    folder = lab.project / "runs/c/a"
    purge(folder, "attempt-1/allocations/0001/[is]*.json")
    purge(folder, "arm.json")

    lab.lift("pause-1")

    until((folder / "attempt-1/output/final-0").exists, "the next job to finish, with no command run")
    assert lab.wait()["update"] == 2


def test_a_damaged_database_is_named_and_rebuilt_from_the_roots(lab, folder):
    outcomes = lab.outcomes()
    with (lab.home / "trainonce.db").open("r+b") as file:
        file.seek(8192)
        file.write(b"\xff" * 200_000)
    assert "is damaged" in lab.cli("status", expect=1).err

    assert "The damaged database is now" in lab.cli("reindex").err

    assert (lab.show()["state"], lab.outcomes(), len(list(lab.home.glob("*.damaged-*")))) == ("cancelled", outcomes, 1)
    assert lab.cli("reindex").err == ""
