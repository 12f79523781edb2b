"""Runs hf_loop_cases.py in a process of its own for each version of transformers, which is then imported once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.needs import missing

pytestmark = pytest.mark.frameworks
CASES = Path(__file__).with_name("hf_loop_cases.py")


@pytest.mark.parametrize("version", [4, 5])
def test_a_hooked_trainer_ends_as_it_would_by_itself(tmp_path, version):
    older = Path(sys.prefix, "transformers-4")
    if version == 4 and not older.is_dir():
        missing("transformers 4", "make lint")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **({"PYTHONPATH": str(older)} if version == 4 else {})}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the newer huggingface_hub has one that the older lacks
    options = ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, CASES], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
