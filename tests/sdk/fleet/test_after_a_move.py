"""An arm that has moved, or that reads what the laptop has sent, is as easy to work with as any other."""

import json

import pytest

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import BadInputError, ConflictError, SpecError


def test_an_arm_that_is_renamed_while_away_comes_back(lab, two, tally, connect):
    session = connect()
    session.submit(tally(total=2, pace=0))
    session.submit(lab.file, set={"campaign": "d", "cluster": "leo"}, hold=True, duplicate="which excuses the move too")
    session.wait("c/a")
    session.move("c/a", to="leo")
    session.delete("d")
    session.rename("a", "b")

    assert "Moved by me to leo." in [event.message for event in session.events("b")]
    assert lab.cli("results", "--csv").out.splitlines()[1].startswith("c,b,leo,completed,")
    with pytest.raises(ConflictError, match=r"newton: c/b was here as c/a.* `trainonce delete c/a`"):
        session.move("b", to="newton", duplicate="it is no twin")
    with pytest.raises(ConflictError, match="c/a has arrived on leo, and is not found there under that name"):
        session.move("c/a", to="newton")

    session.rename("b", "a")
    assert session.move("a", to="newton")[0].checkpoints == [2]
    session.rename("a", "b")
    assert [(each.name, each.cluster) for each in session.delete("c/a")] == [("a", "leo")]
    assert session.move("b", to="leo")[0].arm.cluster == "leo"


def test_pins_and_origins_go_along_and_a_branch_finds_its_parent_again(lab, two, tally, connect, caplog):
    session, arms = connect(), {"a": {"until": 8}, "b": {"from": "a@4", "until": 9, "env": {"BRANCH": "1"}}}
    session.submit(tally(pace=0, arms=arms, checkpoints={"every": 1, "keep": 1, "pin": [2]}))
    session.wait("c")

    assert [each.checkpoints for each in session.move("a", to="leo")] == [[8, 4, 2]]
    session.move("b", to="leo")
    session.restart("b")

    assert [(arm.cluster, arm.state, arm.update) for arm in session.wait("b")] == [("leo", "completed", 9)]
    assert lab.trained()[-5:] == [5, 6, 7, 8, 9]
    assert session.rename("a", "trunk").changed
    assert caplog.text == ""


LOOKS = """
import os, sys, trainonce
said = [*sys.argv[1:3], os.environ["IMAGES"], *(open(path).read() for path in sys.argv[3:])]
run = trainonce.attach()
for update in run.updates(1000):
    print("saw", run.checkpoint is not None, *said)
    if run.should_save():
        with run.saving() as folder:
            (folder / "state").write_text(str(update))
"""


@pytest.fixture
def far(lab, laptop, two, connect):
    """An arm that names newton's data wherever it can, and has moved to leo. Gives what a job there should see."""
    newton, leo = two
    laptop.register(newton={"paths": {"DATA": "$SCRATCH/data"}}, leo={"paths": {"DATA": "~/sets"}})
    old, new, session = newton.scratch / "data", leo.home / "sets", connect()
    newton.write(old / "corpus", "corpus")
    leo.write(new / "other", "")
    for name, text in {"looks.py": LOOKS, "list.txt": f"{old}/1.png", "settings.txt": f"{old}/shards"}.items():
        lab.write(name, text)
    keys = {
        "command": f"python3 looks.py {old}/a " + "{{params.dir}} {{inputs.corpus}} {{inputs.list}} {{render.c}}",
        "inputs": {"corpus": "$DATA/corpus", "list": "list.txt"},
        "params": {"dir": f"{old}/b", "lr": 1},
        "env": {"IMAGES": f"{old}/c"},
        "render": {"c": "settings.txt"},
        "gate": f"ls {old}",
    }
    session.submit(lab.campaign(cluster="newton", until=2, **keys))
    session.wait("a")
    session.move("a", to="leo")

    def saw(name, resumed, image="1.png", at=new):
        assert session.wait(name)[0].state == "completed", lab.story(name)
        last = [line for line in lab.cli("logs", name).out.splitlines() if "saw" in line][-1]
        assert last.endswith(f"saw {resumed} {at}/a {at}/b {at}/c corpus {at}/{image} {at}/shards")

    return session, saw, old


def test_its_file_still_fits_an_arm_whose_paths_were_rewritten(lab, far):
    session, saw, old = far
    assert [(arm.new, arm.notes) for arm in session.submit(lab.file).arms] == [(False, [])]

    (arm,) = session.submit(lab.file, set={"until": 3}, amend=True).arms
    assert arm.notes == ["Changed: until: 2 -> 3"]
    saw("a", True)

    lab.write("list.txt", f"{old}/2.png")
    with pytest.raises(ConflictError, match=r"(?s)another experiment.*inputs.list"):
        session.submit(lab.file)
    changes = {"until": 4, "params.lr": 2}
    session.submit(lab.file, set=changes, accept="other images")
    saw("a", True, "2.png")
    assert session.submit(lab.file, set=changes).arms[0].notes == []

    campaign = json.loads(lab.file.read_text())
    lab.file.write_text(json.dumps({**campaign, "arms": {"a": {}, "b": {"from": "a@4"}}}))
    session.submit(lab.file, "b", set={**changes, "until": 5})
    saw("b", True, "2.png")
    session.rename("a", "trunk")
    session.amend("b", set={"until": 6})
    saw("b", True, "2.png")


