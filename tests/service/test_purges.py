"""A purge takes old files and leaves the folders. A gap in the records is damage, never a shorter history."""

import json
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


@pytest.mark.parametrize("source", ["the database", "the spare"])
@pytest.mark.parametrize("pattern", [*GAPS, "*arm*.json"])
def test_records_are_put_back_as_private_as_they_were(lab, folder, pattern, source):
    def records():
        names = ("arm", "0*", "intent", "submitted", "started", "outcome")
        return {path: path.stat().st_mode for name in names for path in folder.rglob(f"{name}.json")}

    before, outcomes = records(), lab.outcomes()
    purge(folder, pattern)
    purge(lab.home, "records/*/*") if source == "the database" else sql(lab, "DELETE FROM records")

    assert (lab.show()["state"], lab.outcomes(), records()) == ("cancelled", outcomes, before)
    assert "have been put back" in lab.events("restored")[0]


@pytest.mark.parametrize("pattern", GAPS)
def test_a_gap_that_no_copy_can_fill_is_named_and_nothing_is_queued(lab, folder, pattern):
    sql(lab, "DELETE FROM records")
    purge(lab.home, "records/*/*")
    purge(folder, pattern)

    shown = lab.show()

    assert (shown["state"], "is missing, and no copy is left" in shown["reason"]) == ("cancelled", True)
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


def test_an_arm_that_is_deleted_in_a_save_stays_so_until_it_is_restarted(lab):
    lab.tally(total=4, checkpoints={"every": 2})
    lab.plant("pause-3")
    lab.submit()
    lab.reached("pause-3")
    folder, (supervisor, *_) = Path(lab.show()["directory"]), lab.processes()
    folder.rename(lab.folder / "bin")
    (folder / "attempt-1/staging/x").mkdir(parents=True)
    supervisor.wait(60)
    lab.lift("pause-3")

    shown = lab.show()

    assert (shown["state"], shown["code"], (folder / "arm.json").exists()) == ("failed", "directory_gone", False)
    assert "trainonce restart c/a" in lab.cli("show", "a").out
    lab.cli("restart", "a")
    assert len(lab.wait()["attempts"]) == 2
    lab.assert_weights(4)


def test_an_arm_with_no_checkpoint_left_is_not_handed_off_and_is_told_to_restart(lab, folder):
    purge(folder, "attempt-1/output/*/*")
    assert "was left as it is" in lab.cli("handoff", "a", "--to", "anyone", "--out", lab.folder / "b", expect=1).err
    lab.cli("resume", "a")

    assert lab.wait("failed")["code"] == "no_checkpoint"

    assert lab.cli("show", "a").out.splitlines()[-2:] == [
        "  trainonce restart c/a  (from zero, with today's code)",
        "  trainonce delete c/a  (to be rid of it)",
    ]
    lab.cli("restart", "a")
    lab.wait()
    lab.assert_weights(6)


def test_a_standby_puts_back_the_records_that_were_purged_while_it_waited(lab, slurm):
    """Without the amendment it would train to 2, and nothing would show the gap."""
    lab.tally(total=6, until=2, resources={"sbatch": ["--begin=now+1hour"]})
    lab.submit()
    lab.cli("amend", "a", "--set", "until=4")
    folder, job = lab.project / "runs/c/a", lab.allocations()[-1]["job_id"]
    purge(folder, "**/*.json")

    slurm.run("scontrol", "update", f"job={job}", "StartTime=now")

    until((folder / "attempt-1/output/final-0").exists, "the job to finish, with no command run")
    lab.wait()
    lab.assert_weights(4)
    assert "control/000001.json" in lab.events("warning")[0]


def test_a_journal_that_was_purged_before_it_was_read_is_named(lab, folder):
    outcome = folder / "attempt-1/allocations/0001/outcome.json"
    record = json.loads(outcome.read_text())
    outcome.write_text(json.dumps({**record, "time": record["time"] - 3600}))
    purge(folder, "attempt-1/allocations/0001/journal.jsonl")
    (lab.home / "trainonce.db").unlink()

    lab.cli("reindex")

    assert "The journal of allocation 1 is gone" in lab.show()["warnings"][0]


@pytest.mark.parametrize("seen", [None, 0.5])
def test_an_arm_has_not_ended_until_this_host_sees_its_whole_journal(lab, seen):
    lab.tally(total=4)
    lab.submit()
    journal = Path(lab.wait()["directory"], "attempt-1/allocations/0001/journal.jsonl")
    whole = journal.read_bytes()
    journal.write_bytes(whole[: int(len(whole) * seen)]) if seen else journal.unlink()
    (lab.home / "trainonce.db").unlink()
    lab.cli("reindex")
    assert lab.json("status")[0]["state"] != "completed"

    journal.write_bytes(whole)

    assert [(arm["state"], arm["update"]) for arm in lab.json("status")] == [("completed", 4)]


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
