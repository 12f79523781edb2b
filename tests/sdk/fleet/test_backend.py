import json
import shutil
import subprocess
import threading

import pytest
from lasting.test_how_to import SCRIPT
from support.commands import Command
from support.waiting import until

from orchestrator.errors import BadInputError, ConflictError, NotFoundError, UnreachableError


def test_all_clusters_are_one_view_and_one_that_is_silent_shows_as_it_was(lab, laptop, two, tally, connect, caplog):
    newton, leo = two
    session = connect()
    arms = {"x": {"seeds": [1], "params": {"lr": 1}}, "x-s2": {"seed": 2, "params": {"lr": 1}, "cluster": "leo"}}
    session.submit(tally(total=2, pace=0, arms={**arms, "y": {"params": {"depth": 3}, "cluster": "leo"}}))
    session.wait("c")
    session.submit(tally(campaign="d", seed=9, arms={"y": {}}), hold=True)

    def places(*names, **which):
        return [f"{arm.cluster}:{arm.full_name}" for arm in session.status(*names, **which)]

    assert places() == ["newton:c/x-s1", "newton:d/y", "leo:c/x-s2", "leo:c/y"]
    assert places("x") == places(where={"lr": 1}) == ["newton:c/x-s1", "leo:c/x-s2"]
    assert places(where={"depth": 3}) == places("c/y") == ["leo:c/y"]
    assert [(each["name"], each["seeds"]) for each in session.results("c", group=True)] == [("x", [1, 2]), ("y", [0])]
    for names, which, kind, said in (
        (["y"], {}, BadInputError, "y could be c/y or d/y"),
        (["local-1"], {}, BadInputError, "could be c/x-s1 or c/x-s2"),
        (["c/yy"], {}, NotFoundError, "Did you mean c/y"),
        ([], {"where": {"width": 1}}, BadInputError, "no arm has the param width"),
    ):
        with pytest.raises(kind, match=said):
            session.status(*names, **which)
    assert [arm.full_name for arm in connect("leo").status()] == ["c/x-s2", "c/y"]
    assert "valid" in lab.cli("verify", leo.root / "c/y", "--cluster", "leo").out
    assert "is not a file or a folder" in lab.cli("--cluster", "leo", "verify", "$(nowhere)", expect=2).err
    session.results()

    newton.relay.mode = "silent"
    session = connect()
    table = lab.cli("status").out.splitlines()
    assert [" ago)" in line for line in table] == [False, True, True, False, False]
    assert "newton cannot be reached: newton has not answered within 2 s. It was last seen" in caplog.text
    assert [("as_of" in row, row["params"]) for row in session.results("x")] == [(True, {"lr": 1}), (False, {"lr": 1})]
    assert places(state="held") == ["newton:d/y"]
    assert session.tag("c/y", "still-works")[0].changed
    assert session.backend.names("d") == ["d", "d/y"]
    newton.relay.mode = "down"
    newton.relay.cut()
    with pytest.raises(UnreachableError, match="newton cannot be reached"):
        connect().resume("d/y")
    with pytest.raises(NotFoundError, match="It may be on newton"):
        connect().show("new")


def test_a_followed_log_outlasts_a_cut_and_a_move(lab, two, tally, connect):
    newton, _ = two
    session, lines = connect(), []
    session.submit(tally(pace=0.2))
    with Command("logs", "-f", "a") as logs:
        try:
            (reader := threading.Thread(target=lambda: lines.extend(logs.stdout), daemon=True)).start()
            until(lambda: lines, "the first line")
            newton.relay.cut()
            cut_at = max(lab.trained())
            until(lambda: len(lines) > cut_at + 2, "lines from after the cut")
            (moved,) = connect().move("a", to="leo")
            until(lambda: len(lines) > moved.checkpoints[0], "lines from the other cluster")
            session.cancel("a")
            assert logs.wait() == 0
        finally:
            logs.kill()
            reader.join()
    assert lines == [f"[rank0] update {update}\n" for update in lab.trained()]


