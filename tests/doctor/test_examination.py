import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from support.sandbox import TOOL


def faults(lab, *options, expect=1):
    findings = lab.json("doctor", lab.file, *options, expect=expect)
    assert all(each["fix"] for each in findings if each["status"] != "ok")
    return {each["check"]: f"{each['message']} {each['fix']}" for each in findings if each["status"] != "ok"}


def stand_in(lab, monkeypatch, name, text):
    path = lab.write(f"bin/{name}", f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}:{os.environ['PATH']}")
    return path


def test_each_request_that_would_never_start_is_named(lab, own_slurm):
    slurm = own_slurm()
    slurm.run("scontrol", "update", "partition=low", "MaxTime=5", "MaxNodes=1", "AllowAccounts=lab", "GraceTime=0")
    slurm.run("scontrol", "update", "partition=scavenge", "State=DOWN")
    cases = [
        ({"partition": "low", "time": "10m"}, "time", "Set resources.time to 5m"),
        ({"sbatch": ["-p low"], "time": "10m"}, "time", "the partition low allows 5m"),
        ({"partition": "low", "nodes": 2}, "nodes", "would wait for ever"),
        ({"partition": "low", "account": "other"}, "account", "does not take the account other"),
        ({"partition": "gpu"}, "partition", "one of main, low"),
        ({"partition": "scavenge"}, "partition", "is DOWN"),
        ({"gpus": 5}, "nodes", "4 GPUs"),
        ({"nodes": 3}, "nodes", "2 of the 2 nodes"),
        ({"sbatch": ["--constraint=h100"]}, "sbatch", "Invalid feature"),
    ]
    for resources, check, words in cases:
        lab.campaign(command="true", resources=resources)
        assert words in faults(lab)[check], resources
    lab.campaign(command="true", resources={"partition": "low", "time": "10m", "time_min": "2m"})
    assert faults(lab, expect=0).keys() - {"space"} == {"accounting", "root", "preemption"}
    lab.campaign(command="true", arms={"fits": {}, "large": {"resources": {"gpus": 5}}})
    assert {tuple(each["arms"]) for each in lab.json("doctor", lab.file, expect=1) if each["status"] == "problem"} == {
        ("large",)
    }
    assert slurm.queue() == {}


def test_no_slurm_and_no_room_are_named(lab, monkeypatch):
    stand_in(lab, monkeypatch, "scontrol", "echo Unable to contact slurm controller >&2; exit 1")
    lab.campaign(command="true", cluster="slurm")
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(lab.folder), fstype="nfs4"),
    ]
    with (
        mock.patch("psutil.disk_partitions", lambda all: mounts),
        mock.patch("shutil.disk_usage", lambda _: mock.Mock(free=10**6)),
    ):
        found = faults(lab)
    assert found.keys() == {"space", "scheduler"}


def test_the_probe_passes_a_good_cluster_and_names_a_missing_python_and_a_ban_on_submitting(lab, slurm, monkeypatch):
    lab.campaign(command="true", resources={"nodes": 2})
    said = lab.cli("doctor", lab.file, "--probe").out
    assert all(words in said for words in ("across two nodes", "may queue its successor"))
    assert "tick --install" not in lab.submit("--dry-run").out

    python = stand_in(
        lab, monkeypatch, "python", f'[ "$SLURMD_NODENAME" = n2 ] && exec /nowhere; exec {sys.executable} "$@"'
    )
    with mock.patch.object(sys, "executable", str(python)):
        assert "n2 cannot run" in faults(lab, "--probe")["nodes see Python"]

    ban = (
        '[ -n "$SLURMD_NODENAME$IN_A_JOB" ] && echo not from here >&2 && exit 1; '
        f'IN_A_JOB=1 exec {shutil.which("sbatch")} "$@"'
    )
    stand_in(lab, monkeypatch, "sbatch", ban)
    assert "not from here" in faults(lab, "--probe", expect=0)["jobs submit jobs"]
    assert "tick --install" in lab.submit("--dry-run").out
    line = lab.cli("tick", "--install", expect=1).err.partition("*/5 * * * * ")[2].strip()  # it has no scrontab
    subprocess.run(line, shell=True, env={}, check=True)
    assert not list(lab.project.glob("runs/.trainonce/probe-*"))


def test_the_probe_names_a_node_that_cannot_see_the_root(lab, own_slurm):
    slurm, root = own_slurm(), lab.folder / "only-here"
    root.mkdir()
    slurm.stop("n2")
    hidden = f"mount -t tmpfs none {root} && {TOOL} start {slurm.folder} n2"
    if subprocess.run(["unshare", "--mount", "sh", "-c", hidden]).returncode:
        pytest.skip("Mounting a file system is not allowed here.")
    lab.campaign(command="true", root=str(root), resources={"nodes": 2})

    assert "n2 cannot see" in faults(lab, "--probe")["nodes see root"]
