"""Which values and files look like secrets."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import flatten
from orchestrator.model.secrets import ASSIGNMENT, IN_A_URL, PLAIN_NAME, WELL_KNOWN, is_secret, strings_in

_FLAG = re.compile(r"""--([\w-]+)[= ]+["']?([^\s"';]+)""")
_WORDS = re.compile(r"[a-z]+([_./ -][a-z]+)*[0-9]?|[0-9.]+")
_RANDOM = re.compile(r"(?=.*[a-z])(?=.*[A-Z0-9])\S{16,}|(?=.*[A-Z])(?=.*[0-9])\S{16,}")
_SPECIAL_TOKEN = re.compile(r"[<\[].*[>\]]|.*\{\{.*|", re.DOTALL)  # or a placeholder, or nothing
_KEY_FILE = re.compile(r"\.env(?!\.(example|sample|template))(\..+)?|\.netrc|\.git-credentials|\.pypirc")
_SHORTEST = 8
_SMALL = 1 << 20


class Secret(NamedTuple):
    name: str
    value: str
    unmistakable: bool  # it is withheld wherever it stands; LABEL_KEY=category only where it is set
    needed: bool  # it may be more than a credential that the script can do without


def find_secrets(specs: Sequence[ArmSpec], environment: Mapping[str, str]) -> Iterator[Secret]:
    """Jobs inherit `environment`, so a log may show what it holds."""
    for name, value in environment.items():
        if PLAIN_NAME.search(name) or _RANDOM.fullmatch(value):
            yield from (each for each in _of_a_variable(name, value) if each.unmistakable)
    for spec in specs:
        yield from _of_a_spec(spec)


def is_a_key_file(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_KEY_FILE.fullmatch(path.name) or re.match(rb"\s*-----BEGIN [A-Z ]*PRIVATE KEY", file.read(100)))


def tokens_in(path: Path) -> list[Secret]:
    """Well-known kinds, in a small file."""
    text = path.read_bytes().decode("latin-1") if path.stat().st_size < _SMALL else ""
    return list(_well_known(text))


def _of_a_spec(spec: ArmSpec) -> Iterator[Secret]:
    texts = list(strings_in(spec.model_dump(mode="json", exclude={"science"})))
    yield from _well_known("\n".join(texts))
    passwords = dict.fromkeys(match[2] for text in texts for match in IN_A_URL.finditer(text) if "$" not in match[2])
    for number, value in enumerate(passwords, 1):
        yield Secret(f"URL_PASSWORD_{number}", value, len(value) >= _SHORTEST, needed=True)
    lines = [*texts, *([" ".join(spec.command)] if isinstance(spec.command, list) else [])]
    named = [*(match.groups() for line in lines for match in _FLAG.finditer(line)), *flatten("params", spec.params)]
    for key, value in named:  # `--text_key content` is none
        name = re.sub(r"\W", "_", key.rpartition(".")[2]).upper()
        if isinstance(value, str) and _RANDOM.fullmatch(value) and "$" not in value:
            yield from (each._replace(needed=True) for each in _of_a_variable(name, value))
    assigned = [(match[1], match[2]) for text in texts for match in ASSIGNMENT.finditer(text)]
    for name, value in (*assigned, *spec.exports.items()):
        if "$" not in value or value.startswith("'"):  # else the shell reads it from elsewhere
            yield from _of_a_variable(name, value.strip("\\\"'"))
    for name, value in spec.env.items():
        yield from _of_a_variable(name, value)


def _of_a_variable(name: str, value: str) -> Iterator[Secret]:
    plain = PLAIN_NAME.search(name) is not None and not re.search("_(PATH|FILE|DIR)$", name)
    is_path = value.startswith(("/", "~")) and (not plain or os.path.exists(value))
    if is_secret(name) and not (is_path or _SPECIAL_TOKEN.fullmatch(value)):
        unmistakable = len(value) >= _SHORTEST and (plain or not _WORDS.fullmatch(value))
        yield Secret(name, value, unmistakable, needed=not (unmistakable and (plain or _RANDOM.fullmatch(value))))


def _well_known(text: str) -> Iterator[Secret]:
    for name, pattern in WELL_KNOWN.items():
        yield from (Secret(name, value, unmistakable=True, needed=False) for value in pattern.findall(text))
