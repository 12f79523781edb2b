import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainonce.errors import DamagedRecordError, NewerFormatError
from trainonce.saving.seal import contents
from trainonce.storage import Appender, Storage


def test_of_many_who_create_one_record_exactly_one_wins(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        won = list(pool.map(lambda n: Storage().create(tmp_path / "record", {"by": n}), range(64)))

    assert won.count(True) == 1
    assert Storage().read(tmp_path / "record") == {"by": won.index(True)}
    assert [path.name for path in tmp_path.glob("*record*")] == ["record"]


@pytest.mark.parametrize(
    ("text", "error"),
    [('{"format": 2}', NewerFormatError), ("{}", DamagedRecordError), ('{"format": 1', DamagedRecordError)],
)
def test_a_record_that_cannot_be_understood_is_an_error_that_names_it(tmp_path, text, error):
    (tmp_path / "odd.json").write_text(text)
    with pytest.raises(error, match=r"odd\.json"):
        Storage().read(tmp_path / "odd.json")


def failing(real, times, *, after=False, number=errno.EIO):
    """With `after`, the call takes effect and only its answer is lost."""
    left = iter(range(times))

    def call(*arguments, **options):
        if next(left, None) is None:
            return real(*arguments, **options)
        if after:
            real(*arguments, **options)
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("call", ["link", "rename", "fsync"])
def test_a_patient_step_is_done_once_whether_or_not_the_call_that_failed_took_effect(
    tmp_path, monkeypatch, call, after
):
    storage = Storage(patience=60)
    monkeypatch.setattr(os, call, failing(getattr(os, call), 1, after=after))

    assert storage.create(tmp_path / "a", {"n": 1})
    storage.move(tmp_path / "a", tmp_path / "b")

    assert (storage.read(tmp_path / "b"), (tmp_path / "a").exists()) == ({"n": 1}, False)


def test_a_move_waits_while_the_file_is_busy_but_not_for_a_cause_that_will_not_pass(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    monkeypatch.setattr(os, "rename", failing(os.rename, 2, number=errno.EBUSY))
    Storage(patience=60).move(tmp_path / "a", tmp_path / "b")
    monkeypatch.setattr(os, "rename", failing(os.rename, 1, number=errno.EACCES))
    with pytest.raises(PermissionError):
        Storage(patience=60).move(tmp_path / "b", tmp_path / "c")


def test_what_storage_dropped_before_a_sync_is_appended_again(tmp_path, monkeypatch):
    file = Appender(tmp_path / "log", patience=60)
    file.write(b"one ")
    file.sync()
    file.write(b"two ")
    os.truncate(tmp_path / "log", 4)
    monkeypatch.setattr(os, "fsync", failing(os.fsync, 1))

    file.sync()
    file.write(b"three")

    assert (tmp_path / "log").read_bytes() == b"one two three"


def test_the_remnant_of_a_deleted_file_is_no_part_of_a_checkpoint(tmp_path):
    for name in ("weights", ".nfs00000000012a4c5e00000003", ".nfs-settings"):
        (tmp_path / name).touch()
    assert {".nfs-settings", "weights", "no-slurm.conf"} == set(contents(tmp_path))
