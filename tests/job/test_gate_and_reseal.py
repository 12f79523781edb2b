from pathlib import Path


def test_a_failing_gate_keeps_its_report_and_leaves_even_a_damaged_checkpoint_alone(lab):
    lab.tally(total=9, until=6, checkpoints={"every": 3}, gate=f"echo needs 71 GB; test ! -e {lab.notes}/small")
    lab.submit()
    output = Path(lab.wait()["output"])
    (output / "checkpoint-6/rank-0").write_text("damaged")
    before = {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}
    lab.plant("small")

    lab.cli("amend", "a", "--set", "until=9")

    assert "The gate on node 0 exited with status 1" in lab.wait("failed")["reason"]
    assert {path: path.read_bytes() for path in output.rglob("*") if path.is_file()} == before
    assert (lab.cli("logs", "a", "--gate").out, len(lab.events("gate"))) == ("needs 71 GB\n" * 2, 1)


def test_an_edit_of_a_checkpoint_can_be_accepted_but_not_a_lost_file_nor_while_it_trains(lab):
    lab.tally(total=9, until=6, checkpoints={"every": 3}, options="--ballast 9")
    lab.submit()
    output = Path(lab.wait()["output"])
    assert "matches its seal" in lab.cli("reseal", "a", "--accept", "nothing").out
    assert "It has: 3, 6." in lab.cli("reseal", "a", "--update", "5", "--accept", "a typo", expect=2).err
    (output / "checkpoint-3/ballast-0").unlink()
    assert "ballast-0 is missing" in lab.cli("reseal", "a", "--update", "3", "--accept", "gone", expect=1).err
    (output / "checkpoint-6/ballast-0").write_text("edited")

    lab.cli("reseal", "a", "--accept", "a new hash")

    (event,) = lab.events("reseal")
    assert all(part in event for part in ("checkpoint-6", "ballast-0", " -> ", "a new hash"))
    lab.plant("pause-8")
    lab.cli("amend", "a", "--set", "until=9")
    lab.reached("pause-8")
    assert "is running" in lab.cli("reseal", "a", "--accept", "too late", expect=3).err
    lab.lift("pause-8")
    lab.wait()
    assert (lab.trained(), lab.events("fell_back")) == (list(range(1, 10)), [])
