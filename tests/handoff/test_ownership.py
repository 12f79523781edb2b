import shutil
import subprocess
from pathlib import Path

import pytest
from support.sites import Elsewhere
from support.waiting import until


def test_a_running_arm_moves_there_and_back_and_every_update_is_trained_once(database_url, lab, there, bundle):
    lab.tally(total=10**6, pace=0.02, checkpoints={"every": 5, "pin": [2]})
    lab.submit()
    lab.await_training(12)
    first, back = lab.show(), lab.folder / "back"

    made = lab.json("handoff", "a", "--to", "anyone", "--out", bundle)

    assert (made["arm"]["state"], made["checkpoints"][0], len(made["checkpoints"])) == (
        "handed_off",
        max(lab.trained()),
        2,
    )
    subprocess.run(["sha256sum", "-c", "--strict", "--quiet", "SHA256SUMS"], cwd=bundle, check=True)
    assert not any(path.is_symlink() for path in bundle.rglob("*"))
    assert "not measured" not in (bundle / "README.md").read_text().replace("GPU | not measured", "")
    for verb in (["resume"], ["restart"], ["cancel"], ["amend", "--set", "until=99999"], ["join"]):
        assert "no longer this installation's" in lab.cli(*verb, "a", expect=3).err
    assert "Handed off" in lab.submit(expect=3).err
    with there:
        there.cli("adopt", bundle)
        events = there.json("events", "a")
        assert "nothing was changed" in there.cli("adopt", bundle, "--hold").out
        assert [each["kind"] for each in there.json("events", "a")].count("adopt") == 1 < len(events)
        there.await_training(made["checkpoints"][0] + 3)
        shown = there.show()
        assert [shown[key] for key in ("id", "campaign_id", "digest")] == [
            first[key] for key in ("id", "campaign_id", "digest")
        ]
        assert all(Path(each["path"]).is_relative_to(there.project) for each in shown["checkpoints"])
        there.cli("handoff", "a", "--to", "anyone", "--out", back)
        assert "stale" in there.cli("adopt", bundle, expect=3).err

    at = max(lab.trained())
    assert lab.json("adopt", back)["directory"] == first["directory"]
    assert "stale" in lab.cli("adopt", bundle, expect=3).err
    lab.await_training(at)
    last = lab.finish()
    assert lab.trained() == list(range(1, last + 1))
    assert Path(first["output"], "checkpoint-2").is_dir()
    with there:
        assert there.show()["state"] == "handed_off"


@pytest.mark.service
def test_a_bundle_has_one_owner(lab, there, bundle):
    lab.tally(arms={"a": {}, "b": {"seed": 1}})
    lab.submit("--hold")
    third, addressed = Elsewhere(lab.folder / "third"), lab.folder / "addressed"
    with there:
        name = there.cli("installation").out.strip()
    assert "`trainonce installation`" in lab.cli("handoff", "b", "--out", addressed, "--to", "newton", expect=2).err
    assert "--to anyone" in lab.cli("handoff", "a", "--out", bundle, expect=2).err
    assert (lab.show()["state"], bundle.exists()) == ("held", False)
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)
    lab.cli("handoff", "b", "--out", addressed, "--to", name)

    assert "reclaim" in lab.cli("adopt", bundle, expect=3).err
    assert lab.json("handoff", "a", "--out", bundle)["changed"] is False
    assert "a second one" in lab.cli("handoff", "a", "--to", "anyone", "--out", lab.folder / "again", expect=3).err
    with third:
        assert f"for the installation {name}" in third.cli("adopt", addressed, expect=3).err
    with there:
        there.cli("adopt", bundle, "--hold")
        there.cli("adopt", addressed, "--hold")
        assert [arm["state"] for arm in there.json("status")] == ["held", "held"]
    with third:
        assert f"receipt of {name}" in third.cli("adopt", bundle, expect=3).err
        assert (third.json("status"), list(third.project.iterdir())) == ([], [])


def test_reclaim_is_on_record_and_voids_the_bundle_or_warns_of_its_adopter(lab, there, bundle):
    lab.tally(total=5)
    lab.submit("--hold")
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)
    assert "needs a reason" in lab.cli("reclaim", "a", "--force", " ", expect=2).err

    assert "can no longer be adopted" in lab.cli("reclaim", "a", "--force", "wrong cluster").out
    assert (lab.show()["state"], "wrong cluster" in lab.events("reclaim")[0]) == ("held", True)
    with there:
        assert "receipt" in there.cli("adopt", bundle, expect=3).err
    shutil.rmtree(bundle)
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)
    with there:
        there.cli("adopt", bundle, "--hold")
    assert "has adopted it" in lab.cli("reclaim", "a", "--force", "they are down").out
    with there:
        there.cli("handoff", "a", "--to", "anyone", "--out", lab.folder / "back")
    assert "cannot be joined" in lab.cli("adopt", lab.folder / "back", expect=3).err
    lab.cli("resume", "a")
    lab.wait()
    assert lab.trained() == [1, 2, 3, 4, 5]


def test_an_adopted_arm_keeps_its_attempts_and_is_a_twin_and_survives_a_lost_database(lab, there, bundle):
    lab.tally(total=4)
    lab.submit()
    lab.wait()
    lab.cli("restart", "a", "--set", "until=2")
    lab.wait()
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)

    with there:
        there.cli("submit", lab.file, "--hold", "--set", "campaign=twin", "--set", "root=runs")
        assert "same science and code as twin/a" in there.cli("adopt", bundle, expect=3).err
        (there.home / "trainonce.db").unlink()
        assert there.json("adopt", bundle)["arm"]["state"] == "completed"
        assert "same science and code as c/a" in there.cli("submit", lab.file, "--set", "campaign=other", expect=3).err
        (there.home / "trainonce.db").unlink()
        there.cli("reindex", "runs")
        assert [len(there.json("updates", "c/a", "--attempt", n)) for n in (1, 2)] == [4, 2]
        there.cli("amend", "c/a", "--set", "until=4")
        there.wait(arm="c/a")
        there.cli("restart", "c/a", "--set", "until=1", "--duplicate", "from the code that came with it")
        until(lambda: there.show("c/a")["state"] == "completed", "the third attempt")
    assert lab.trained() == [1, 2, 3, 4, 1, 2, 3, 4, 1]


@pytest.mark.slow
@pytest.mark.service
def test_the_same_through_a_service(lab, there, bundle, monkeypatch):
    lab.tally()
    lab.submit("--hold")
    with lab.service() as service:
        monkeypatch.setenv("TRAINONCE_URL", service.url)
        made = lab.json("handoff", "a", "--to", "anyone", "--out", bundle)
        with there:
            there.cli("adopt", bundle, "--hold")
            there.cli("handoff", "a", "--out", lab.folder / "back", "--to", "x-0123456789")
        assert lab.cli("installation").out.strip() in lab.cli("adopt", lab.folder / "back", expect=3).err
        assert (made["arm"]["state"], lab.json("reclaim", "a", "--force", "test")["arm"]["state"]) == (
            "handed_off",
            "held",
        )
