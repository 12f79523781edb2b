"""`amend --accept` and `restart`."""

import pytest


@pytest.fixture
def held(lab):
    lab.write("train.py", "import trainonce")
    lab.write("data.txt", "abc")
    lab.campaign(command="python3 train.py", inputs={"data": "data.txt"}, env={"A": "1"}, until=2)
    lab.submit("--hold")
    return lab.show()


@pytest.mark.parametrize("change", ["command=true", "env.A=2", "inputs.data=train.py", "code=.", "resources.ranks=2"])
def test_a_change_of_science_needs_a_reason(lab, held, change):
    assert "--accept REASON" in lab.cli("amend", "a", "--set", change, expect=3).err
    assert "needs a reason" in lab.cli("amend", "a", "--set", change, "--accept", " ", expect=2).err
    assert lab.show()["digest"] == held["digest"]


@pytest.mark.parametrize("change", ["seed=1", "launch=rank"])
def test_some_changes_are_never_accepted(lab, held, change):
    lab.cli("amend", "a", "--set", change, "--accept", "please", expect=3)
    assert lab.events("amend") == []


def test_what_is_accepted_is_listed_and_the_old_experiment_stays_a_twin(lab, held):
    lab.write("helper.py", "")
    lab.write("data.txt", "cba")

    said = lab.cli("amend", "a", "--set", "env.A=2", "--accept", "a typo").out

    assert all(part in said for part in ('env.A: "1" -> "2"', "helper.py (new)", "Accepted, because: a typo"))
    assert "inputs.data" not in said
    assert "inputs.data: " in lab.cli("amend", "a", "--accept", "reshuffled").out
    assert "Nothing to change" in lab.cli("amend", "a", "--accept", "again").out
    assert (len(lab.events("amend")), lab.show()["digest"] != held["digest"]) == (2, True)
    (lab.project / "helper.py").unlink()
    lab.write("data.txt", "abc")
    assert "stays as amended" in lab.submit().out
    assert "same science and code as c/a" in lab.submit("--set", "campaign=other", expect=3).err


@pytest.mark.slow
@pytest.mark.processes
def test_restart_takes_todays_code_and_keeps_the_old_attempt(lab, database_url):
    lab.tally(total=3, policy={"max_failures": 1})
    fixed = (lab.project / "tally.py").read_text()
    lab.write("tally.py", f"{fixed}\nraise SystemExit('a bug')")
    lab.submit()
    lab.wait("failed")
    lab.write("tally.py", fixed)
    assert "`--restart` begins from zero" in lab.submit(expect=3).err

    assert "files.tally.py" in lab.cli("restart", "a").out

    assert lab.wait()["output"].endswith("attempt-2/output")
    assert lab.trained() == [1, 2, 3, 1, 2, 3]
    assert ("a bug" in lab.cli("logs", "a").out, "a bug" in lab.cli("logs", "a", "--attempt", "1").out) == (False, True)
    assert [len(lab.json("updates", "a", "--attempt", attempt)) for attempt in (1, 2)] == [3, 3]
    assert "Nothing is new" in lab.submit().out


def test_restart_guards_identity_like_submit_and_refills_the_trainers_placeholders(lab, monkeypatch):
    monkeypatch.setattr("orchestrator.schedulers.local.LocalScheduler.within_reach", lambda _: False)  # queue nothing
    lab.write("corpus.txt", "x" * 10_000)
    trainer = {"data": "corpus.txt", "schedule": {"updates": "{{params.n}}"}}
    lab.campaign(trainer=trainer, arms={"a": {"params": {"n": 1}}, "b": {"params": {"n": 2}}})
    lab.submit()

    assert "same science and code as c/b" in lab.cli("restart", "a", "--set", "params.n=2", expect=3).err
    assert "cannot change at a restart" in lab.cli("restart", "a", "--set", "root=/tmp", expect=3).err
    assert "must be a whole number" in lab.cli("restart", "a", "--set", "params.n=x", expect=2).err
    assert len(lab.show()["attempts"]) == 1
    lab.cli("restart", "a", "--set", "params.n=7", "--set", "resources.ranks=4")

    assert (lab.show()["until"], len(lab.show()["attempts"])) == (7, 2)
    for old_or_new in (1, 7):
        lab.campaign(trainer=trainer, arms={"other": {"params": {"n": old_or_new}}})
        assert "same science and code as c/a" in lab.submit(expect=3).err
    lab.cli("cancel", "c")
    monkeypatch.undo()
