"""Runs the cases of a hook in a fork, for each release of its framework."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("release", ["older", "torch"], ids=["older", "newest"])
@pytest.mark.parametrize("cases", ["hf_loop_cases.py", "hf_ranks_cases.py", "lightning_cases.py"])
def test_a_hooked_trainer_ends_as_it_would_by_itself(tmp_path, forker, cases, release):
    environment = os.environ | forker(release)
    environment["LIGHTNING_PACKAGE"] = "pytorch_lightning" if release == "older" else "lightning.pytorch"
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the newer huggingface_hub has one that the older lacks
    options = ["-q", "--tb=short", "--show-capture=no", "--noconftest", "-p", "no:cacheprovider"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        *options,
        f"--basetemp={tmp_path / 'cases'}",
        Path(__file__).with_name(cases),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
