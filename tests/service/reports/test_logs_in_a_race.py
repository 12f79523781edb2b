"""A page polls an arm's log while someone renames or deletes the arm."""

import pytest

from orchestrator.armdir import usage
from orchestrator.store import records

ARM = "/api/v1/campaigns/c/arms/a"


@pytest.fixture
def held(lab):
    lab.campaign(command="true")
    lab.submit("--hold")
    lab.cli("tag", "a", "kept")  # a record that the database knows of


def test_a_poll_that_a_rename_overtakes_finds_no_such_arm(held, lab, api, monkeypatch):
    make_whole = records.make_whole

    def overtaken(*arguments, **options):
        monkeypatch.setattr(records, "make_whole", make_whole)
        lab.cli("rename", "a", "z")
        make_whole(*arguments, **options)

    monkeypatch.setattr(records, "make_whole", overtaken)

    assert api.get(f"{ARM}/logs").status_code == 404


def test_a_poll_during_a_deletion_finds_no_such_arm(held, api, monkeypatch):
    remove, answers = usage.remove, []

    def polled(path):
        if path.name.startswith(".deleted-") and path.exists():
            answers.append(api.get(f"{ARM}/logs").status_code)
        remove(path)

    monkeypatch.setattr(usage, "remove", polled)

    assert (api.delete(ARM).status_code, answers) == (200, [404])
