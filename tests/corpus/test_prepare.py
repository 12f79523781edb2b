import errno
import gzip
import hashlib
import signal
import subprocess
from unittest import mock

import pytest
from ruamel.yaml import YAML
from support.lab import TRAINONCE
from support.waiting import until

from orchestrator.corpus import prepare, shuffle
from trainonce.storage import Storage


@pytest.fixture
def corpus(bench):
    return bench.put("a.txt", "one\n\ntwo\n\nthree\n\nfour")


def test_the_manifest_describes_the_files(bench, corpus):
    prepared = bench.prepare(corpus, "--seed", 3, validation=0.5)
    manifest = Storage().read(prepared.folder / "manifest.json")
    assert bench.made() == ["out", "out/manifest.json", "out/train.bin", "out/validation.bin"]
    assert [manifest[key] for key in ("dtype", "vocabulary", "eos", "seed")] == ["uint16", 257, 256, 3]
    for side, data in zip(("train", "validation"), prepared.data(), strict=True):
        assert data
        assert manifest["files"][f"{side}.bin"] == {
            "tokens": len(data) // 2,
            "documents": len(prepared.texts(side)),
            "sha256": hashlib.sha256(data).hexdigest(),
        }
    assert not bench.home.exists()


@pytest.mark.parametrize(("out", "fraction"), [("out", 0.5), ("a, b: #c", 0.5), ("out", 0)])
def test_it_prints_lines_for_a_campaign_file(bench, corpus, out, fraction):
    figures, lines = bench.cli(*bench.command(corpus, out=out, validation=fraction)).out.split("campaign file:")
    folder = bench.folder / "made" / out
    validation = {"validation": {"path": str(folder / "validation.bin")}} if fraction else {}
    assert YAML().load(lines) == {"trainer": {"data": [{"path": str(folder / "train.bin")}], **validation}}
    assert f"{(folder / 'train.bin').stat().st_size // 2} tokens in" in figures


def test_an_empty_folder_is_filled_and_a_full_one_is_kept(bench, corpus):
    (bench.folder / "made/out").mkdir(parents=True)
    prepared = bench.prepare(corpus)
    data = prepared.data()
    assert "not an empty folder" in bench.refused(corpus, "--seed", 1, expect=3)
    assert "not an empty folder" in bench.refused(corpus, out="out/train.bin", expect=3)
    assert prepared.data() == data


def test_a_place_where_no_folder_can_appear_is_refused_before_the_work(bench, corpus, monkeypatch):
    assert f"{corpus} is a file" in bench.refused(corpus, out=corpus / "out")
    monkeypatch.chdir(bench.notes)
    assert "the current folder" in bench.refused(corpus, out=bench.notes)


def test_a_folder_that_is_filled_meanwhile_is_kept(bench, corpus):
    def rival(_):
        (bench.folder / "made/out/theirs").mkdir(parents=True, exist_ok=True)

    with mock.patch.object(prepare, "sync", rival):
        bench.cli(*bench.command(corpus), expect=3)
    assert bench.made() == ["out", "out/theirs"]


def test_everything_is_on_the_disk_before_the_folder_appears(bench, corpus):
    synced = {}
    with mock.patch.object(prepare, "sync", lambda path: synced.update({path.name[:14]: "out" in bench.made()})):
        bench.prepare(corpus)
    assert synced == dict.fromkeys(["train.bin", "validation.bin", "manifest.json", ".out.unfinishe"], False)


def test_space_is_checked_first_and_for_the_unpacked_text(bench):
    path = bench.put("a.txt.gz", gzip.compress(b"word " * 20_000))
    with mock.patch("shutil.disk_usage", lambda _: mock.Mock(free=190_000)):
        said = bench.refused(path, expect=1)
    assert "needs about 220 kB" in said
    assert "Tokenizing" not in said


def test_a_disk_that_fills_up_is_left_as_it_was(bench, corpus):
    with mock.patch.object(shuffle.Deck, "draw", side_effect=OSError(errno.EDQUOT, "Disk quota exceeded")):
        assert "was not made: Disk quota exceeded" in bench.refused(corpus, expect=1)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_leaves_nothing_that_looks_finished(bench, corpus, caplog, ending):
    endless = bench.put("b.txt.gz", gzip.compress(b"a document\n\n" * 100_000) * 100)
    with subprocess.Popen([*TRAINONCE, *bench.command(endless)], stderr=subprocess.DEVNULL) as run:
        try:
            until(lambda: any(name.endswith(".tokens") for name in bench.made()), "tokens to be written")
        finally:
            run.send_signal(ending)
    left = bench.made()
    assert run.returncode in (-signal.SIGKILL, 128 + signal.SIGTERM)
    assert bool(left) == (ending == signal.SIGKILL)
    assert all(name.startswith(".out.unfinished-") and "manifest" not in name for name in left)
    assert len(bench.prepare(corpus).texts()) == 4
    assert ("was killed" in caplog.text) == bool(left)
