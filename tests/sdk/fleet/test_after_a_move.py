"""An arm that has moved, or that reads what the laptop has sent, is as easy to work with as any other."""

import pytest

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import ConflictError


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


def test_its_file_still_fits_an_arm_whose_inputs_were_copied_and_rewritten(lab, laptop, two, tally, connect):
    newton, leo = two
    laptop.register(newton={"paths": {"DATA": "$SCRATCH/data"}}, leo={"paths": {"DATA": "~/sets"}})
    old, new = newton.scratch / "data", leo.home / "sets"
    newton.write(old / "corpus", "only here")
    newton.write(old / "labels", "one thing")
    leo.write(new / "labels", "another")
    lab.write("list.txt", f"{old}/1.png\n")
    inputs = {"corpus": "$DATA/corpus", "list": "list.txt"}
    session, file = connect(), tally(pace=0, until=2, inputs=inputs, env={"IMAGES": f"{old}/images"})
    session.submit(file)
    session.submit(file, set={"campaign": "d", "inputs.labels": "$DATA/labels"}, hold=True)
    session.wait("c")
    session.move("c/a", to="leo")

    assert [(arm.new, arm.notes) for arm in session.submit(file).arms] == [(False, [])]
    session.submit(file, set={"until": 3}, amend=True)

    assert [(arm.state, arm.update) for arm in session.wait("c")] == [("completed", 3)]
    assert ArmDirectory(leo.root / "c/a").history().spec.env == {"IMAGES": f"{new}/images"}
    assert session.amend("c/a", set={"resources.time": "1h"})[0].notes == []
    assert f"{new}/labels holds something other than the input labels" in str(session.move("d/a", to="leo")[0].notes)
    lab.write("list.txt", "edited")
    with pytest.raises(ConflictError, match=r"(?s)another experiment.*inputs.list"):
        session.submit(file)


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
