import hashlib
import json
import random
import threading

import pytest

from trainonce.errors import NewerFormatError
from trainonce.pieces import FilePiece, hash_pieces, on_all_cores
from trainonce.saving import digests
from trainonce.saving.digests import RunningDigest
from trainonce.saving.seal import Seal, find_problems, measure, read_seal, seal_path, write_seal
from trainonce.saving.writing import Save
from trainonce.storage import Storage

DATA = random.Random(0).randbytes(350)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(digests, "PIECE_SIZE", 100)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def sealed(folder, data, **options):
    (folder / "w").write_bytes(data)
    write_seal(folder, Seal(1, measure(folder, ["w"], **options), {}))
    return read_seal(folder).files["w"]


@pytest.mark.parametrize("size", [0, 1, 100])
def test_a_file_of_one_piece_has_its_plain_sum_in_a_seal_that_every_release_reads(tmp_path, size):
    assert sealed(tmp_path, DATA[:size]) == {"size": size, "sha256": sha256(DATA[:size])}
    assert Storage().read(seal_path(tmp_path))["update"] == 1


@pytest.mark.parametrize("size", [101, 200, 350])
def test_a_larger_file_has_the_sum_of_its_pieces_sums_in_a_seal_that_earlier_releases_refuse(tmp_path, size):
    pieces = "".join(sha256(DATA[:size][start : start + 100]) for start in range(0, size, 100))
    assert sealed(tmp_path, DATA[:size]) == {
        "size": size,
        "piece_size": 100,
        "sha256_of_pieces": sha256(pieces.encode()),
    }
    with pytest.raises(NewerFormatError, match="has format 2"):
        Storage().read(seal_path(tmp_path))


def test_a_seal_of_a_later_format_is_no_verdict_on_its_checkpoint(tmp_path):
    sealed(tmp_path, DATA)
    seal_path(tmp_path).write_text(json.dumps({**json.loads(seal_path(tmp_path).read_text()), "format": 3}))
    with pytest.raises(NewerFormatError):
        find_problems(tmp_path, 1)


@pytest.mark.parametrize("whole", [False, True])
def test_a_change_of_any_byte_is_found_whatever_size_pieces_have_by_then(tmp_path, monkeypatch, whole):
    assert ("sha256" in sealed(tmp_path, DATA, whole=whole)) == whole
    monkeypatch.setattr(digests, "PIECE_SIZE", 64)
    assert find_problems(tmp_path, 1) == []
    flipped = (DATA[:at] + bytes([DATA[at] ^ 1]) + DATA[at + 1 :] for at in range(len(DATA)))
    for changed in (*flipped, DATA[100:200] + DATA[:100] + DATA[200:]):
        (tmp_path / "w").write_bytes(changed)
        assert find_problems(tmp_path, 1) == ["w has changed since it was sealed"]


def test_a_file_that_grows_after_its_size_was_compared_has_changed(tmp_path):
    def grow_and_hash(pieces):
        (tmp_path / "w").write_bytes(DATA)
        return hash_pieces(pieces)

    sealed(tmp_path, DATA[:300])
    assert find_problems(tmp_path, 1, hasher=grow_and_hash) == ["w has changed since it was sealed"]


@pytest.mark.parametrize("size", [0, 100, 101, 300, 350])
@pytest.mark.parametrize("step", [1, 50, 100, 230])
def test_bytes_that_pass_by_get_the_digest_that_the_file_would(tmp_path, size, step):
    running = RunningDigest(100)
    for start in range(0, size + 1, step):
        running.update(DATA[:size][start : start + step])
    assert running.file == sealed(tmp_path, DATA[:size])


def test_what_a_rank_writes_is_hashed_in_pieces_on_the_way(tmp_path):
    save = Save(tmp_path, None)
    save.write(tmp_path / "w", DATA, lambda state, file: file.write(state))
    assert (save.files, save.files["w"]["piece_size"]) == (measure(tmp_path, ["w"]), 100)


def test_progress_adds_up_over_the_pieces(tmp_path):
    (path := tmp_path / "w").write_bytes(DATA)
    counts = []
    assert hash_pieces([FilePiece(path, 300), FilePiece(path, 0, 300)], counts.append) == [
        *map(sha256, (DATA[300:], DATA[:300]))
    ]
    assert sorted(counts) == [50, 300]


def test_work_is_shared_between_threads_and_an_error_in_another_reaches_the_caller():
    caller, together = threading.current_thread(), threading.Event()

    def work(_):
        if threading.current_thread() is not caller:
            together.set()
            raise OSError("in another")
        assert together.wait(60)

    with pytest.raises(OSError, match="in another"):
        on_all_cores(work, iter(int, 1))  # it has no end
