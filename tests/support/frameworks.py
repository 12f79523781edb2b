"""Fixtures for the tests that run torch and the frameworks on it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.needs import missing

SUPPORT = Path(__file__).parent
CHECKOUT = SUPPORT.parents[1]
HAND_OVER = SUPPORT / "forked/sitecustomize.py"  # a command that sets its own PYTHONPATH needs a copy on it
OLDER_FRAMEWORKS = Path(sys.prefix, "older-frameworks")


@pytest.fixture(autouse=True)
def _one_thread(request, monkeypatch):
    """torch reads this when it is imported. Its threads spin while they wait for a busy core."""
    if request.node.get_closest_marker("frameworks") or request.node.get_closest_marker("cold"):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives a folder that `make(folder)` has filled, once for all workers."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "once"
    shared.mkdir(exist_ok=True)

    def made(name, make):
        from filelock import FileLock

        folder, done = shared / name, shared / f"{name}.done"
        with FileLock(shared / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                done.touch()
        return folder

    return made


@pytest.fixture(scope="session")
def _framework_variables(once):
    if shutil.which("gcc") is None:
        missing("A C compiler", "sudo apt-get install g++")
    build = ["gcc", "-shared", "-fPIC", "-o", "loopback.so", SUPPORT / "loopback.c", "-ldl"]
    library = once("loopback", lambda folder: subprocess.run(build, cwd=folder, check=True)) / "loopback.so"
    return {
        "LD_PRELOAD": str(library),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "HF_HUB_OFFLINE": "1",
    }


@pytest.fixture
def launchers(_framework_variables, monkeypatch):
    """Lets jobs use torchrun and its kin as users write them, and yet listen on loopback alone."""
    for name, value in _framework_variables.items():
        monkeypatch.setenv(name, value)
    return _framework_variables


@pytest.fixture(scope="session")
def forker(once, _framework_variables):
    """`forker(frameworks)` gives the variables under which a Python program runs in a fork that has imported them."""

    def variables(frameworks="torch"):
        path = [str(HAND_OVER.parent)]
        if frameworks == "older":
            if not OLDER_FRAMEWORKS.is_dir():
                missing("The older frameworks", "make lint")
            path.append(str(OLDER_FRAMEWORKS))
        ours = {**_framework_variables, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        ours["PYTHONPATH"] = os.pathsep.join(path)

        def start(folder):
            address = Path(tempfile.mkdtemp(prefix="forker-"), "socket")  # pytest's own paths are too long for one
            whole_run = os.getppid() if "PYTEST_XDIST_WORKER" in os.environ else os.getpid()
            command = ["setsid", "-f", sys.executable, "-u", "-P", SUPPORT / "forker.py", frameworks, address]
            environment = {name: value for name, value in (os.environ | ours).items() if name != "FORKER"}
            environment["PATH"] += os.pathsep + str(Path(sys.executable).parent)
            with (folder / "log").open("w") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
                subprocess.run([*command, str(whole_run)], env=environment, cwd=folder, **streams)
            assert address.exists(), (folder / "log").read_text()
            (folder / "address").write_text(str(address))

        return {**ours, "FORKER": (once(f"forker-{frameworks}", start) / "address").read_text()}

    return variables


@pytest.fixture
def fork_from(forker, monkeypatch, tmp_path):
    """`fork_from(frameworks)` sends every Python program of this test and its jobs, but trainonce's own, to a forker.

    Between `lab.plant("cold")` and `lab.lift("cold")`, programs start from nothing, as a test of signals needs.
    """
    monkeypatch.setenv("FORKER_UNLESS", str(tmp_path / "notes/cold"))

    def use(frameworks):
        for name, value in forker(frameworks).items():
            monkeypatch.setenv(name, value)

    return use


@pytest.fixture
def forked(fork_from):
    fork_from("torch")


@pytest.fixture(scope="session")
def cpu_adam(once, forker):
    """Compiled beforehand, since that takes longer than a test's chunks last."""
    if shutil.which("g++") is None:
        missing("A C++ compiler", "sudo apt-get install g++")
    load = [sys.executable, "-c", "from trainer import cpu_adam; cpu_adam.load()"]
    once("cpu-adam", lambda _: subprocess.run(load, env=os.environ | forker(), check=True))


@pytest.fixture
def examples(lab):
    shutil.copy(CHECKOUT / "README.md", lab.folder)
    return shutil.copytree(CHECKOUT / "examples", lab.folder / "examples", ignore=shutil.ignore_patterns("runs"))
