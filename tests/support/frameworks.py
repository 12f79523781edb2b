"""Fixtures for the tests that run torch and the frameworks on it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.needs import missing

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def cpu_adam(tmp_path_factory):
    """Compiled beforehand, since that takes longer than a test's chunks last."""
    from filelock import FileLock

    if shutil.which("g++") is None:
        missing("A C++ compiler", "sudo apt-get install g++")
    with FileLock(tmp_path_factory.getbasetemp().parent / "cpu-adam.lock"):  # one build for all workers
        subprocess.run([sys.executable, "-c", "from trainer import cpu_adam; cpu_adam.load()"], check=True)


@pytest.fixture(scope="session")
def _loopback_library(tmp_path_factory):
    if shutil.which("gcc") is None:
        missing("A C compiler", "sudo apt-get install g++")
    library = tmp_path_factory.mktemp("loopback") / "loopback.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", library, CHECKOUT / "tests/support/loopback.c", "-ldl"], check=True
    )
    return library


@pytest.fixture
def launchers(_loopback_library, monkeypatch):
    """Lets jobs use torchrun and its kin as users write them, and yet listen on loopback alone."""
    monkeypatch.setenv("LD_PRELOAD", str(_loopback_library))
    for name, value in {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
        "TORCHDYNAMO_DISABLE": 1,
        "HF_HUB_OFFLINE": 1,
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def examples(lab):
    shutil.copy(CHECKOUT / "README.md", lab.folder)
    return shutil.copytree(CHECKOUT / "examples", lab.folder / "examples", ignore=shutil.ignore_patterns("runs"))
