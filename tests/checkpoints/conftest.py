import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.needs import missing

WRITERS = Path(__file__).parent / "writers"
_NEEDS = {"torch": ("deepspeed", "transformers", "accelerate", "lightning"), "orbax": ("jax", "orbax", "safetensors")}


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Gives the path of something that the real libraries wrote. Each writer runs once for all workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def find(name):
        writer = "orbax" if name.startswith("orbax") else "torch"
        for module in _NEEDS[writer]:
            if importlib.util.find_spec(module) is None:
                missing(module, "pip install '.[train,dev]'")
        from filelock import FileLock

        folder, log = shared / f"written-by-{writer}", shared / f"written-by-{writer}.log"
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                folder.mkdir()
                with log.open("w") as file:
                    command = [sys.executable, WRITERS / f"with_{writer}.py", folder]
                    if subprocess.run(command, cwd=folder, stdout=file, stderr=file).returncode == 0:
                        (folder / "done").touch()
        assert (folder / "done").exists(), log.read_text()[-4000:]
        return folder / name

    return find


@pytest.fixture
def real(written, tmp_path):
    """Gives a copy, which the test may damage."""

    def copy(name):
        top = name.partition("/")[0]
        if not (tmp_path / top).exists():
            shutil.copytree(written(top), tmp_path / top, symlinks=True)
        return tmp_path / name

    return copy


@pytest.fixture
def torch():
    if importlib.util.find_spec("torch") is None:
        missing("torch", "pip install '.[train]'")
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"
