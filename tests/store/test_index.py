"""From an arm directory, written here by hand, to what the commands show. On SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import Journal
from orchestrator.model.records import Ending, Intent, Outcome, Start
from orchestrator.model.resources import Resources
from orchestrator.schemas.filters import UpdateQuery
from orchestrator.schemas.paging import every
from orchestrator.service.context import open_context
from orchestrator.service.service import Service
from orchestrator.service.settings import InstallationSettings
from orchestrator.store import index
from trainonce.entries import FreshEntry, ResumedEntry, SavedEntry, UpdateEntry
from trainonce.saving.seal import Seal, write_seal


class Past:
    def __init__(self, folder):
        self.directory = ArmDirectory(Path(folder))
        self.number = 0

    def begin(self, resumed_from):
        self.number += 1
        self.directory.intend(self.number, Intent(token=f"t{self.number}", name="a", time=1, resources=Resources()))
        self.directory.start(self.number, Start(time=2, job_id=f"{self.number}0", nodes="n1"))
        self.journal = Journal(self.directory.allocation(self.number).journal)
        self.journal.write(ResumedEntry(**self._checkpoint(resumed_from)) if resumed_from else FreshEntry())

    def train(self, first, last, saves=()):
        for update in range(first, last + 1):
            self.journal.write(UpdateEntry(update=update, metrics={"loss": self.number + update / 100}))
            if update in saves:
                self.journal.write(SavedEntry(message=f"Saved {update}.", **self._checkpoint(update)))

    def end(self, outcome, sealed):
        self.directory.end(self.number, Ending(outcome=Outcome(outcome), reason="So.", time=3, sealed=sealed))

    def _checkpoint(self, update):
        (path := self.directory.paths.attempt(1).output / f"checkpoint-{update}").mkdir(parents=True, exist_ok=True)
        write_seal(path, Seal(update, {}, {}))
        return {"update": update, "path": str(path), "size": 2**40}


@pytest.fixture
def past(lab, database_url, monkeypatch):
    """A held arm, so that nothing is queued, on a scheduler that gives no news."""
    monkeypatch.setattr("orchestrator.service.reconciler._observe", lambda *_: {})
    lab.campaign(command="true")
    lab.submit("--hold")
    past = Past(lab.show()["directory"])
    yield past
    monkeypatch.undo()


def counted(lab):
    return [(each["update"], each["allocation"]) for each in lab.json("updates", "a")]


def test_each_update_counts_once_through_a_kill_and_a_fallback(lab, past):
    past.begin(0)
    past.train(1, 5, saves=[2, 4])
    assert (lab.show()["update"], len(counted(lab))) == (5, 5)
    past.end("lost", sealed=4)
    assert (lab.show()["update"], len(counted(lab))) == (4, 4)

    past.begin(4)
    past.train(5, 6, saves=[6])
    past.end("time_limit", sealed=6)
    past.begin(2)
    assert lab.show()["update"] == 2
    past.train(3, 4)

    assert counted(lab) == [(1, 1), (2, 1), (3, 3), (4, 3)]
    assert [allocation["redone"] for allocation in lab.allocations()] == [3, 2, 0]
    assert sum(not each["counts"] for each in lab.json("updates", "a", "--redone")) == 5
    assert (lab.checkpoints(), lab.show()["metrics"]) == ([2], {"loss": 3.04})


def test_later_reports_merge_and_numbers_that_json_lacks_survive(lab, past):
    past.begin(0)
    past.train(1, 1)
    past.journal.write(UpdateEntry(update=1, metrics={"norm": "Infinity"}))
    lab.show()
    past.journal.write(UpdateEntry(update=1, metrics={"validation": "NaN"}))
    assert lab.json("updates", "a")[0]["metrics"] == {"loss": 1.01, "norm": "Infinity", "validation": "NaN"}


@pytest.mark.parametrize("count", [199, 200, 201, 450])
def test_updates_are_stored_whole_however_they_fall_into_statements(lab, past, count):
    past.begin(0)
    past.train(1, count)
    found = [(each["update"], each["metrics"]) for each in lab.json("updates", "a")]
    assert found == [(update, {"loss": 1 + update / 100}) for update in range(1, count + 1)]


def test_many_readers_in_many_batches_index_everything_once(lab, past, monkeypatch):
    monkeypatch.setattr(index, "BATCH", 40)
    past.begin(0)
    past.train(1, 300, saves=range(50, 301, 50))
    past.end("finished", sealed=300)

    def look(_):
        with Service(open_context(InstallationSettings.load(), "test")) as service:
            service.show("c", "a")
            updates = [
                each.update
                for each in every(lambda cursor: service.updates("c", "a", UpdateQuery(), cursor=cursor, limit=70))
            ]
            return updates, [each.kind for each in every(lambda cursor: service.events("c", "a", cursor, limit=4))]

    with ThreadPoolExecutor(4) as pool:
        for updates, kinds in pool.map(look, range(5)):
            assert updates == list(range(1, 301))
            assert sorted(kinds) == sorted(["submitted", "queued", "started", *["saved"] * 6, "ended", "state"])


def test_an_arm_is_found_by_any_of_its_names(lab, past):
    past.begin(0)
    lab.campaign(campaign="d", command="other {{seed}}", arms={"a": {"seed": 9}, "b_": {"seeds": [1, 2]}, "bx-s3": {}})
    lab.submit("--hold")
    lab.show("c/a")

    def found(name):
        return [f"{arm['campaign']}/{arm['name']}" for arm in lab.json("status", name)]

    assert found("c") == found("c/a") == found("10") == ["c/a"]
    assert found("b_") == found("d/b_") == ["d/b_-s1", "d/b_-s2"]
    assert "c/a or d/a" in lab.cli("show", "a", expect=2).err
    assert "Did you mean b_-s1?" in lab.cli("show", "b_s1x", expect=2).err
    assert "means 2 arms" in lab.cli("logs", "b_", expect=2).err
    past.end("lost", None)
