"""One reading serves the formats' own checks and the seal, wherever the pieces' edges fall."""

import gc
import itertools
import random
import shutil
import zipfile
import zlib
from collections import Counter

import pytest
from support.checkpoints import largest, problems, save, warnings, write_safetensors, zero
from support.garbling import garble

from orchestrator.checkpoints import reading
from orchestrator.checkpoints.inspection import inspect
from orchestrator.checkpoints.layouts import checksums, pickles
from orchestrator.checkpoints.shape import Shape
from orchestrator.job.monitors.saves import measure_if_whole
from trainonce import pieces
from trainonce.saving import digests
from trainonce.saving.checkpoints import choose, files_of
from trainonce.saving.pattern import Found, Pattern
from trainonce.saving.seal import contents, measure

PIECE = 4096
REAL = ["hf/checkpoint-2", "hf-zero2/checkpoint-2", "hf-fsdp/checkpoint-2", "dcp/step-2", "orbax-flat/2"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(digests, "PIECE_SIZE", PIECE)


@pytest.fixture
def bytes_read(monkeypatch):
    """By what reads whole files. Headers are not counted."""
    counts, block, hash_piece = [], reading._Cursor._block, pieces.hash_piece
    monkeypatch.setattr(reading._Cursor, "_block", lambda *all: counts.append(len(got := block(*all))) or got)
    monkeypatch.setattr(pieces, "hash_piece", lambda piece: counts.append(piece.size()) or hash_piece(piece))
    return counts


def as_a_job_would(path, shape=None):
    found, shape = Found(2, path, path.name), shape or Shape()
    return measure_if_whole(shape, found, files_of(found, shape), None, unknown_too=False)


@pytest.mark.parametrize("crc32", [zlib.crc32, checksums.crc32])
def test_parts_in_any_order_give_the_checksum_of_the_whole(monkeypatch, crc32):
    monkeypatch.setattr(checksums, "crc32", crc32)
    chance = random.Random(0)
    data = chance.randbytes(300_000)
    edges = [0, *sorted(chance.sample(range(1, len(data)), 9)), len(data)]
    parts, checksum = chance.sample([*itertools.pairwise(edges)], 10), checksums.Checksum(len(data))
    assert [checksum.add(start, [data[start:end]]) for start, end in parts] == [*[None] * 9, zlib.crc32(data)]


@pytest.mark.parametrize("name", REAL)
def test_a_real_checkpoint_is_sealed_by_the_reading_that_checks_it(written, name, bytes_read):
    report, files = as_a_job_would(written(name))
    size, read = sum(file["size"] for file in files.values()), sum(bytes_read)
    assert (report.status, report.warnings, files) == ("valid", [], measure(written(name), contents(written(name))))
    assert size <= read < 1.02 * size


def test_a_file_and_its_companion_that_nobody_lived_to_seal_are_read_once(tmp_path, torch, bytes_read):
    paths = [save(torch.rand(10_000), tmp_path / f"{part}-2.pt") for part in ("model", "optimizer")]
    shape = Shape(Pattern("model-{update}.pt"), ("optimizer-{update}.pt",))
    seal = choose([Found(2, paths[0], paths[0].name)], shape).seal
    assert 0 <= sum(bytes_read) - seal.size < 256  # a record's padding may carry a few bytes over an edge
    assert seal.files == measure(paths[0], [".", paths[1].name])


def test_one_tensor_is_shared_out_piece_by_piece(tmp_path, torch, monkeypatch):
    stretches, read = [], reading.FullReading._read
    monkeypatch.setattr(reading.FullReading, "_read", lambda self, each: stretches.append(each) or read(self, each))
    for path in (save(torch.rand(10_000), tmp_path / "a.pt"), write_safetensors(tmp_path / "a.safetensors")):
        assert warnings(path) == ""
    assert max(each.span.size for each in stretches) == PIECE


def test_a_flipped_bit_on_either_side_of_any_edge_keeps_a_torch_file_from_being_sealed(tmp_path, torch):
    path = save(tensor := torch.rand(10_000), tmp_path / "a.pt")
    whole = path.read_bytes()
    first = whole.index(tensor.numpy().tobytes())
    edges = range(PIECE, first + 40_000, PIECE)
    for at in (first, *edges, *(edge - 1 for edge in edges), first + 39_999):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        report, files = as_a_job_would(path)
        assert (report.problems, files) == (["a.pt is damaged: its record data/0 does not match its checksum"], None)


@pytest.mark.parametrize("page", [1, 2, 3])
def test_a_page_of_zeros_in_any_piece_of_a_matrix_is_a_warning(tmp_path, page):
    zero(path := write_safetensors(tmp_path / "a.safetensors"), page * PIECE)
    assert "whole blocks of zeros" in warnings(path)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_the_size_of_the_pieces_changes_no_verdict_and_what_passes_gets_its_true_digests(real, name, monkeypatch):
    folder, chance, verdicts = real(name), random.Random(name), Counter()
    file = largest(folder)
    whole = file.read_bytes()
    for _ in range(15):
        file.write_bytes(garble(whole, chance))
        report, files = as_a_job_would(folder)
        assert files in (None, measure(folder, contents(folder)))
        with monkeypatch.context() as patch:
            patch.setattr(digests, "PIECE_SIZE", 1 << 30)
            assert inspect(folder, update=2).status == report.status
        verdicts[report.status] += 1
    assert verdicts["invalid"]


def test_a_file_that_shrinks_or_vanishes_after_its_header_was_read_is_not_sealed(tmp_path, monkeypatch):
    path, run = tmp_path / "a.safetensors", reading.FullReading.run
    for said, harm in {"became shorter": lambda: path.write_bytes(b"x"), "vanished": path.unlink}.items():
        monkeypatch.setattr(reading.FullReading, "run", lambda self, harm=harm: (harm(), run(self))[1])
        report, files = as_a_job_would(write_safetensors(path))
        assert (said in report.problems[0], files) == (True, None)


def test_the_directory_of_a_zip_of_packed_records_is_not_read_again_for_each(tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(50):
            archive.writestr(f"{number}.npy", random.Random(number).randbytes(1000))
    opened, original = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda file: opened.append(file) or original(file))
    assert (inspect(path).problems, len(opened)) == ([], 2)
    zero(shutil.copy(path, tmp_path / "b.npz"), size=10)
    assert "cannot be unpacked" in problems(tmp_path / "b.npz")


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_rests_while_an_index_is_read_and_is_left_as_it_was(tmp_path, monkeypatch, enabled):
    seen = []
    monkeypatch.setattr(pickles._Machine, "run", lambda _: (seen.append(gc.isenabled()), [].pop()))
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b".")
    gc.enable() if enabled else gc.disable()
    try:
        assert ("garbled" in problems(tmp_path / "a.pt"), seen, gc.isenabled()) == (True, [False], enabled)
    finally:
        gc.enable()
