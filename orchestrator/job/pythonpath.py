"""Keeps our folder on the path of a launch line that sets its own PYTHONPATH.

PYTHONPATH is the only way into an interpreter in whose environment nothing is installed. So each assignment to
it, in the command and in the shell scripts of the working copy, gets our folder in front.
"""

import re
from pathlib import Path

SITE_VARIABLE = "TRAINONCE_SITE"
_ASSIGNMENT = re.compile(r"(?<![\w${-])PYTHONPATH=(?=(\S)?)")
_SHELL_SCRIPT = re.compile(rb"#!.*\b(ba|z|da)?sh\b")
_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_LARGEST = 1 << 20


def keep_site(command: str | list[str], site: Path) -> str | list[str]:
    if isinstance(command, str):
        return _in_shell(command)
    is_script = (False, *(word.startswith("-") and word.endswith("c") for word in command))  # as after `bash -c`
    return [
        _in_shell(word) if script else re.sub("^PYTHONPATH=", lambda _: f"PYTHONPATH={site}:", word)
        for word, script in zip(command, is_script, strict=False)
    ]


def keep_site_in_scripts(folder: Path) -> None:
    for path in folder.rglob("*"):
        if (
            path.suffix in (*_SUFFIXES, "")
            and path.is_file()
            and not path.is_symlink()
            and path.stat().st_size < _LARGEST
        ):
            text = path.read_bytes()
            if b"PYTHONPATH=" in text and (path.suffix or _SHELL_SCRIPT.match(text)):
                path.write_bytes(_in_shell(text.decode("latin-1")).encode("latin-1"))


def _in_shell(text: str) -> str:
    return _ASSIGNMENT.sub(lambda match: f'{match[0]}"${SITE_VARIABLE}"{":" if match[1] else ""}', text)
