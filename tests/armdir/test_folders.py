"""Roots that a group shares, and roots that cannot hold an arm."""

import errno
import os
import stat

import pytest


def modes(lab):
    root = lab.project / "runs"
    folders = (root / "c", root / ".trainonce", *(path for path in (root / ".trainonce").iterdir() if path.is_dir()))
    return {folder.name: stat.S_IMODE(folder.stat().st_mode) for folder in folders}


@pytest.mark.parametrize(
    ("root", "made"), [(0o2775, 0o2775), (0o3770, 0o3775), (0o755, 0o755), (0o1777, 0o755)], ids=oct
)
def test_what_all_arms_of_a_root_share_is_open_to_the_group_that_may_write_there_and_to_no_one_else(lab, root, made):
    (lab.project / "runs").mkdir()
    (lab.project / "runs").chmod(root)
    lab.tally()
    before = os.umask(0o022)
    try:
        lab.submit("--hold")
    finally:
        os.umask(before)
    assert modes(lab) == dict.fromkeys(("c", ".trainonce", "code", "runtime", "environments"), made)


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS], ids=errno.errorcode.get)
def test_a_root_with_no_hard_links_is_refused_before_anything_is_on_record(lab, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "link", refuse)
    lab.tally()
    said = lab.submit(expect=1)
    assert ("has no hard links" in said.err, said.out, lab.json("status")) == (True, "", [])
