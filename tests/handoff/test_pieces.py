"""Checkpoints with files of several pieces, whose seals hold no plain sum."""

import subprocess
from pathlib import Path

import pytest

from orchestrator.handoff import copying
from trainonce.hashing import hash_file
from trainonce.saving import digests
from trainonce.saving.seal import find_problems, read_seal

pytestmark = pytest.mark.service


@pytest.fixture
def checkpoint(lab, finished, monkeypatch):
    monkeypatch.setattr(digests, "PIECE_SIZE", 10)
    lab.tally(total=2)
    return finished(2) / "checkpoint-2"


def test_a_bundle_lists_plain_sums_and_its_adopter_gets_the_same_seal(lab, there, bundle, checkpoint):
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)
    subprocess.run(["sha256sum", "-c", "--strict", "--quiet", "SHA256SUMS"], cwd=bundle, check=True)
    with there:
        there.cli("adopt", bundle)
        arrived = Path(there.show()["directory"], "attempt-1/output/checkpoint-2")
    assert read_seal(checkpoint).has_pieces
    assert (read_seal(arrived), find_problems(arrived, 2)) == (read_seal(checkpoint), [])


def test_a_change_between_the_verifying_and_the_copy_stops_the_bundle(lab, bundle, checkpoint, monkeypatch):
    def change_and_copy(source, *rest, copy=copying.copy):
        if source.name == "rank-0":
            source.write_text(source.read_text()[::-1])
        return copy(source, *rest)

    monkeypatch.setattr(copying, "copy", change_and_copy)
    result = lab.cli("handoff", "a", "--to", "anyone", "--out", bundle, expect=None)
    assert (result.status != 0, "rank-0 changed while it was being copied" in result.err) == (True, True)


def test_reseal_accepts_an_edit_and_keeps_the_pieces(lab, checkpoint):
    assert "Nothing to change" in lab.cli("reseal", "a", "--accept", "why").out
    (checkpoint / "rank-0").write_text("x" * 64)
    lab.cli("reseal", "a", "--accept", "why")
    assert (read_seal(checkpoint).has_pieces, find_problems(checkpoint, 2)) == (True, [])


def test_reseal_keeps_the_plain_sums_of_an_earlier_release_whose_jobs_may_read_it(lab, finished, monkeypatch):
    lab.tally(total=2)
    checkpoint = finished(2) / "checkpoint-2"
    monkeypatch.setattr(digests, "PIECE_SIZE", 10)
    assert "Nothing to change" in lab.cli("reseal", "a", "--accept", "why").out
    (checkpoint / "rank-0").write_text("x" * 64)
    lab.cli("reseal", "a", "--accept", "why")
    assert read_seal(checkpoint).files == {"rank-0": {"size": 64, "sha256": hash_file(checkpoint / "rank-0")}}
