"""`trainonce cluster`: add, upgrade, list and remove."""

import os
import sys
import zipfile
from contextlib import closing
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from orchestrator.sdk.ssh import bootstrap, pythons, wheels, wire
from orchestrator.sdk.ssh.entries import read_entries
from orchestrator.sdk.ssh.release import release
from orchestrator.sdk.ssh.remote import LAUNCHER, Remote
from orchestrator.sdk.ssh.wheels import ClusterPlatform

ADD = ("cluster", "add", "newton", "--ssh", "newton")
OLD_PYTHON = "#!/bin/sh\necho is 3.6.8; exit 1\n"
MODULE = """
module() {
    case "$*" in
        "-t avail") printf '%s\\n' /apps/modules: gcc/12 python/3.9.1 'python/3.12.4(default)' python/3.11.2 >&2 ;;
        "load python/3.12.4") export LOADED=yes ;;
        *) echo "Unable to locate a modulefile" >&2; return 1 ;;
    esac
}
"""


@pytest.fixture
def wheelhouse(tmp_path, monkeypatch):
    """The laptop's only index, of the libraries that are installed."""
    (folder := tmp_path / "wheelhouse").mkdir()
    wanted, packed = [(each, "") for each in wheels.our_requirements()], set()
    for text, extra in wanted:
        if (need := Requirement(text)).marker is None or need.marker.evaluate({"extra": extra}):
            if (name := canonicalize_name(need.name)) not in packed and name != "pip":
                wheels.repack(name, folder)
            extras = {*need.extras, *([] if name in packed else [""])}
            wanted += [(each, extra) for each in metadata.requires(name) or () for extra in extras]
            packed.add(name)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(folder)}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    return folder


