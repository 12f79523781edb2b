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
def written(once, forker):
    """Gives the path of something that the real libraries wrote. Each writer runs once for all workers."""

    def find(name):
        writer, frameworks = ("orbax", "jax") if name.startswith("orbax") else ("torch", "torch")
        for module in _NEEDS[writer]:
            if importlib.util.find_spec(module) is None:
                missing(module, "pip install '.[train,dev]'")

        def write(folder):
            command = [sys.executable, WRITERS / f"with_{writer}.py", folder]
            with (folder / "log").open("w") as log:
                done = subprocess.run(command, cwd=folder, env=os.environ | forker(frameworks), stdout=log, stderr=log)
            if done.returncode == 0:
                (folder / "done").touch()

        folder = once(f"written-by-{writer}", write)
        assert (folder / "done").exists(), (folder / "log").read_text()[-4000:]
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
