import gc
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support.centre import Centre  # noqa: E402
from support.lab import Lab  # noqa: E402
from support.postgres import Postgres  # noqa: E402
from support.remote import Laptop  # noqa: E402
from support.sandbox import Sandbox  # noqa: E402

pytest_plugins = ["support.tiers", "support.api", "support.shortcuts", "support.frameworks"]

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--on-a-gpu", action="store_true", help="end at once if there is none, in place of skipping")
    parser.addoption("--on-cpus", action="store_true", help="run those of tests/gpu that can do without one")


def pytest_configure(config):
    if config.getoption("--on-a-gpu") and not hasattr(config, "workerinput"):
        import torch

        if not torch.cuda.is_available():
            pytest.exit(
                f"There is no GPU that {sys.executable} can use. To run the same on CPUs, add ARGS=--on-cpus.", 1
            )


@pytest.fixture(autouse=True, scope="module")
def _imports_are_not_collected():
    """Or each full collection would walk through all of torch, once some test has imported it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_installation(tmp_path, monkeypatch):
    """No test can reach the user's real database, service or cluster."""
    for name in [name for name in os.environ if name.startswith(("TRAINONCE_", "SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "no-slurm.conf").touch()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "no-slurm.conf"))
    monkeypatch.setenv("TRAINONCE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRAINONCE_LEASE_TTL", "6s")
    monkeypatch.setenv("TRAINONCE_POLL_INTERVAL", "1s")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def lab(tmp_path, _own_installation, _warm_engines):
    lab = Lab(tmp_path, "local")
    yield lab
    os.environ.pop("TRAINONCE_URL", None)
    lab.clean_up()


@pytest.fixture(scope="session")
def _shared_sandbox():
    with closing(Sandbox("--nodes", "2", "--accounting")) as sandbox:
        yield sandbox


@pytest.fixture
def slurm(_shared_sandbox, monkeypatch, lab):
    """Real Slurm with an empty queue, which `lab` submits to."""
    for name, value in _shared_sandbox.variables.items():
        monkeypatch.setenv(name, value)
    lab.cluster = "slurm"
    yield _shared_sandbox
    lab.clean_up()
    _shared_sandbox.empty()


@pytest.fixture
def own_slurm(monkeypatch, lab):
    """Starts a cluster that the test may break. Takes the sandbox's flags, and slurm.conf settings."""
    with ExitStack() as stack:

        def start(*flags, nodes=2, version="24.11", **settings):
            options = (word for key, value in settings.items() for word in ("--set", f"{key}={value}"))
            sandbox = stack.enter_context(closing(Sandbox("--nodes", str(nodes), *flags, *options, version=version)))
            for name, value in sandbox.variables.items():
                monkeypatch.setenv(name, value)
            lab.clean_up = lambda: None  # its jobs end with the cluster
            lab.cluster = "slurm"
            return sandbox

        yield start


@pytest.fixture
def own_centre(_own_installation):
    """Starts a `Centre`, with its arguments."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(closing(Centre(*flags, **options)))


@pytest.fixture
def centre(own_centre):
    return own_centre()


@pytest.fixture
def laptop(lab, monkeypatch):
    """`lab` becomes a machine that reaches clusters over SSH. Start them, and then `register` them."""
    with closing(Laptop(lab.folder / "ssh", lab.home)) as laptop:
        monkeypatch.setenv("PATH", f"{laptop.bin}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("SSH_ASKPASS", raising=False)
        lab.clean_up = lambda: None  # its jobs end with the clusters
        yield laptop


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres()) as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request, tmp_path, monkeypatch):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/test.db"
    else:
        url = request.getfixturevalue("postgres").new_database()
    monkeypatch.setenv("TRAINONCE_DATABASE_URL", url)
    return url
