import os
import subprocess
from pathlib import Path

import pytest

from orchestrator.job.pythonpath import keep_site
from orchestrator.spec.placeholders import fill_command

SITE, SHOW = Path("/our site"), "printenv PYTHONPATH"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"PYTHONPATH=src {SHOW}", ":src"),
        (f"PYTHONPATH= {SHOW}", ""),
        (f"export PYTHONPATH='a b':c; {SHOW}", ":a b:c"),
        (f'env A=1 PYTHONPATH="$A_FOLDER" {SHOW}', ":x y"),
        (f"bash -c 'PYTHONPATH=src {SHOW}'", ":src"),
        (f"PYTHONPATH=~/src {SHOW}", ":/home/me/src"),
        (["env", "PYTHONPATH=a b", *SHOW.split()], ":a b"),
        (["bash", "-ec", f"PYTHONPATH=src {SHOW}"], ":src"),
    ],
)
def test_a_launch_line_that_sets_pythonpath_keeps_our_folder_in_front(command, expected):
    environment = {"PATH": os.defpath, "TRAINONCE_SITE": str(SITE), "A_FOLDER": "x y", "HOME": "/home/me"}
    line = fill_command(keep_site(command, SITE), {})
    assert subprocess.check_output(["bash", "-c", line], env=environment, text=True) == f"{SITE}{expected}\n"
