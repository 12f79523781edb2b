"""Finds secrets and keeps them out of a bundle: each is replaced by its name, and the other side fills it in again."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.handoff.copying import substitute
from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import flatten
from orchestrator.model.secrets import (
    ASSIGNMENT,
    IN_A_URL,
    PLAIN_NAME,
    WELL_KNOWN,
    change_strings,
    is_secret,
    strings_in,
)
from trainonce.hashing import hash_json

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


def find_secrets(specs: Sequence[ArmSpec], environments: Iterable[Mapping[str, str]]) -> Iterator[Secret]:
    """Jobs inherit the `environments`, so a log may show what they hold."""
    for name, value in dict.fromkeys(item for each in environments for item in each.items()):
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


_WITHHELD = re.compile(r"\[withheld:(\w+)\]")
# What a log may show of secrets that we do not know: a dump of the environment, a URL, or a well-known kind of token.
_IN_A_LOG = (
    rb"\b[A-Z0-9_]{0,80}(?:TOKEN|SECRET|PASSWORD|KEY)=(?P<set>[^\s\"']{1,2000})"
    rb"|://[^/\s:@]{0,200}:(?P<url>[^/\s@]{1,2000})@|\b(?P<token>(?:hf|gh[pousr])_[A-Za-z0-9]{30,200})"
)


class Secrets:
    def __init__(self, spotted: Iterable[Secret], harmless: Collection[str] = ()) -> None:
        found = [each for each in spotted if each.name not in harmless]
        self._needed = {each.name: each.needed for each in found}
        sure = (each for each in found if each.unmistakable)
        self._names = {form: each.name for each in sure for form in (each.value, json.dumps(each.value)[1:-1])}
        self._doubtful = {(each.name, each.value) for each in found if not each.unmistakable}
        values = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, values)) or "(?!)")
        self._known = self._pattern.pattern.encode(errors="surrogateescape")

    def scrub(self, value: Any) -> Any:
        """Of a record. A spec in it keeps its digest."""
        scrubbed = change_strings(value, self._scrub_text)
        if isinstance(value, dict) and isinstance(spec := value.get("spec"), dict):
            new = scrubbed["spec"]
            for variables in (new["env"], new["exports"], new["science"].get("env", {})):
                variables.update({name: _placeholder(name) for name, _ in self._doubtful & variables.items()})
            if scrubbed["spec"]["science"] != spec["science"]:
                scrubbed["spec"]["kept_digest"] = spec.get("kept_digest") or hash_json(spec["science"])
        return scrubbed

    def wanted_by(self, scrubbed_spec: Any, in_code: Collection[str]) -> dict[str, bool]:
        """The secrets that the other side must fill in, and whether the arm cannot do without each."""
        settings = {key: value for key, value in scrubbed_spec.items() if key != "science"}
        names = {name for text in strings_in(settings) for name in _WITHHELD.findall(text)}
        return {name: name in in_code or self._needed.get(name, True) for name in sorted({*names, *in_code})}

    def mask(self, source: Path, *, log: bool) -> Iterator[bytes]:
        def replace(match: re.Match[bytes]) -> bytes:
            if match.lastgroup is None:
                return _placeholder(self._names[match[0].decode(errors="surrogateescape")]).encode()
            start, end = (place - match.start() for place in match.span(match.lastgroup))
            return match[0][:start] + b"[withheld]" + match[0][end:]

        return substitute(source, re.compile(self._known + b"|" + _IN_A_LOG if log else self._known), replace)

    def scanner(self) -> "Scanner":
        return Scanner({value.encode(errors="surrogateescape"): name for value, name in self._names.items()})

    def _scrub_text(self, text: str) -> str:
        text = self._pattern.sub(lambda match: _placeholder(self._names[match[0]]), text)
        for name, value in self._doubtful:
            text = re.sub(
                rf"""(\b{name}=["']?|://[^/\s:@]*:){re.escape(value)}(?![^\s"';@])""", rf"\1{_placeholder(name)}", text
            )
        return text


class Scanner:
    """Watches the blocks of one file go by."""

    def __init__(self, names: Mapping[bytes, str]) -> None:
        self.found: set[str] = set()
        self._names = names
        self._overlap = max(map(len, names), default=1)
        self._tail = b""

    def __call__(self, block: bytes) -> None:
        seam, self._tail = self._tail + block[: self._overlap], block[-self._overlap :]
        self.found.update(name for value, name in self._names.items() if value in block or value in seam)


def fill_in(spec: dict[str, Any], values: Mapping[str, str]) -> dict[str, Any]:
    """A variable whose secret was not given is left unset."""
    given = {name: value for name, value in spec["env"].items() if value != _placeholder(name) or values.get(name)}
    filled: dict[str, Any] = change_strings(
        {**spec, "env": given}, lambda text: _WITHHELD.sub(lambda match: values.get(match[1], ""), text)
    )
    return filled


def fill_in_file(source: Path, values: Mapping[str, str]) -> Iterator[bytes]:
    return substitute(
        source,
        re.compile(_WITHHELD.pattern.encode()),
        lambda match: values.get(match[1].decode(), match[0].decode()).encode(),
    )


def _placeholder(name: str) -> str:
    return f"[withheld:{name}]"
