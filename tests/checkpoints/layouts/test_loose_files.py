"""Single files, folders of unknown layouts, and the reader of pickles."""

import collections
import errno
import io
import os
import pickle
import tracemalloc
import zipfile
from argparse import Namespace

import pytest
from support.checkpoints import cut, problems, save, warnings, write_safetensors, zero

from orchestrator.checkpoints import inspection
from orchestrator.checkpoints.inspection import inspect
from orchestrator.checkpoints.layouts import pickles
from orchestrator.checkpoints.layouts.spans import DamageError

training = pytest.mark.frameworks


@pytest.fixture
def file(tmp_path, torch):
    weights = {f"layer{number}": torch.rand(64, 64) for number in range(4)}
    return save({"model": {**weights, "tied": weights["layer0"]}, "step": 100}, tmp_path / "run_s100.pt")


@training
def test_a_torch_file_gives_its_update_from_its_name_or_else_its_contents(file):
    assert (inspect(file).layout, inspect(file).update, warnings(file)) == ("torch", 100, "")
    assert inspect(file := file.rename(file.with_name("model_3.pt"))).update == 100
    assert "has step 100" in warnings(file.rename(file.with_name("run_s101.pt")))


@training
@pytest.mark.parametrize("size", [0, 2, 40, 30_000, -1])
def test_a_torch_file_cut_anywhere_is_invalid(file, size):
    cut(file, size % file.stat().st_size)
    assert problems(file, quick=True).startswith("run_s100.pt is ")


@training
def test_a_torch_file_with_any_one_block_zeroed_is_invalid(file):
    whole = file.read_bytes()
    for at in range(0, len(whole), 4096):
        file.write_bytes(whole)
        zero(file, at)
        assert problems(file).startswith("run_s100.pt ")


@training
def test_a_save_that_exits_midway_leaves_a_well_formed_zip_which_is_invalid(tmp_path, torch, monkeypatch):
    def interrupted(state, archive, *arguments):
        class Exiting:
            def write_record(self, name, *rest):
                if name == "data/2":
                    raise SystemExit
                archive.write_record(name, *rest)

        real_save(state, Exiting(), *arguments)

    real_save = torch.serialization._save
    monkeypatch.setattr(torch.serialization, "_save", interrupted)
    with pytest.raises(SystemExit):
        torch.save([torch.rand(9) for _ in range(5)], tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        assert archive.testzip() is None
    assert "lacks the data of 3 of its 5 tensors" in problems(tmp_path / "a.pt", quick=True)


@training
def test_a_torch_file_written_without_checksums_is_valid_with_a_warning(tmp_path, torch):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weight": torch.rand(99)}, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert "without checksums" in warnings(tmp_path / "a.pt")


@training
def test_a_torch_file_that_was_repacked_with_compression_is_still_checked(file, tmp_path):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert warnings(tmp_path / "b.pt") == ""
    zero(tmp_path / "b.pt", 20_000)
    assert "damaged" in problems(tmp_path / "b.pt")


@training
def test_the_legacy_torch_format_is_unverified(tmp_path, torch):
    torch.save({"weight": torch.rand(9)}, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    assert inspect(tmp_path / "a.pt").status == "unverified"


@training
def test_an_input_output_error_is_raised_and_is_no_verdict(file, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "pread", fail)
    with pytest.raises(OSError, match=r"Input/output error.*run_s100\.pt"):
        inspect(file, quick=True)


@training
def test_a_large_file_is_read_in_flat_memory(tmp_path, torch):
    torch.save({"weight": torch.rand(16 << 20), "array": torch.rand(4 << 20).numpy()}, tmp_path / "a.pt")
    tracemalloc.start()
    try:
        assert warnings(tmp_path / "a.pt") == ""
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_safetensors_of_the_wrong_size_are_invalid_and_zeroed_ones_get_a_warning(tmp_path):
    file = write_safetensors(tmp_path / "step-5.safetensors")
    assert (inspect(file).layout, inspect(file).update, warnings(file)) == ("safetensors", 5, "")
    zero(file)
    assert "blocks of zeros" in warnings(file)
    cut(file, file.stat().st_size + 1)
    assert "is too long" in problems(file, quick=True)
    cut(file, file.stat().st_size - 2)
    assert "is cut short" in problems(file, quick=True)


def test_nothing_at_all_is_invalid(tmp_path):
    (tmp_path / "folder/inner").mkdir(parents=True)
    (tmp_path / "file").touch()
    assert problems(tmp_path / "folder") == "the folder is empty"
    assert problems(tmp_path / "file") == "file is empty"
    assert problems(tmp_path / "gone") == "gone does not exist"


@pytest.mark.parametrize("damaged", ["weights.safetensors", "state.json"])
def test_an_unknown_layout_is_unverified_until_a_file_in_it_is_damaged(tmp_path, damaged):
    folder = write_safetensors(tmp_path / "checkpoint-3/weights.safetensors").parent
    (folder / "state.json").write_text('{"position": 12}')
    report = inspect(folder)
    assert (report.status, report.layout, report.update) == ("unverified", "unknown", 3)
    cut(folder / damaged)
    assert problems(folder).startswith(f"{damaged} is cut short")


@pytest.mark.parametrize("change", [os.unlink, cut, lambda path: cut(path, 1 << 20)], ids=["gone", "shrunk", "grown"])
def test_a_file_that_changes_during_the_look_is_invalid_and_raises_nothing(tmp_path, monkeypatch, change):
    file, list_files = write_safetensors(tmp_path / "saved/weights.safetensors"), inspection.list_files
    monkeypatch.setattr(inspection, "list_files", lambda path: (list_files(path), change(file))[0])
    report = inspect(file.parent, quick=change is not cut)
    assert report.status == "invalid"
    assert report.problems[0].startswith("weights.safetensors ")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_is_read_as_data_and_nothing_in_it_runs(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    plain = {"numbers": [1, -300, 2**70, 0.5, None, True], "text": "é", "tuple": (1, (2,), (), 3, 4)}
    saved = {"plain": plain, "ordered": collections.OrderedDict(a=1), "args": Namespace(n=4), "call": MakesAFolder()}
    data = pickle.dumps(saved, protocol)
    value = pickles.read_pickle(io.BytesIO(data)).value
    assert (value["plain"], value["ordered"], pickles.dig(value, "args", "n")) == (plain, {"a": 1}, 4)
    assert value["call"].name.endswith(".mkdir")
    assert not (tmp_path / "ran").exists()
    for size in range(len(data)):
        with pytest.raises(DamageError):
            pickles.read_pickle(io.BytesIO(data[:size]))


@training
def test_a_pickle_too_large_to_hold_is_a_warning(file, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPCODES", 20)
    assert "too large to look into" in warnings(file)
