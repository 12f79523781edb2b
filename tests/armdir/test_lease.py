import pytest

from orchestrator.armdir.lease import LeaseBook
from orchestrator.clock import Clock
from orchestrator.model.observation import Holder
from trainonce.errors import SupersededError
from trainonce.storage import Storage


class HandClock(Clock):
    time = 0.0

    def monotonic(self):
        return self.time


@pytest.fixture
def book(tmp_path):
    return LeaseBook(tmp_path / "lease", Storage(), HandClock())


def claim(book, generation, token):
    return book.claim(generation, Holder(1, generation, token, "7", ttl=10), book.folder.parent / "quarantine")


def test_a_generation_has_one_holder(book):
    assert claim(book, 1, "first")
    assert claim(book, 1, "second") is None
    assert book.newest().holder.token == "first"


def test_a_confirmation_is_good_for_half_a_ttl(book):
    lease = claim(book, 1, "a")
    assert lease.valid_for() == 0
    lease.confirm()
    book.clock.time = 4
    assert (lease.valid_for(), book.newest().heartbeat) == (1, 1)
    book.clock.time = 5
    assert lease.valid_for() == 0


def test_a_superseded_holder_can_neither_confirm_nor_publish(book, tmp_path):
    old = claim(book, 1, "old")
    old.confirm()
    claim(book, 2, "new")
    (tmp_path / "staged").mkdir()

    with pytest.raises(SupersededError):
        old.move(tmp_path / "staged", tmp_path / "published")
    with pytest.raises(SupersededError):
        old.confirm()
    assert (old.valid_for(), (tmp_path / "published").exists()) == (0, False)


def test_a_claim_closes_a_gate_that_its_predecessor_died_too_early_to_close(book, monkeypatch):
    oldest = claim(book, 1, "oldest")
    with monkeypatch.context() as patch:
        patch.setattr(book, "_close", lambda *_: None)
        claim(book, 2, "died")
    assert book.gate(1, "oldest").exists()

    claim(book, 3, "new")

    assert not book.gate(oldest.generation, "oldest").exists()


def test_a_checkpoint_caught_on_its_way_to_quarantine_is_not_deleted(book, tmp_path):
    old = claim(book, 1, "old")
    (tmp_path / "checkpoint-5").mkdir()
    (tmp_path / "checkpoint-5" / "weights").write_text("precious")
    with pytest.raises(FileNotFoundError):  # the second rename fails, as if its holder had died before it
        old.move(tmp_path / "checkpoint-5", tmp_path / "nowhere" / "checkpoint-5-x", keep=True)

    claim(book, 2, "new")

    assert (tmp_path / "quarantine" / "checkpoint-5-x" / "weights").read_text() == "precious"
