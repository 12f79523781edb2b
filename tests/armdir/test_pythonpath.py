import os
import subprocess
from pathlib import Path

import pytest

from orchestrator.armdir.pythonpath import keep_site
from orchestrator.model.placeholders import fill_command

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
        (f"env 'PYTHONPATH=src' {SHOW}", ":src"),
        (f'env -u B "PYTHONPATH=$A_FOLDER" {SHOW}', ":x y"),
        (f'export "PYTHONPATH=a b"; {SHOW}', ":a b"),
        (f'bash -c "PYTHONPATH=src {SHOW}"', ":src"),
        (f"bash -c \"env 'PYTHONPATH=a b' {SHOW}\"", ":a b"),
        (f"bash -ec 'true && env \"PYTHONPATH=a b\" {SHOW}'", ":a b"),
        (f"# it's here\nif true; then A=1 \\\n PYTHONPATH=src {SHOW}; fi", ":src"),
        (f"cat >/dev/null <<EOF\nit's\nEOF\nPYTHONPATH=src {SHOW}", ":src"),
        (f"bash <<'EOF'\nPYTHONPATH=src {SHOW}\nEOF", ":src"),
        (f"eval 'PYTHONPATH=src {SHOW}'", ":src"),
        (["env", "PYTHONPATH=a b", *SHOW.split()], ":a b"),
        (["bash", "-ec", f"PYTHONPATH=src {SHOW}"], ":src"),
    ],
)
def test_a_launch_line_that_sets_pythonpath_keeps_our_folder_in_front(command, expected):
    environment = {"PATH": os.defpath, "TRAINONCE_SITE": str(SITE), "A_FOLDER": "x y", "HOME": "/home/me"}
    line = fill_command(keep_site(command, SITE), {})
    assert subprocess.check_output(["bash", "-c", line], env=environment, text=True) == f"{SITE}{expected}\n"


@pytest.mark.parametrize(
    "command",
    [
        'echo "PYTHONPATH=$PYTHONPATH"',
        "env | grep PYTHONPATH=",
        "python -c 'print(dict(PYTHONPATH=1))' --note PYTHONPATH=x",
        "env A=1 python train.py PYTHONPATH=x",
        "cat <<EOF\nPYTHONPATH=x\nEOF",
        ["python", "-c", "PYTHONPATH=1"],
    ],
)
def test_text_that_only_reads_like_an_assignment_is_left_alone(command):
    assert keep_site(command, SITE) == command


def test_a_launch_line_that_is_kept_in_a_variable_keeps_our_folder_too():
    script = keep_site(f'LINE="env PYTHONPATH=src {SHOW}"; $LINE; bash -c "$LINE"', SITE)
    environment = {"PATH": os.defpath, "TRAINONCE_SITE": "/site"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True) == "/site:src\n" * 2
