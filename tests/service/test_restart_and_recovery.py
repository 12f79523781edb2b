import subprocess
from contextlib import closing

import httpx2
import pytest
from support.lab import TRAINONCE
from support.postgres import Postgres
from support.waiting import until


@pytest.mark.slow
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


@pytest.mark.slow
def test_reindex_rebuilds_a_lost_database(lab, database_url, monkeypatch):
    monkeypatch.setenv("TRAINONCE_DATABASE_URL", f"sqlite:///{lab.folder}/doomed.db")
    lab.tally(total=4, checkpoints={"every": 2}, arms={"a": {}, "twin": {}})
    lab.submit("a")
    lab.wait()
    lab.cli("restart", "a", "--set", "until=3")
    lab.wait()
    lab.submit("twin", "--hold", "--duplicate", "why not")
    looks = (["status"], ["show", "a"], ["show", "twin"], ["updates", "a"], ["updates", "a", "--attempt", "1"])
    before = [lab.json(*look) for look in looks]
    (lab.project / "runs/c/broken").mkdir()
    (lab.project / "runs/c/broken/arm.json").write_text("{")

    monkeypatch.setenv("TRAINONCE_DATABASE_URL", database_url)
    assert "trainonce reindex" in lab.submit("a", expect=3).err
    for _ in range(2):
        assert "broken/arm.json is damaged" in lab.cli("reindex", lab.project / "runs", expect=1).err

    assert [lab.json(*look) for look in looks] == before
    assert lab.events("restart") == [
        "Restarted from zero by " + lab.json("events", "a")[0]["by"] + ", as attempt 2: until: (not set) -> 3."
    ]
    assert "same science and code as c/a" in lab.submit("--set", "campaign=d", "a", expect=3).err
    assert "no arm under" in lab.cli("reindex", lab.notes, expect=2).err


@pytest.mark.slow
def test_a_database_that_is_down_for_a_while_loses_nothing(lab, monkeypatch):
    monkeypatch.setenv("TRAINONCE_TOKEN", "sesame")
    lab.tally(total=3, resources={"time": "1s"}, stop={"margin": "1s"})
    lab.plant("pause-1")
    with closing(Postgres()) as server, monkeypatch.context() as patch:
        patch.setenv("TRAINONCE_DATABASE_URL", server.new_database())
        with lab.service() as service:
            patch.setenv("TRAINONCE_URL", service.url)
            lab.submit()
            lab.reached("pause-1")

            server.stop()
            lab.lift("pause-1")
            until(lambda: lab.trained() == [1, 2, 3], "three chunks with no database")
            down = httpx2.get(f"{service.url}/api/v1/arms", headers={"Authorization": "Bearer sesame"})
            server.start()

            assert (down.status_code, "Jobs do not need it" in down.json()["detail"]) == (503, True)
            lab.wait()
            assert (len(lab.json("updates", "a")), len(lab.events("saved"))) == (3, 3)


@pytest.mark.slow
def test_many_command_lines_at_once_on_one_database(lab, database_url):
    lab.tally(total=5)
    verbs = [["submit", lab.file], ["status"], ["tick"], ["submit", lab.file]] * 3
    commands = [subprocess.Popen([*TRAINONCE, *verb], stdout=subprocess.PIPE, text=True) for verb in verbs]
    said = [command.communicate()[0] for command in commands]

    assert [command.returncode for command in commands] == [0] * 12
    assert sum("new: " in text for text in said) == 1
    lab.wait()
    assert (lab.trained(), len(lab.events("saved"))) == ([1, 2, 3, 4, 5], 1)
