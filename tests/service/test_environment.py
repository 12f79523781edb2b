"""Every job of an arm gets the variables and the umask of its submit, whoever queues it."""

import json
import os
import shutil
import stat
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from support.lab import SCRIPTS
from support.waiting import until

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.environment import recorded_environment

SECRET = "a-secret-with-no-telling-shape"
FIRST = {
    "FOO": "first",
    "MY_TOKEN": SECRET,
    "ODD": "two\nlines, 'quotes', $HOME and \udcff",
    "BASH_FUNC_module%%": "() { echo loaded; }",
    "TMUX": "/tmp/tmux-0/default,1,0",
    "SBATCH_ARRAY_INX": "0-3",
}
OTHER = {"FOO": "second", "ONLY_LATER": "1"}
NOTE = """
import json, os, sys
with open(sys.argv[1], "a") as notes:
    print(json.dumps({**os.environ, "umask": os.umask(0)}), file=notes)
"""


@contextmanager
def shell(variables, umask=0o022):
    before = os.umask(umask)
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        os.umask(before)


def noting_arm(lab, **keys):
    """Each job trains one update, after it has noted its surroundings."""
    lab.write("note.py", NOTE)
    shutil.copy(SCRIPTS / "tally.py", lab.project)
    command = f"LOADED=$(module) python3 note.py {lab.notes}/seen && python3 tally.py {lab.notes} --total 3"
    lab.campaign(command=command, resources={"time": "1s"}, stop={"margin": "1s"}, **keys)


def seen(lab, *names):
    return [tuple(map(json.loads(line).get, names)) for line in (lab.notes / "seen").read_text().splitlines()]


def recorded(lab):
    return recorded_environment(ArmDirectory(Path(lab.show()["directory"])).history())


def copies(lab):
    return [*lab.project.glob("runs/.trainonce/environments/*"), *lab.home.glob("environments/*")]


@pytest.mark.parametrize(
    "cluster", [pytest.param("local", marks=pytest.mark.processes), pytest.param("slurm", marks=pytest.mark.slurm)]
)
def test_jobs_get_the_environment_of_the_submit_until_another_is_recorded(lab, request, cluster):
    if cluster == "slurm":
        request.getfixturevalue("slurm")
    noting_arm(lab, until=2)
    with shell(FIRST, 0o027):
        lab.submit("--hold")

    with shell(OTHER, 0o002):
        resumed = lab.cli("resume", "a")
        lab.wait()
        amended = lab.cli("amend", "a", "--environment")
    lab.cli("amend", "a", "--set", "until=3")
    lab.wait()

    names = ("FOO", "MY_TOKEN", "ODD", "LOADED", "ONLY_LATER", "TMUX", "SBATCH_ARRAY_INX", "umask")
    first = ("first", SECRET, FIRST["ODD"], "loaded", None, None, None, 0o027)
    assert seen(lab, *names) == [first, first, ("second", None, None, "", "1", None, None, 0o002)]
    differences = "the umask, BASH_FUNC_module%%, FOO, MY_TOKEN, ODD, ONLY_LATER"
    assert differences in resumed.out
    assert "`trainonce amend c/a --environment`" in resumed.out
    assert differences in amended.out
    holders = {path for path in lab.folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()}
    assert {path.parent.name for path in holders if lab.home / "local" not in path.parents} == {"environments", "notes"}


def test_a_job_that_waits_is_replaced_by_one_with_the_new_environment(lab, slurm):
    lab.tally(resources={"sbatch": ["--begin=now+1hour"]})
    lab.submit()
    assert "Nothing to change" in lab.cli("amend", "a", "--environment").out

    with shell(OTHER):
        lab.cli("amend", "a", "--environment")

    old, new = lab.allocations()
    assert (old["reason"], slurm.queue()) == (
        "It was replaced by one with another environment.",
        {new["job_id"]: "PENDING"},
    )


def test_the_record_is_private_whatever_the_umask_and_a_dry_run_makes_none(lab):
    lab.tally()
    with shell(FIRST, 0):
        lab.submit("--dry-run")
        assert copies(lab) == []
        lab.submit("--hold")
        lab.submit("--hold")
    assert [stat.S_IMODE(path.stat().st_mode) for path in copies(lab)] == [0o600, 0o600]


def test_without_either_copy_nothing_is_queued_until_an_environment_is_recorded(lab):
    lab.tally()
    with shell(FIRST):
        lab.submit("--hold")
    under_the_root, in_the_home = copies(lab)
    under_the_root.unlink()
    assert recorded(lab).variables["FOO"] == "first"
    in_the_home.write_text("")

    lab.cli("resume", "a", expect=1)

    shown = lab.show()
    assert (shown["state"], shown["code"], lab.allocations()) == ("failed", "environment_gone", [])
    assert str(under_the_root) in shown["reason"]
    assert "--environment" in shown["next_step"]
    with shell(OTHER):
        lab.cli("amend", "a", "--environment")
    assert recorded(lab).variables["FOO"] == "second"


def test_a_submit_that_begins_from_zero_takes_todays_environment_and_one_that_goes_on_does_not(lab):
    lab.tally()
    with shell(FIRST):
        lab.submit("--hold")

    with shell(OTHER):
        lab.tally(total=21)
        lab.submit("--accept", "longer", "--hold")
        assert recorded(lab).variables["FOO"] == "first"
        lab.tally(total=22)
        said = lab.submit("--restart", "--hold")

    assert "It takes today's environment too." in said.out
    assert recorded(lab).variables["FOO"] == "second"


def test_a_token_for_slurm_that_expires_does_not_end_the_chain(lab, own_slurm):
    key = lab.folder / "jwt.key"
    key.write_bytes(os.urandom(32))
    key.chmod(0o600)
    slurm = own_slurm(nodes=1, AuthAltTypes="auth/jwt", AuthAltParameters=f"jwt_key={key}")
    lab.tally(total=2, resources={"time": "1s", "sbatch": ["--hold"]}, stop={"margin": "1s"})

    def submitted():
        with shell(dict([slurm.run("scontrol", "token", "lifespan=3").split("=")])):
            lab.submit(expect=None)
            return time.time() if slurm.queue() else lab.cli("tick") and None

    began = until(submitted, "a job that was queued with a token")
    until(lambda: time.time() > began + 4, "the token to expire")

    def release():
        for job in slurm.queue():
            slurm.run("sh", "-c", f"scontrol release {job} || true")
        return lab.trained() == [1, 2]

    until(release, "both chunks, with no command run")
    assert lab.wait()["update"] == 2