def test_an_export_brings_the_weights_of_all_clusters_home(lab, two, connect):
    _, leo = two
    lab.write("train.py", SCRIPT)
    arms = {"a": {}, "old": {"seed": 1, "cluster": "leo"}, "short": {"seed": 2, "cluster": "leo", "until": 5}}
    session, out = connect(), lab.folder / "weights"
    session.submit(lab.campaign(cluster="newton", command="python3 train.py", arms=arms))
    session.wait("c")

    with pytest.raises(ConflictError, match="different updates"):
        session.export("a", "short", out=out)
    session.rename("old", "b")
    exported = session.export("a", "b", out=out)

    assert [each.out for each in exported] == [str(out / "a"), str(out / "b")]
    assert sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()) == [
        f"{arm}/{name}" for arm in "ab" for name in ("model.safetensors", "trainonce-export.json")
    ]
    assert json.loads((out / "b/trainonce-export.json").read_text())["out"] == str(out / "b")
    assert [[*(each.root / ".trainonce/pickup").iterdir()] for each in two] == [[], []]
    with pytest.raises(ConflictError, match="is not an empty folder"):
        session.export("a", out=out / "a")
    lab.cli("export", "b", "--on-cluster", "--out", "~/b")
    assert (leo.home / "b/model.safetensors").read_bytes() == (out / "b/model.safetensors").read_bytes()


def test_every_other_verb_works_from_the_laptop(lab, two_slurms, connect, monkeypatch):
    newton, leo = two_slurms
    monkeypatch.chdir(lab.project)
    lab.write("train.py", SCRIPT.replace("updates(10)", "updates(1000)"))
    lab.write("note.txt", "a relative input")
    session = connect()
    keys = {"command": "python3 train.py", "until": 10, "checkpoints": {"every": 4, "keep": 5}}
    file = lab.campaign(cluster="newton", **keys)
    assert "ok       newton: sbatch: It would take the job script." in lab.cli("doctor").out
    assert [each.verdict for each in session.rehearse(file, updates=2)] == ["exact"]
    session.submit(file)
    session.wait("a")

    assert session.rollback("a", 4, set={"inputs.note": "note.txt"}, accept="one more input").changed
    session.wait("a")
    assert [row["update"] for row in session.updates("a")] == list(range(1, 11))
    assert {each.cluster for each in session.clean("a")} == {"newton"}
    assert [each.status for each in session.verify("a")] == ["valid"] * 3
    assert not session.reseal("a", "nothing was edited").changed
    assert session.rename("a", "b").arm.name == session.note("b", "a note")[0].arm.name == "b"
    assert "rename" in {event.kind for event in session.events("b")}
    assert [(each.cluster, each.total > 0) for each in session.du()] == [("newton", True)]

    there = connect("leo")
    session.handoff("b", newton.folder / "home/bundle", there.installation())
    bundle = shutil.copytree(newton.home / "bundle", leo.folder / "bundle")
    subprocess.run(["chown", "-R", str(leo.uid), bundle], check=True)
    assert there.adopt(bundle).directory == str(leo.root / "c/b")

    lab.campaign(cluster="newton", **keys, arms={"cool": {"from": "b@8", "until": 12}})
    assert [arm.cluster for arm in session.submit(file).arms] == ["leo"]
    assert [arm.update for arm in session.wait("cool")] == [12]

    session.submit(lab.campaign(cluster="leo", **keys, seed=5, arms={"joined": {}}), hold=True)
    job = leo.run("sbatch --parsable -o /dev/null --wrap 'sleep 999'").strip()
    until(lambda: leo.slurm.queue().get(job) == "RUNNING", "the interactive job")
    assert "Name your interactive job there" in lab.cli("join", "joined", expect=2).err
    assert "c/joined is completed" in lab.cli("join", "joined", "--job", job).err
