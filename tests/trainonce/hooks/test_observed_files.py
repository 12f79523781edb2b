"""Which of the files that a script writes between two updates are a checkpoint, and that our link stays as it is."""

import os

import pytest

from trainonce.hooks.briefing import Briefing
from trainonce.hooks.observer.files import Holds, Spell, part_from_our_copy
from trainonce.saving.pattern import DEFAULT

WEIGHTS = Holds.TENSORS | Holds.WEIGHTS
OPTIMIZER = Holds.TENSORS | Holds.OPTIMIZER
ALL = WEIGHTS | OPTIMIZER


@pytest.fixture
def brief(tmp_path):
    return Briefing(str(tmp_path / "output"), str(tmp_path / "work"), True, None, None, False, DEFAULT, False, False)


def written(folder, files):
    spell = Spell(4)
    for size, (name, kind) in enumerate(files.items(), 1):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"x" * size)
        spell.touch(folder / name)
        spell.by_size.update({size: kind} if kind else {})
    return spell


@pytest.mark.parametrize(
    ("files", "primary", "left_out"),
    [
        ({"work/out/ckpt.pt": ALL, "work/out/log.png": None}, "work/out/ckpt.pt", ["work/out/log.png"]),
        ({"output/last.pt": ALL, "output/best.pt": ALL}, "output/last.pt", []),
        ({"output/e3/model.pt": WEIGHTS, "output/e3/optim.pt": OPTIMIZER, "output/latest": None}, "output/e3", []),
        ({"output/ckpt.pt": ALL, "work/notes.json": None}, "output/ckpt.pt", ["work/notes.json"]),
        ({"output/model.pt": WEIGHTS | Holds.COUNTER}, "output/model.pt", []),
        ({"output/best.pt": WEIGHTS}, None, []),
        ({"output/features.pt": Holds.TENSORS}, None, []),
    ],
)
def test_what_is_taken_for_a_checkpoint(tmp_path, brief, files, primary, left_out):
    save = written(tmp_path, files).examine(brief, saves_in_full=False)
    assert (save.primary, sorted(files.keys() - save.files.keys())) == (primary, left_out)


def test_weights_alone_are_none_once_the_script_has_saved_its_optimizer(tmp_path, brief):
    spell = written(tmp_path, {"output/model.pt": WEIGHTS | Holds.COUNTER})
    assert spell.examine(brief, saves_in_full=True).primary is None


@pytest.mark.parametrize(("mode", "then"), [("wb", b"new"), ("ab", b"xnew")])
@pytest.mark.parametrize("name", ["output/ckpt.pt", "work/ckpt.pt"])
def test_a_write_to_the_scripts_file_leaves_our_link_to_it_as_it_was(tmp_path, brief, name, mode, then):
    spell, copy = written(tmp_path, {name: ALL}), tmp_path / "kept/update-4"
    spell.stage(spell.examine(brief, saves_in_full=False), copy)
    assert os.path.samefile(copy / name, tmp_path / name)

    part_from_our_copy(tmp_path / name, brief, keeping=mode == "ab")
    with (tmp_path / name).open(mode) as file:
        file.write(b"new")

    assert ((copy / name).read_bytes(), (tmp_path / name).read_bytes()) == (b"x", then)