def bare(laptop):
    """It has neither trainonce nor an index."""
    newton = laptop.start("newton", installed=False)
    newton.write(".bash_profile", f"export PIP_CONFIG_FILE=/dev/null PIP_NO_INDEX=1\n{MODULE}")
    return newton


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.cold
def test_a_bare_cluster_is_added_trains_and_is_upgraded(laptop, lab, wheelhouse, monkeypatch, request):
    newton = bare(laptop)
    top = newton.home / bootstrap.FOLDER
    # For the fixture to end its jobs with.
    request.addfinalizer(lambda: (newton.home / ".bash_profile").write_text(f"PATH={top}/venv/bin:$PATH"))
    newton.run("mkdir bin && ln -s /usr/bin/* bin && rm -f bin/sbatch bin/python*")
    newton.write("bin/python3", OLD_PYTHON).chmod(0o755)
    newton.run('mkdir -p miniforge3/bin && ln -s "$1" miniforge3/bin/python3', os.path.realpath(sys.executable))
    newton.run("echo 'PATH=~/bin; echo Welcome; cat >/dev/null' >>.bash_profile")
    add = (*ADD, "--setup", "module load python/3.12.4", "--root", "$SCRATCH/runs")

    newton.relay.cut_after = 500_000
    assert "not finished, so run this again" in lab.cli(*add, expect=1).err
    assert (read_entries(lab.home), (top / "venv").exists()) == ({}, False)

    # As if only the cluster's platform needed it, so that the laptop's pip leaves it out.
    download, asked = wheels.download, []

    def forgetful(requirements, platform, folder):
        download(requirements, platform, folder)
        asked.append(requirements[-1])
        if len(asked) == 1:
            next(folder.glob("mako-*")).unlink()

    monkeypatch.setattr(wheels, "download", forgetful)
    said = lab.cli(*add, expect=1)
    assert "newton: scheduler: A login shell there has no sbatch" in said.out, said.err
    assert "torch and DeepSpeed" in said.out
    assert [each.lower() for each in asked[1:]] == ["mako"]
    assert (top / "setup.sh").stat().st_mode & 0o777 == 0o600
    assert (lab.home / "clusters/newton.json").exists()

    with (lab.home / "clusters.yaml").open("a") as file:
        file.write("  scheduler: local\n")
    newton.run('echo "export MINE=kept" >>"$1"', top / "setup.sh")
    lab.tally(cluster="newton", total=3, launcher='echo "$LOADED $MINE $PATH"; ~/miniforge3/bin/python3', code=".")
    lab.write("campaign.yaml", lab.file.read_text().replace(str(lab.notes), str(newton.scratch)))
    lab.submit()
    lab.wait()
    lab.assert_weights(3)
    # A job itself puts its Python last on the PATH.
    assert f"yes kept {newton.home}/bin:{top}/venv/bin\n" in lab.cli("logs", "a").out

    # An installed trainonce makes the same wheel as a checkout.
    build = "import pathlib, orchestrator.sdk.ssh.wheels as w; print(w.our_wheel(pathlib.Path.home()), end='')"
    theirs = newton.run('"$1" -c "$2"', top / "venv/bin/python", build).removeprefix("Welcome\n")
    assert contents(theirs) == contents(wheels.our_wheel(lab.folder))

    (source,) = top.glob("venv/lib/*/site-packages/orchestrator/clock.py")
    source.write_text(source.read_text() + "# older\n")
    setup = (top / "setup.sh").read_text()
    with closing(Remote(read_entries(lab.home)["newton"])) as dashboard:
        old = dashboard.greet()
        assert (old.release != release(), old.python) == (True, str(top / "venv/bin/python"))
        with monkeypatch.context() as patch:
            patch.setattr("orchestrator.sdk.ssh.installing.release", lambda: "another")
            assert "as it was" in lab.cli("cluster", "upgrade", expect=1).err
        (listed,) = lab.json("cluster", "list")
        assert (listed["release"], listed["differs"], listed["arms"]) == (old.release, True, 1)
        dashboard.greet()
        assert f"newton now has {release()}, in place of {old.release}" in lab.cli("cluster", "upgrade").out
        assert (dashboard.greet().release, dashboard.greet().python) == (release(), old.python)
    assert ((top / "setup.sh").read_text(), len(asked), len([*top.glob("venvs/*")])) == (setup, 2, 2)
    assert str(top / "venv/bin/python") in (top / "venv/bin/pip").read_text()

    # An environment of the user's own is upgraded where it is.
    newton.run('cp -aL "$1" own && ln -sf "$(realpath "$1/bin/python")" own/bin/python', top / "venv")
    next(newton.home.glob("own/lib/*/site-packages/trainer/__init__.py")).write_text("# older\n")
    laptop.register(newton={"ssh": {"host": "newton", "command": "own/bin/python -m orchestrator.cli"}})
    (upgrade,) = lab.json("cluster", "upgrade")
    assert (upgrade["outcome"], upgrade["release"]) == ("upgraded", release())


def test_without_a_python_it_names_the_module_and_changes_nothing(laptop, lab):
    newton = bare(laptop)
    newton.write("old python", OLD_PYTHON).chmod(0o755)
    said = lab.cli(*ADD, "--python", "~/old python", expect=1).err
    assert (
        f"{newton.home}/old python is 3.6.8. A module would give one: add --setup 'module load python/3.12.4'" in said
    )
    said = lab.cli(*ADD, "--setup", "module load snake", expect=2).err
    assert "--setup 'module load snake' fails on newton: Unable to locate a modulefile" in said
    assert ((newton.home / ".local").exists(), (lab.home / "clusters.yaml").exists()) == (False, False)


@pytest.mark.parametrize(
    ("avail", "spider", "step"),
    [
        (["Python/3.11.3-GCCcore-12.3.0", "Python/3.9.6", "py-python-dateutil/3.20"], [], "load Python/3.11.3-GCCcore"),
        (["cray-python/3.11.7", "anaconda3/2024.06"], [], "load cray-python/3.11.7'"),
        (["python/3.6.8"], ["Python/", "Python/3.12.3"], "`module spider Python/3.12.3`"),
        (["tools/miniforge3/24.3"], [], "may give one: add --setup 'module load tools/miniforge3/24.3'"),
        (["python/3.10.4", "biopython/3.12"], [], "`uv python install 3.12`"),
    ],
)
def test_the_step_that_would_give_a_python(avail, spider, step):
    assert step in pythons.advice([*(("avail", each) for each in avail), *(("spider", each) for each in spider)], None)


