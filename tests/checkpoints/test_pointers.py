import os

import pytest
from support.checkpoints import save, write_safetensors

from orchestrator.checkpoints.pointers import all_name, promote_copies, repoint
from orchestrator.checkpoints.shape import Shape
from trainonce.saving.checkpoints import Checkpoints, PlainMover, choose
from trainonce.saving.pattern import Pattern


def line(tmp_path, pattern):
    (tmp_path / "out").mkdir()
    return Checkpoints(tmp_path / "out", tmp_path / "staging", tmp_path / "bin", PlainMover(), Shape(Pattern(pattern)))


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("latest_checkpointed_iteration.txt", "200", "100"),
        ("run/latest.txt", "000200\n", "000100\n"),
        ("run/latest", "step-200", "step-100"),
        ("last_checkpoint", "/old/place/run/step-200\n", "OUT/run/step-100\n"),
        ("latest.txt", "", "100"),
        ("last_epoch.txt", "3", "3"),
        ("latest_news.txt", "all is well", "all is well"),
        ("lasting.txt", "200", "200"),
    ],
)
def test_a_pointer_keeps_its_form_and_other_files_are_left_alone(tmp_path, name, before, after):
    checkpoints = line(tmp_path, "run/step-{update}")
    chosen = checkpoints.place(100)
    chosen.path.mkdir(parents=True)
    (checkpoints.output / name).write_text(before)

    assert all_name(checkpoints, chosen, {}) == (before == after)
    assert repoint(checkpoints, chosen, {}) == [name] * (before != after)

    assert (checkpoints.output / name).read_text() == after.replace("OUT", str(checkpoints.output))
    assert (all_name(checkpoints, chosen, {}), repoint(checkpoints, chosen, {})) == (True, [])
    for only_declared in (False, True):
        assert not all_name(checkpoints, chosen, {"current": "{update}"}, only_declared=only_declared)


def test_links_copies_and_declared_pointers_follow_a_single_file(tmp_path):
    checkpoints = line(tmp_path, "s{update}.safetensors")
    chosen, out = checkpoints.place(1), checkpoints.output
    write_safetensors(chosen.path)
    write_safetensors(out / "last.safetensors", name="newer")
    (out / "latest.safetensors").symlink_to("s2.safetensors")

    repoint(checkpoints, chosen, {"state/current": "{name} at {update:03d}"})

    assert os.readlink(out / "latest.safetensors") == "s1.safetensors"
    assert (out / "last.safetensors").read_bytes() == chosen.path.read_bytes()
    assert not (out / "last.safetensors").samefile(chosen.path)
    assert (out / "state/current").read_text() == "../s1.safetensors at 001"
    assert [b"newer" in path.read_bytes() for path in (tmp_path / "bin").iterdir()] == [True]


@pytest.mark.frameworks
def test_a_last_ckpt_that_is_ahead_of_the_numbered_ones_gets_a_number(tmp_path):
    checkpoints = line(tmp_path, "epoch=*-step={update}.ckpt")
    for name, step in (("epoch=0-step=20.ckpt", 20), ("last.ckpt", 60)):
        state = {"pytorch-lightning_version": "2.6", "global_step": step, "state_dict": {}, "optimizer_states": []}
        save(state, checkpoints.output / name)

    promote_copies(checkpoints)

    chosen = choose(checkpoints.find(), checkpoints.shape)
    assert (chosen.update, repoint(checkpoints, chosen.found, {})) == (60, [])


def test_a_framework_gets_the_pointer_that_it_had_not_written_yet(tmp_path):
    checkpoints = line(tmp_path, "iter_{update:07d}")
    chosen = checkpoints.place(100)
    chosen.path.mkdir()
    (chosen.path / "metadata.json").write_text("{}")

    repoint(checkpoints, chosen, {})

    assert (checkpoints.output / "latest_checkpointed_iteration.txt").read_text() == "100"
