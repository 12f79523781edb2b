import pytest

from orchestrator.handoff import copying


@pytest.mark.parametrize("left", [b"", b"abcdef", b"abcX", b"abcdefghijk", b"abcdefghijk and more"])
def test_a_copy_goes_on_from_whatever_an_earlier_one_left(tmp_path, monkeypatch, left):
    monkeypatch.setattr(copying, "BLOCK", 3)
    (tmp_path / "source").write_bytes(b"abcdefghijk")
    (tmp_path / "target").write_bytes(left)

    copying.copy(tmp_path / "source", tmp_path / "target")

    assert (tmp_path / "target").read_bytes() == b"abcdefghijk"
