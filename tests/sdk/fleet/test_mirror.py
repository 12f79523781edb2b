import hashlib
import os
import tempfile
from pathlib import Path

import pytest

from orchestrator.errors import BadInputError, ImpossibleError
from orchestrator.progress import unwatched
from orchestrator.schemas.transfers import Shipment, ShippedFile
from orchestrator.sdk.fleet.mirror import Mirror, ThisMachine, copy, read_pieces


@pytest.fixture
def mirror(tmp_path):
    return Mirror(tmp_path / "there")


@pytest.fixture
def ship(tmp_path):
    def ship(files, **keys):
        folder, listed = Path(tempfile.mkdtemp(dir=tmp_path)), {}
        for name, data in files.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            digest = hashlib.sha256(data).hexdigest()
            listed[name] = ShippedFile(digest=digest, size=len(data), executable=name.endswith(".sh"))
        return Shipment(folder=str(folder), files=listed, **keys)

    return ship


def send(shipment, mirror):
    sent = copy(ThisMachine(), shipment, ThisMachine(), str(mirror.folder), "", unwatched)
    mirror.settle(shipment)
    return sent


def held(mirror):
    paths = (path for path in mirror.folder.rglob("*") if path.is_file())
    return {path.relative_to(mirror.folder).as_posix(): path.read_bytes() for path in paths}


def test_only_contents_that_it_lacks_are_sent_and_alike_files_stay_apart(mirror, ship):
    first = {"p/a": b"1" * 10, "p/b": b"2" * 200, "p/twin": b"2" * 200, "p/empty": b"", "p/run.sh": b"3"}
    assert (send(ship(first, whole=["p"]), mirror), held(mirror)) == (211, first)
    assert [os.access(mirror.folder / name, os.X_OK) for name in ("p/a", "p/run.sh")] == [False, True]
    assert not (mirror.folder / "p/b").samefile(mirror.folder / "p/twin")

    swapped = {"p/a": b"2" * 200, "p/b": b"1" * 10, "p/run.sh/now a folder": b"4444"}
    assert (send(ship(swapped, whole=["p"]), mirror), held(mirror)) == (4, swapped)


def test_what_a_purge_or_a_script_has_changed_there_is_sent_again(mirror, ship):
    files = {"a": b"1", "b": b"22", "c": b"4444"}
    send(ship(files), mirror)
    (mirror.folder / "a").unlink()
    (mirror.folder / "b").write_bytes(b"xx")
    os.utime(mirror.folder / "b", ns=(1, 1))
    assert (send(ship(files), mirror), held(mirror)) == (3, files)


def test_a_copy_that_was_cut_goes_on_at_its_byte(mirror, ship):
    shipment = ship(files := {"big": os.urandom(10**6)})
    pieces = mirror.lacks(shipment)
    with pytest.raises(ImpossibleError, match="stopped short"):
        mirror.receive(pieces, [b"".join(read_pieces(Path(shipment.folder), pieces))[:600_000]])
    assert (send(shipment, mirror), held(mirror)) == (400_000, files)


@pytest.mark.parametrize("then", [b"else", b"el", None])
def test_a_file_that_changes_on_the_way_never_takes_its_place(mirror, ship, then):
    send(ship({"a": b"old"}), mirror)
    shipment = ship({"a": b"news", "b": b"after it"})
    source = Path(shipment.folder, "a")
    source.unlink() if then is None else source.write_bytes(then)
    with pytest.raises(ImpossibleError, match=r"^a changed while it was being sent"):
        send(shipment, mirror)
    assert held(mirror) == {"a": b"old"}


def test_the_inputs_of_another_campaign_in_the_same_folder_stay(mirror, ship):
    send(ship({"p/old.py": b"1", "p/data/x": b"2", "p/data/y": b"3"}, whole=["p", "p/data"], inputs=["p/data"]), mirror)
    send(ship({"p/new.py": b"4"}, whole=["p"]), mirror)
    assert sorted(held(mirror)) == ["p/data/x", "p/data/y", "p/new.py"]

    smaller = ship({"p/data/x": b"2"}, whole=["p/data"], inputs=["p/data"])
    assert mirror.replaced_inputs(smaller) == [mirror.folder / "p/data"]
    send(smaller, mirror)
    assert (sorted(held(mirror)), mirror.replaced_inputs(smaller)) == (["p/data/x", "p/new.py"], [])


def test_nothing_is_written_or_removed_outside(mirror, ship, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "mine").write_text("kept")
    send(ship({}, links={"p": str(outside)}), mirror)
    send(ship({"p/mine": b"x"}, whole=["p"]), mirror)
    send(ship({}, links={"q": str(outside)}), mirror)
    send(ship({}, whole=["q"]), mirror)
    assert ((outside / "mine").read_text(), held(mirror)) == ("kept", {"p/mine": b"x"})
    for name in ("../x", "/x", "a//b"):
        with pytest.raises(BadInputError, match="would lead out"):
            mirror.lacks(Shipment(folder="/", texts={name: ""}))
