"""Runs hf_loop_cases.py in a fork for each version of transformers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("hf_loop_cases.py")


@pytest.mark.parametrize("frameworks", ["transformers-4", "torch"], ids=["4", "5"])
def test_a_hooked_trainer_ends_as_it_would_by_itself(tmp_path, forker, frameworks):
    environment = os.environ | forker(frameworks)
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the newer huggingface_hub has one that the older lacks
    options = ["-q", "--tb=short", "--show-capture=no", "--noconftest", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, f"--basetemp={tmp_path / 'cases'}", CASES]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
