import pytest


def train_restart_and_hold_a_twin(lab):
    lab.tally(total=4, checkpoints={"every": 2}, arms={"a": {}, "twin": {}})
    lab.submit("a")
    lab.wait()
    lab.cli("restart", "a", "--set", "until=3")
    lab.wait()
    lab.submit("twin", "--hold", "--duplicate", "why not")


@pytest.mark.slow
@pytest.mark.processes
def test_reindex_rebuilds_a_lost_database(lab, arranged, database_url, monkeypatch):
    monkeypatch.delenv("TRAINONCE_DATABASE_URL")  # the one that is lost lies in the home
    arranged(train_restart_and_hold_a_twin)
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