def test_wheels_are_chosen_for_the_cluster_and_not_for_this_machine():
    there = ClusterPlatform("3.14.1", "aarch64", "2.28", True)
    needs = ["a>=1; python_version < '3.14'", "b[c]>=2; platform_machine == 'aarch64'", "d; extra == 'dev'", "e"]
    assert there.needs(needs) == ["b[c]>=2", "e"]
    assert {"manylinux_2_28_aarch64", "manylinux_2_17_aarch64", "manylinux2014_aarch64"} < set(there.tags)
    assert "manylinux_2_29_aarch64" not in there.tags


def test_both_ends_agree_on_the_mark_and_the_launcher():
    assert (bootstrap.MARK, Path(bootstrap.FOLDER, "bin/trainonce")) == (wire.MARK, Path(LAUNCHER))


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["leo", "--ssh", "other"], 3, "leo is already the cluster at leo"),
        (["twin", "--ssh", "leo"], 3, "would all count twice"),
        (["local", "--ssh", "x"], 2, "cannot name a cluster"),
        (["a", "--ssh", "-oProxyCommand=true"], 2, "must name one host"),
        (["a", "--ssh", ""], 2, "must name one host"),
        (["a", "--ssh", "x", "--template", "leonard"], 2, "Did you mean leonardo?"),
        (["a", "--ssh", "x", "--setup", "a\nb"], 2, "--setup must be one line"),
        (["a", "--ssh", "x", "--root", ""], 2, "--root must be one line"),
        (["own", "--ssh", "own", "--python", "python3"], 2, "`ssh.command` of its own"),
    ],
)
def test_bad_input_is_refused_before_any_login(lab, monkeypatch, words, status, said):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    lab.home.mkdir()
    (file := lab.home / "clusters.yaml").write_text(text := "leo: {ssh: leo}\nown: {ssh: {host: own, command: x}}\n")
    assert said in lab.cli("cluster", "add", *words, expect=status).err
    assert file.read_text() == text


def test_upgrade_leaves_a_checkout_alone_and_tries_no_second_login(laptop, lab):
    newton, leo = laptop.start("newton"), laptop.start("leo", sshd=["DenyUsers me"])
    laptop.register(newton={"ssh": {"host": "newton", "command": f"{sys.executable} -P -m orchestrator.cli"}})
    outcomes = [each["outcome"] for each in lab.json("cluster", "upgrade", expect=1)]
    assert (outcomes, leo.relay.connections) == (["current", "failed"], 1)
    said = lab.cli("cluster", "upgrade", "newton", expect=1).err
    assert "may be a checkout" in said
    assert "take `ssh.command` out of its entry" in said
    assert not (newton.home / LAUNCHER).exists()
    assert "Did you mean newton?" in lab.cli("cluster", "upgrade", "nweton", expect=2).err


def test_a_cluster_is_listed_as_last_seen_and_removed_only_knowingly(laptop, lab):
    newton = laptop.start("newton")
    laptop.register()
    lab.campaign(cluster="newton", command="sleep 600")
    lab.submit()
    assert lab.cli("cluster", "list").out.split("\n")[1].split() == ["newton", "newton", release(), "1", "ok"]
    newton.relay.mode = "down"
    newton.relay.cut()
    said = lab.cli("cluster", "list", expect=1).out
    assert ("newton cannot be reached" in said, "It was last seen" in said) == (True, True)
    assert "had not ended there: c/a" in lab.cli("cluster", "remove", "newton", expect=3).err
    assert "as they were" in lab.cli("cluster", "remove", "newton", "--yes").out
    assert [*lab.home.glob("clusters/newton.*")] == []
    assert "No cluster has `ssh`" in lab.cli("cluster", "list").out
    assert "c/a" in newton.run("trainonce status")
