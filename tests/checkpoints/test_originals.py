"""A script's own files are made what they were at our copy of its save."""

import os

import pytest

from orchestrator.checkpoints.originals import find_damaged, is_in_place, put_back
from trainonce.pieces import hash_pieces
from trainonce.saving import digests, kept
from trainonce.saving.checkpoints import Checkpoints, Choice, PlainMover
from trainonce.saving.pattern import kept_place
from trainonce.saving.seal import Seal, contents, measure


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(tmp_path / "output", tmp_path / "staging", tmp_path / "quarantine", PlainMover())


def write(folder, files, time):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (time, time))


def listing(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("saved", "later", "stay"),
    [
        ({"ckpt.pt": "whole"}, {"ckpt.pt": "torn", "log.txt": "lines"}, ["log.txt"]),
        ({"model_9.pth": "whole"}, {"model_10.pth": "torn", "model_8.pth": "older"}, ["model_8.pth"]),
        ({"step_4/a.pt": "whole"}, {"step_8/a.pt": "torn", "samples_8/a.png": "image"}, ["samples_8/a.png"]),
        ({"2027-01-02/a.pt": "whole"}, {"2027-01-03/log.txt": "a later job's"}, ["2027-01-03/log.txt"]),
    ],
)
def test_what_was_saved_since_goes_to_quarantine_and_all_else_stays(checkpoints, tmp_path, saved, later, stay):
    copy = kept_place(checkpoints.output, 4)
    for folder in (copy.path / "output", checkpoints.output):
        write(folder, saved, 1000)
    kept.SaveNote(f"output/{min(saved)}").write(copy.path)
    write(checkpoints.output, later, 2000)

    assert is_in_place(checkpoints, copy) == (len(stay) == len(later))
    assert put_back(checkpoints, copy) or len(stay) == len(later)
    assert is_in_place(checkpoints, copy)

    assert listing(checkpoints.output) == saved | {name: later[name] for name in stay}
    assert list(listing(tmp_path / "quarantine").values()) == ["torn"] * (len(later) - len(stay))


@pytest.mark.parametrize("piece_size", [2, 64])
def test_a_file_that_only_looks_like_our_copy_is_found_out_and_put_back(checkpoints, tmp_path, monkeypatch, piece_size):
    monkeypatch.setattr(digests, "PIECE_SIZE", piece_size)
    copy, saved, read = kept_place(checkpoints.output, 4), dict.fromkeys(("copied", "linked", "rotten"), "whole"), set()
    write(copy.path / "output", saved, 1000)
    write(checkpoints.output, {"copied": "whole", "rotten": "whoLe"}, 1000)
    os.link(copy.path / "output/linked", checkpoints.output / "linked")
    kept.SaveNote("output/rotten").write(copy.path)
    choice = Choice(copy, Seal(4, measure(copy.path, contents(copy.path)), {}))

    def hasher(pieces):
        read.update(piece.path.name for piece in pieces)
        return hash_pieces(pieces)

    assert (damaged := find_damaged(checkpoints, choice, hasher), read) == (["output/rotten"], {"copied", "rotten"})
    assert put_back(checkpoints, copy, damaged) == ["put rotten back, as it was damaged"]
    assert (listing(checkpoints.output), [*listing(tmp_path / "quarantine").values()]) == (saved, ["whoLe"])
    assert find_damaged(checkpoints, choice) == []


def test_a_first_save_that_was_cut_off_goes_but_the_folder_of_its_run_stays(checkpoints):
    write(checkpoints.output, {"seed-1/model.pt": "whole", "seed-1/optim.pt": "torn", "seed-1/log.txt": "lines"}, 1000)
    kept.note_first_save(checkpoints.output, 0, ["output/seed-1/model.pt", "output/seed-1/optim.pt"])
    put_back(checkpoints, None)
    assert (listing(checkpoints.output), kept.read_first_save(checkpoints.output)) == ({"seed-1/log.txt": "lines"}, [])
