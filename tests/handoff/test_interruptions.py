"""The process dies, with no chance to clean up, before each rename and link in turn, and amid the copying."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

from orchestrator.armdir.directory import ArmDirectory

pytestmark = pytest.mark.slow
KILLED = 137


def killed_at(step, lab, *arguments):
    """Whether the command was still at work by then."""
    if (child := os.fork()) == 0:
        steps, copies = itertools.count(), itertools.count()

        def audit(event, details):
            copies_one = event == "open" and str(details[1])[:1] in "wa" and next(copies) % 8 == 0
            if (copies_one or event in ("os.rename", "os.link", "shutil.rmtree")) and next(steps) == step:
                os._exit(KILLED)

        try:
            os.fsync = lambda _: None  # a kill loses no page
            sys.addaudithook(audit)
            os._exit(lab.cli(*arguments, expect=None).status)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, KILLED)
    return status == KILLED


def each_kill(lab, side, arguments, check):
    """From the same files each time."""
    saved = shutil.copytree(
        lab.folder, lab.folder.with_name(f"{lab.folder.name}-{arguments[0]}-{side is lab}"), symlinks=True
    )
    step = 0
    while killed_at(step, side, *arguments):
        step += 1
        check()
        for path in lab.folder.iterdir():
            if path.name != "there" and path.is_dir():
                shutil.rmtree(path)
        for path in (*(lab.folder / "there/project").iterdir(), lab.folder / "there/home"):
            shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(saved, lab.folder, symlinks=True, dirs_exist_ok=True)
    return step


def owners(lab):
    folders = (lab.project / "runs/c/a", lab.folder / "there/project/runs/c/a")
    return sum(folder.exists() and not ArmDirectory(folder).history().handed_off for folder in folders)


def test_a_kill_at_any_step_leaves_one_owner_at_most_and_running_it_again_finishes(lab, there, bundle, monkeypatch):
    monkeypatch.setenv("TRAINONCE_LEASE_TTL", "1s")
    lab.tally(total=6, until=2, checkpoints={"every": 1})
    lab.submit()
    lab.wait()
    back = lab.folder / "back"

    def finish_handoff():
        if not (bundle / "SHA256SUMS").exists():
            with there:
                assert there.cli("adopt", bundle, expect=None).status
        assert lab.json("handoff", "a", "--to", "anyone", "--out", bundle)["checkpoints"] == [2, 1]
        assert os.system(f"cd {bundle} && sha256sum -c --quiet SHA256SUMS") == 0
        assert owners(lab) == 0

    def finish_adoption(side, folder, update):
        def finish():
            assert owners(lab) <= 1
            assert side.json("adopt", folder)["arm"]["update"] == update
            shown = side.show()
            assert (owners(lab), shown["state"], len(side.json("updates", "a"))) == (1, "completed", update)
            assert side.json("verify", shown["output"])["latest"] == str(Path(shown["output"], f"checkpoint-{update}"))

        return finish

    assert each_kill(lab, lab, ("handoff", "a", "--to", "anyone", "--out", bundle), finish_handoff) > 5
    with there:
        assert each_kill(lab, there, ("adopt", bundle), finish_adoption(there, bundle, 2)) > 5
        there.cli("amend", "a", "--set", "until=4")
        there.wait()
        there.cli("handoff", "a", "--to", "anyone", "--out", back)
    assert each_kill(lab, lab, ("adopt", back), finish_adoption(lab, back, 4)) > 5
    lab.cli("amend", "a", "--set", "until=6")
    lab.wait()
    assert lab.trained() == [1, 2, 3, 4, 5, 6]
