"""Keeps secrets out of a bundle: each is replaced by its name, and the other side fills it in again."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.handoff.copying import substitute
from orchestrator.handoff.spotting import Secret
from orchestrator.model.secrets import change_strings, strings_in
from trainonce.hashing import hash_json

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
