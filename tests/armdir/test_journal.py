import json

import pytest

from orchestrator.armdir.journal import Journal, read_journal
from trainonce.entries import Remark, SavedEntry, UnknownEntry, UpdateEntry
from trainonce.errors import NewerFormatError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal"


def read(path, *lines):
    path.write_text("".join(json.dumps({"format": 1, "time": 5, **line}) + "\n" for line in lines))
    return [entry for entry, _ in read_journal(path)]


def test_a_journal_cut_at_any_byte_gives_its_whole_entries_and_later_the_rest(path):
    journal = Journal(path)
    for update in range(3):
        journal.write(UpdateEntry(update=update, metrics={"é": 1}))
    journal.close()
    whole = path.read_bytes()

    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        early = list(read_journal(path))
        path.write_bytes(whole)
        late = list(read_journal(path, early[-1][1] if early else 0))

        assert len(early) == whole[:cut].count(b"\n")
        assert [entry.update for entry, _ in early + late] == [0, 1, 2]


def test_an_entry_is_written_with_the_keys_of_format_1(path):
    journal = Journal(path)
    journal.write(UpdateEntry(update=1, metrics={"loss": None}))
    journal.write(UpdateEntry(update=2, metrics={}, inferred=True))
    journal.write(SavedEntry(message="Saved.", update=2, path="p", size=0))
    journal.close()

    assert [{**json.loads(line), "time": 0} for line in path.read_text().splitlines()] == [
        {"format": 1, "time": 0, "kind": "update", "update": 1, "metrics": {"loss": None}},
        {"format": 1, "time": 0, "kind": "update", "update": 2, "metrics": {}, "inferred": True},
        {
            "format": 1,
            "time": 0,
            "kind": "saved",
            "message": "Saved.",
            "update": 2,
            "path": "p",
            "size": 0,
            "seconds": 0,
        },
    ]


def test_a_later_releases_kinds_and_keys_keep_their_messages(path):
    assert read(path, {"kind": "branched", "message": "So.", "to": 3}, {"kind": "gate", "message": "Ok.", "n": 1}) == [
        UnknownEntry(kind="branched", message="So.", time=5),
        Remark(kind="gate", message="Ok.", time=5),
    ]


def test_a_later_format_is_an_error(path):
    with pytest.raises(NewerFormatError):
        read(path, {"format": 2, "kind": "update", "update": 1, "metrics": {}})


@pytest.mark.parametrize(
    "line",
    [
        {"kind": "saved", "update": 2, "path": "p"},
        {"kind": "update", "update": "2", "metrics": {}},
        {"kind": "update", "update": 2**53, "metrics": {}},
        {"kind": "update", "update": 2, "metrics": {"loss": "high"}},
        {"kind": "training", "contract": {"rate": float("nan")}},
        {"kind": ["update"]},
        {"kind": "gate", "time": None},
    ],
)
def test_an_entry_that_lacks_what_its_kind_has_is_passed_over(path, line):
    assert read(path, line, {"kind": "gate"}) == [Remark(kind="gate", time=5)]


def test_text_that_no_database_takes_is_replaced(path):
    assert read(path, {"kind": "warning", "message": "a\0b\ud800é"})[0].message == "a?b?é"
