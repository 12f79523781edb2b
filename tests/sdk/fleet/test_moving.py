import json
import os
from pathlib import Path

import pytest
from support.cutting import Cutter
from support.waiting import until

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import BadInputError, ConflictError, NotFoundError, UnreachableError
from orchestrator.schemas.bodies import MoveBody

MB = 10**6


def owners(clusters):
    """From the storage itself."""
    directories = {each.name: ArmDirectory(each.root / "c/a") for each in clusters}
    return [name for name, each in directories.items() if each.arm() and not each.history().handed_off]


def leftovers(cluster):
    paths = (cluster.root / ".trainonce/moves").rglob("*")
    return [path.name for path in paths if path.is_file() and not path.name.startswith("receipt-")]


def trains_beyond(lab, update):
    until(lambda: max(lab.trained(), default=0) > update, f"an update after {update}")


def test_a_move_that_is_cut_at_each_step_never_has_two_owners_and_loses_nothing(lab, laptop, two_slurms, tally):
    newton, leo = two_slurms
    tally(pace=0.5, checkpoints={"every": 3})
    lab.submit()
    trains_beyond(lab, 3)
    cutter = Cutter(laptop)

    def at_most_one_owns_it():
        assert len(owners(two_slurms[::-1])) <= 1  # the target first, as the arm may be on its way there as we look

    said = cutter.everywhere(lambda: lab.cli("move", "a", "--to", "leo", expect=None), at_most_one_owns_it)

    assert said.status == 0, said.err
    steps = "whereabouts prospectus foresee pack_ahead read_files receive_files depart settle_files arrive note_arrival"
    assert cutter.methods >= set(steps.split())
    trains_beyond(lab, max(lab.trained()))
    lab.end_soon(3)
    last = lab.wait()["update"]
    lab.assert_weights(last)
    assert lab.trained() == list(range(1, last + 1))
    assert (owners(two_slurms), newton.slurm.queue(), leftovers(newton), leftovers(leo)) == (["leo"], {}, [], [])


def test_the_pause_is_for_the_newest_checkpoint_and_a_cut_copy_goes_on(lab, laptop, two, tally, connect):
    newton, leo = two
    laptop.register(newton={"paths": {"DATA": "$SCRATCH/data"}}, leo={"paths": {"DATA": "~/sets"}})
    old, new = newton.scratch / "data", leo.home / "sets"
    newton.write(old / "list.txt", f"{old}/1.png\n" + "x" * 900_000)
    for cluster, folder in ((newton, old), (leo, new)):
        cluster.write(folder / "1.png", "image")
        cluster.write(folder / "large.bin", "y" * 3 * MB)
    inputs = {"list": f"{old}/list.txt", "large": f"{old}/large.bin"}
    session, file = connect(), tally(options=f"--ballast {4 * MB}", inputs=inputs, checkpoints={"every": 10})
    session.submit(file)
    trains_beyond(lab, 21)

    before, leo.relay.cut_after = leo.relay.bytes_in, leo.relay.bytes_in + leo.relay.bytes_out + 3 * MB
    lab.plant(f"pause-{(paused := max(lab.trained()) + 5)}")
    lab.reached(f"pause-{paused}")
    with pytest.raises(UnreachableError, match="Nothing is lost"):
        session.move("a", to="leo", inputs_up_to="1M")
    assert (owners(two), [each for each in connect().clean(dry_run=True) if not each.name]) == (["newton"], [])

    def go_on_once_it_is_to_leave(what, *_):
        if what.startswith("Waiting until"):
            (lab.notes / f"pause-{paused}").unlink(missing_ok=True)

    body = MoveBody(to="leo", inputs_up_to="1M", check_paths=True)
    moved = session.backend.move("c", "a", body, go_on_once_it_is_to_leave)

    assert (moved.arm.cluster, len(moved.checkpoints), moved.checkpoints[0] >= paused) == ("leo", 2, True)
    assert 4 * MB < moved.copied_in_the_pause < 4.2 * MB
    assert 0 < moved.copied_ahead < 4.5 * MB < 9 * MB < leo.relay.bytes_in - before < 12 * MB
    spec = ArmDirectory(leo.root / "c/a").history().spec
    assert spec.inputs["large"].path == f"{new}/large.bin"
    assert Path(spec.inputs["list"].path).read_text().startswith(f"{new}/1.png\n")
    trains_beyond(lab, moved.checkpoints[0])

    lab.write("tally.py", (lab.project / "tally.py").read_text() + "# edited")
    assert "tally.py (changed)" in session.amend("a", accept="it is still this machine's code")[0].message


