"""Whatever may hold a secret is private to its user, and colleagues still read logs and checkpoints."""

import os
import pickle
import stat
from pathlib import Path

import pytest
from support.sites import Elsewhere

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.schemas.filters import LogQuery
from orchestrator.service.reports.logs import read_logs

pytestmark = [pytest.mark.slow, pytest.mark.processes]
SECRET = "nothing-gives-it-away"  # so it is the file's mode that keeps it, and not a guess at what secrets look like


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def readable_by_others(folder):
    for path in (each for each in folder.iterdir() if not each.is_symlink()):
        mode = path.stat().st_mode
        if path.is_dir() and mode & (stat.S_IXGRP | stat.S_IXOTH):
            yield from readable_by_others(path)
        elif path.is_file() and mode & (stat.S_IRGRP | stat.S_IROTH):
            yield path


def leaks(*folders):
    return [path for folder in folders for path in readable_by_others(folder) if SECRET.encode() in path.read_bytes()]


def train_with_secrets_everywhere(lab):
    lab.home.mkdir()  # as the user may have, open to others
    lab.write("config.yaml", f"a: {SECRET}")
    lab.tally(
        total=4,
        until=2,
        launcher=f"A={SECRET} python3",
        env={"B": SECRET},
        exports={"C": SECRET},
        setup=f"D={SECRET}",
        gate=f"true {SECRET}",
        after=f"true {SECRET}",
        render={"config": "config.yaml"},
        resources={"sbatch": f"--comment={SECRET}"},
    )
    lab.submit()
    lab.wait()
    lab.cli("amend", "a", "--set", "until=3", "--set", f"setup=E={SECRET}")
    return lab.wait()


def as_a_colleague(look):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setgroups([])
            os.setgid(65534)
            os.setuid(65534)
            os.write(writing, pickle.dumps(look()))
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with open(reading, "rb") as answer:
        return pickle.load(answer)


def test_no_file_that_others_can_read_holds_a_secret_here_or_where_the_arm_is_adopted(lab, arranged):
    shown = arranged(train_with_secrets_everywhere)
    arm, runs = Path(shown["directory"]), lab.project / "runs"

    assert leaks(runs, lab.home) == []
    kept = {arm / "attempt-1/allocations/0001/output-0.log", Path(shown["output"], "checkpoint-3/rank-0")}
    assert kept <= set(readable_by_others(runs))

    (bundles := lab.folder / "bundles").mkdir()
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundles / "out")
    with Elsewhere(lab.folder / "there") as there:
        there.cli("adopt", bundles / "out", "--set", "until=4")
        there.wait()
        there.cli("handoff", "a", "--to", "anyone", "--out", bundles / "back")
    lab.cli("adopt", bundles / "back")
    assert leaks(runs, there.project, bundles) == []


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_a_colleague_can_follow_the_arm_and_read_its_logs(lab, arranged):
    shown = arranged(train_with_secrets_everywhere)

    def look():
        directory = ArmDirectory(Path(shown["directory"]))
        history = directory.history()
        return history.completion.sealed, history.spec.digest, read_logs(directory, LogQuery()).text, repr(history)

    *seen, everything = as_a_colleague(look)
    assert (seen, SECRET in everything) == ([3, shown["digest"], "[rank0] update 1\n[rank0] update 2\n"], False)


def test_the_files_of_an_arm_from_before_are_made_private_when_it_is_opened(lab, arranged):
    arranged(train_with_secrets_everywhere)
    runs = lab.project / "runs"

    def expose():
        for path in (*runs.rglob("*"), lab.home / "trainonce.db"):
            path.chmod(0o755 if path.is_dir() else 0o644)
        assert len(leaks(runs, lab.home)) > 10

    expose()
    lab.show()
    assert leaks(runs, lab.home) == []

    expose()
    (mark,) = lab.home.glob("surveyed-*")
    mark.unlink()  # as at the first command after an upgrade
    lab.cli("status")
    assert leaks(runs, lab.home) == []


def test_a_new_token_is_a_setting_and_no_other_experiment(lab):
    lab.campaign(command="echo $HF_TOKEN >{{output}}/used", env={"HF_TOKEN": "first-token"})
    lab.submit("--hold")
    lab.campaign(command="echo $HF_TOKEN >{{output}}/used", env={"HF_TOKEN": "second-token"}, arms={"b": {}})
    assert "same science and code as c/a" in lab.submit(expect=3).err
    lab.campaign(command="echo $HF_TOKEN >{{output}}/used", env={"HF_TOKEN": "second-token"})

    assert "env.HF_TOKEN: ******** -> ********" in lab.submit().out
    lab.submit("--amend")
    assert "only with --accept" in lab.cli("amend", "a", "--set", "env.OTHER=1", expect=3).err
    assert lab.json("amend", "a", "--set", "env.HF_TOKEN=second-token")[0]["changed"] is False
    lab.cli("amend", "a", "--set", "env.HF_TOKEN=third-token")

    lab.cli("resume", "a")
    assert Path(lab.wait()["output"], "used").read_text() == "third-token\n"
