"""What jobs and commands do about records that a later release has written."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from support.waiting import until, until_dead

from orchestrator.armdir.directory import ArmDirectory
from trainonce.storage import Storage

UNKNOWN = {"kind": "archive", "time": 0, "by": "someone", "reason": "Archived.", "for_good": True}


@contextmanager
def with_an_unknown_request(lab):
    directory = ArmDirectory(Path(lab.show()["directory"]), in_a_job=True)
    assert Storage().create(directory.paths.request(1), UNKNOWN)
    try:
        yield directory
    finally:  # or the arm could not be cleaned up
        Storage().replace(directory.paths.request(1), {**UNKNOWN, "kind": "cancel"})


def test_a_job_saves_and_stops_at_a_request_of_an_unknown_kind_and_its_standby_trains_nothing(lab):
    lab.tally(total=10**6, pace=0.05)
    lab.submit()
    lab.await_training()
    supervisor = lab.processes()[0]

    with with_an_unknown_request(lab) as directory:
        until_dead([supervisor])
        until(lambda: not directory.history().open_numbers, "the standby to leave")

    first, standby = directory.history().allocations
    assert (first.ending.outcome, first.ending.code) == ("cancelled", "saved_and_stopped")
    assert first.ending.sealed == max(lab.trained())
    assert (standby.started, standby.ending.outcome) == (True, "unused")  # only a later release may withdraw it
    assert len({entry["job"] for entry in lab.record()}) == 1
    logs = [directory.allocation(number).supervisor_log for number in (1, 2)]
    until(lambda: all("of the kind 'archive'" in log.read_text() for log in logs), "both jobs to say why they left")
    assert not any("Traceback" in log.read_text() for log in logs)


def test_a_job_that_cannot_read_the_arms_records_says_so_in_one_line(lab):
    lab.tally()
    lab.submit("--hold")
    folder = Path(lab.show()["directory"])
    ArmDirectory(folder).paths.request(1).write_text('{"format": 1, "kind": "cancel", "ti')

    done = subprocess.run([sys.executable, "-m", "orchestrator.job", folder, "1", "1"], capture_output=True, text=True)

    (line,) = done.stdout.splitlines()
    assert (done.returncode, done.stderr, "000001.json is damaged" in line) == (1, "", True)


def test_a_command_that_is_older_than_a_request_says_to_upgrade_and_writes_nothing(lab):
    lab.tally()
    lab.submit("--hold")

    with with_an_unknown_request(lab) as directory:
        for verb in (["resume"], ["cancel"], ["restart", "--yes"]):
            said = lab.cli(*verb, "a", expect=1)
            assert "of the kind 'archive', which this release does not know. Upgrade trainonce." in said.err
        shown = lab.show()

    assert (len(directory.history().requests), directory.history().allocations) == (1, ())
    assert (shown["state"], "Upgrade trainonce" in shown["reason"]) == ("held", True)
    assert "Upgrade trainonce" in shown["next_step"]