def test_an_arm_that_restarts_keeps_its_paths_is_still_a_twin_and_gets_the_old_ones_at_home(lab, far):
    session, saw, old = far

    (change,) = session.restart("a", set={"params.lr": 2})
    assert change.message.endswith("as attempt 2: params.lr: 1 -> 2.")
    saw("a", False)
    with pytest.raises(ConflictError, match="same science and code as c/a on leo"):
        session.submit(lab.file, set={"campaign": "d", "params.lr": 2})

    session.move("a", to="newton", set={"until": 3})
    saw("a", True, at=old)
    session.amend("a", set={"params.lr": 3}, accept="at home")
    with pytest.raises(ConflictError, match="same science and code as c/a"):
        session.submit(lab.file, set={"campaign": "d", "params.lr": 3})


def test_a_map_is_undone_when_the_arm_comes_back(lab, two, tally, connect):
    (newton, leo), session = two, connect()
    newton.write("d/x", "one thing"), leo.write("e/x", "another")
    session.submit(tally(gate=f"ls {newton.home}/d", inputs={"x": f"{newton.home}/d/x"}), hold=True)
    with pytest.raises(BadInputError, match="e/x is the place of the input x there, and holds something else"):
        session.move("a", to="leo", map=[f"{newton.home}/d={leo.home}/e"])
    leo.write("e/x", "one thing")
    session.move("a", to="leo", map=[f"{newton.home}/d={leo.home}/e"])
    assert "Differs" not in str(session.submit(lab.file, hold=True).arms[0].notes)

    session.move("a", to="newton")

    spec = ArmDirectory(newton.root / "c/a").history().spec
    assert (spec.gate, spec.moved) == (f"ls {newton.home}/d", {})
    (again,) = session.move("a", to="leo", map=[f"{newton.home}/d={leo.home}/e"])
    assert "matched no path" not in str(again.notes)


def test_a_new_branch_of_the_built_in_trainer_reads_the_data_that_came_with_its_parent(lab, two, connect):
    (newton, leo), session = two, connect()
    data = newton.write("only.txt", "some words " * 2000)
    model = {"gpt": {"layers": 1, "width": 8, "heads": 1, "context": 8}}
    trainer = {"model": model, "data": str(data), "optimizer": {"lr": 1}, "schedule": {"updates": 9}}
    session.submit(lab.campaign(cluster="newton", trainer=trainer), hold=True)
    session.move("a", to="leo")
    data.unlink()

    session.submit(lab.campaign(cluster="newton", trainer=trainer, arms={"a": {}, "b": {"from": "a@4"}}), hold=True)

    assert ArmDirectory(leo.root / "c/b").history().spec.trainer.data[0].path.startswith(f"{leo.root}/c/a/")


def test_a_new_branch_goes_to_the_parent_of_its_own_seed(lab, two, tally, connect):
    session = connect()
    session.submit(tally(seeds=[1], until=4), hold=True)
    session.move("a-s1", to="leo")
    arms = {"a": {"seeds": [1, 2]}, "b": {"from": "a@2", "seeds": [1, 2]}, "one": {"from": "a@3", "seed": 2}}

    planned = session.submit(tally(until=4, arms=arms), hold=True).arms

    places = {"a-s1": "leo", "b-s1": "leo", "a-s2": "newton", "b-s2": "newton", "one": "newton"}
    assert {arm.name: arm.cluster for arm in planned} == places
    assert ArmDirectory(two[0].root / "c/b-s2").history().spec.branch.parent == "c/a-s2"
    with pytest.raises(SpecError, match="has no arm with its seed"):
        session.submit(tally(until=4, arms={**arms, "odd": {"from": "a@3", "seed": 3}}), hold=True)


def test_an_input_that_is_put_back_on_the_laptop_is_sent_again(lab, two, tally, connect):
    session, notes = connect(), lab.write("notes.txt", "first")
    session.submit(tally(total=2, pace=0, inputs={"notes": "notes.txt"}), hold=True)

    def spoil_its_copy():
        notes.write_text("second")
        session.submit(lab.file, set={"campaign": "d"}, dry_run=True)
        notes.write_text("first")

    spoil_its_copy()
    session.resume("a")
    assert session.wait("a")[0].state == "completed"
    spoil_its_copy()
    assert session.move("a", to="leo")[0].arm.cluster == "leo"
