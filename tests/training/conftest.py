import importlib.util
import shutil
import subprocess
import sys

import pytest
from support.needs import missing


@pytest.fixture(scope="session", autouse=True)
def _deepspeed():
    if importlib.util.find_spec("deepspeed") is None:
        missing("DeepSpeed", "pip install '.[train]'")


@pytest.fixture(scope="session")
def cpu_adam(_deepspeed, tmp_path_factory):
    """Compiled beforehand, since that takes longer than a test's chunks last."""
    from filelock import FileLock

    if shutil.which("g++") is None:
        missing("A C++ compiler", "sudo apt-get install g++")
    with FileLock(tmp_path_factory.getbasetemp().parent / "cpu-adam.lock"):  # one build for all workers
        subprocess.run([sys.executable, "-c", "from trainer import cpu_adam; cpu_adam.load()"], check=True)