def test_what_the_other_side_could_not_carry_on_is_refused_while_the_arm_trains(lab, two, tally, connect):
    newton, _ = two
    large = newton.write("large.bin", "y" * 2 * MB)
    session = connect()
    session.submit(tally(inputs={"large": str(large)}, env={"API_TOKEN": "a-long-secret-value"}))
    secret = {"env.API_TOKEN": "another-secret-value"}

    for options, kind, said in (
        ({"to": "loe"}, BadInputError, "There is no cluster 'loe'. The clusters are leo, "),
        ({"to": "leo"}, BadInputError, "leo: The arm needs API_TOKEN"),
        ({"to": "leo", "set": secret, "inputs_up_to": "1M"}, BadInputError, "large is too large to go along"),
        ({"to": "leo", "set": {**secret, "resources.ranks": 2}}, ConflictError, "--accept"),
        ({"to": "leo", "set": {"seed": 2}}, ConflictError, "seed is part of what c/a is"),
    ):
        with pytest.raises(kind, match=said):
            session.move("a", **options)
    assert ArmDirectory(newton.root / "c/a").history().requests == ()
    assert not session.move("a", to="newton")[0].changed

    session.cancel("a")
    session.wait("a")
    assert session.move("a", to="leo", set=secret)[0].arm.state == "held"
    assert [(each.name, each.cluster) for each in session.delete("a")] == [("a", "leo"), ("a", "newton")]
    with pytest.raises(NotFoundError):
        session.status("a")
    assert session.submit(lab.file, hold=True).arms[0].new


def test_a_move_is_called_off_only_once_the_other_side_has_turned_the_arm_away(lab, laptop, two, tally, connect):
    newton, leo = two
    session = connect()
    session.submit(tally())
    trains_beyond(lab, 1)
    with Cutter(laptop, ["done"]).once(lambda _, method: method == "depart"), pytest.raises(UnreachableError):
        session.move("a", to="leo")
    (arm,) = connect().status()
    assert (arm.state, arm.moving_to, arm.has_ended, owners(two)) == ("handed_off", "leo", False, [])
    assert "trainonce move c/a --to leo" in arm.next_step

    with pytest.raises(ConflictError, match="It is on its way to leo"):
        connect().delete("a")
    with pytest.raises(ConflictError, match="finish that with `trainonce move c/a --to leo`"):
        connect().resume("a")

    leo.relay.mode = "down"
    leo.relay.cut()
    assert "leo cannot be reached" in lab.cli("move", "a", "--to", "newton", expect=1).err
    assert owners(two) == []

    leo.relay.mode = "up"
    assert "The move to leo was called off." in lab.cli("move", "a", "--to", "newton").out
    (receipt,) = (leo.root / ".trainonce/moves").rglob("receipt-*")
    assert json.loads(receipt.read_text())["installation"] == connect("newton").installation()
    assert (owners(two), leftovers(newton)) == (["newton"], [])
    trains_beyond(lab, max(lab.trained()))
    assert session.move("a", to="local", set={"root": lab.folder / "runs"})[0].arm.cluster == "local"
    assert session.move("a", to="leo")[0].arm.cluster == "leo"
    with pytest.raises(ConflictError, match="c/a has gone on at leo"):
        connect("newton").reclaim("a", "a mistake")
    trains_beyond(lab, max(lab.trained()))
    assert (trained := lab.trained()) == list(range(1, len(trained) + 1))


def test_clean_frees_the_copies_of_a_move_that_was_given_up(lab, laptop, two, tally, connect):
    session = connect()
    session.submit(tally(total=2, pace=0, options=f"--ballast {MB}"))
    session.wait("a")
    cut = Cutter(laptop, ["done"]).once(lambda _, method: method == "receive_files" and leftovers(two[1]))
    with cut, pytest.raises(UnreachableError):
        session.move("a", to="leo")
    for path in (path for each in two for path in (each.root / ".trainonce/moves").rglob("*")):
        os.utime(path, (0, 0))

    freed = connect().clean()

    assert [(each.cluster, each.size > MB) for each in freed] == [("newton", False), ("leo", True)]
    assert ([*map(leftovers, two)], [each.status for each in session.verify("a")]) == ([[], []], ["valid"])

    with Cutter(laptop, ["done"]).once(lambda _, method: method == "depart"), pytest.raises(UnreachableError):
        connect().move("a", to="leo")
    for path in (path for each in two for path in (each.root / ".trainonce/moves").rglob("*")):
        os.utime(path, (0, 0))
    assert {each.cluster for each in connect().clean()} == {"leo"}  # the bundle that it has left in stays
    assert connect().move("a", to="leo")[0].checkpoints == [2]
