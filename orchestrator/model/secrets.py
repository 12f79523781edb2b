"""Finds the secrets in an arm's settings, to keep them out of its science and of everything that is shown."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import fill, flatten, names_in, values_of


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def change_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy. Keys stay as they are."""
    if isinstance(value, dict):
        return {key: change_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [change_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


MASK = "********"
_NAME = re.compile(
    r"(^|_)(\w*(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|APIKEY)|KEY|PASS|PWD|PAT|AUTH|CREDENTIALS?|WEBHOOK|DSN)(_|\d*$)",
    re.IGNORECASE,
)
IN_A_URL = re.compile(r"(?<=://)([^/\s:@]*:)([^/\s@]+)(?=@)")
ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]{0,80})=(\\?"[^"]*"|'[^']*'|[^\s"';]+)""")
_SHORTEST = 6  # masking "1" or "true" wherever it stands would only garble the logs
PLAIN_NAME = re.compile(r"SECRET|PASSWORD|PASSWD|PASSPHRASE|(API|ACCESS|PRIVATE)_?KEY", re.IGNORECASE)
WELL_KNOWN = {
    "HF_TOKEN": re.compile(r"\b(hf_[A-Za-z0-9]{30,})"),
    "GITHUB_TOKEN": re.compile(r"\b(gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})"),
    "WANDB_API_KEY": re.compile(r"wandb login\s+(?:--\S+\s+)*[\"']?([\w-]{30,})"),
}
_OF_A_SERVICE = re.compile(r"(^|_)(HF|HUB|HUGGINGFACE|GH|GITHUB|GITLAB|API|ACCESS|AUTH|BEARER|SESSION|BOT)_?TOKEN$")
_OF_A_TOKENIZER = re.compile(r"(^|_)(BOS|EOS|PAD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|IMAGE|PER|PLACEHOLDER)_")
_NO_VALUE = re.compile(r"|[<\[].*[>\]]|.*(\{\{|\$[{(A-Z]).*|true|false|none|null", re.DOTALL | re.IGNORECASE)
_RANDOM = re.compile(r"(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{12}")
# NAME=value, --name value and name: value, where the name may be that of a secret.
_NAMED = re.compile(
    r"""(?<![\w-])(?P<flag>--)?(?P<name>[\w-]{0,60}(?:token|secret|pass|key|pwd|pat|auth|credential|webhook|dsn)\w{0,20})"""
    r"""(?(flag)[= ]+|["']?[ \t]*[=:][ \t]*)["']?(?P<value>[^\s"',;-][^\s"',;]*)""",
    re.IGNORECASE,
)


def is_secret(name: str) -> bool:
    return _NAME.search(name) is not None


def is_credential(name: str, value: Any) -> bool:
    """Stricter than `is_secret`: EOS_TOKEN and TEXT_KEY are masked to be safe, yet they decide what is trained."""
    name = name.upper().replace("-", "_")
    if not (isinstance(value, str) and is_secret(name)) or _NO_VALUE.fullmatch(value):
        return False
    if name.endswith(("_PATH", "_FILE", "_DIR", "_ID", "_LEN", "_LENGTH")) and not name.endswith("ACCESS_KEY_ID"):
        return False
    if PLAIN_NAME.search(name) or _OF_A_SERVICE.search(name):
        return True
    a_token = name.endswith("TOKEN") and len(value) >= _SHORTEST and not _OF_A_TOKENIZER.search(name)
    return not value.startswith(("/", "~")) and (a_token or _RANDOM.search(value) is not None)


def without_credentials(value: Any) -> Any:
    """A command, a file's text, or a mapping of variables or params, as it is whichever credentials it holds."""
    if isinstance(value, dict):
        return {key: without_credentials(item) for key, item in value.items() if not is_credential(key, item)}
    if isinstance(value, list):
        flags = (word if isinstance(word, str) and word.startswith("--") else "" for word in ("", *value))
        pairs = zip(flags, value, strict=False)
        return [MASK if is_credential(flag[2:], item) else without_credentials(item) for flag, item in pairs]
    if isinstance(value, str):
        for start, end in sorted(_credentials_in(value), reverse=True):
            value = f"{value[:start]}{MASK}{value[end:]}"
    return value


def mask_line(text: str) -> str:
    """For settings, where a secret shows by its place: after its name, or as the password in a URL."""
    text = IN_A_URL.sub(rf"\1{MASK}", without_credentials(text))
    return ASSIGNMENT.sub(lambda match: f"{match[1]}={MASK}" if is_secret(match[1]) else match[0], text)


class Masker:
    """Knows the values, so it finds them in logs and messages too."""

    def __init__(self, specs: Iterable[ArmSpec]) -> None:
        found = {value for spec in specs for value in _secrets_of(spec) if len(value) >= _SHORTEST}
        found |= {json.dumps(value, ensure_ascii=False)[1:-1] for value in found}  # as a list of differences has it
        self._values = sorted(found, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        return text

    def within(self, value: Any) -> Any:
        return change_strings(value, lambda text: self(mask_line(text)))

    def unfinished(self, text: str) -> int:
        """How many characters at the end of a piece of text may be the start of a secret."""
        text = self(text)
        return max((n for value in self._values for n in range(1, len(value)) if text.endswith(value[:n])), default=0)


def shown_env(spec: ArmSpec) -> dict[str, str]:
    return {name: MASK if is_secret(name) else mask_line(value) for name, value in spec.env.items()}


def shown_params(spec: ArmSpec) -> dict[str, Any]:
    """With the seed, and with any other key that its grid varies."""
    others = [key for key in spec.grid if not key.startswith("params.")]
    settings = dict(flatten("", spec.stored())) if others else {}
    varied = {key: settings.get(f".{key}", spec.grid[key]) for key in others}
    return {**Masker([spec]).within({**spec.params, **varied}), "seed": spec.seed}


def shown_submit(spec: ArmSpec) -> str | None:
    """The command that takes the arm from its campaign file again."""
    if spec.source is None:
        return None
    overrides = (word for each in Masker([spec]).within(spec.source.set) for word in ("--set", each))
    return shlex.join(["trainonce", "submit", spec.source.file, spec.name, *overrides])


def _secrets_of(spec: ArmSpec) -> Iterable[str]:
    known = values_of(spec) if spec.env else {}
    exported = {name: value for name, value in spec.exports.items() if "$" not in value}
    for name, value in (*spec.env.items(), *exported.items()):
        filled = fill(value, known) if known.keys() >= set(names_in(value)) else value
        yield from [filled] if is_secret(name) else (match[2] for match in IN_A_URL.finditer(filled))
    yield from (value for name, value in flatten("params", spec.params) if is_credential(name.split(".")[-1], value))
    errands = (each.command for each in (spec.after, spec.evaluate) if each)
    lines = (spec.command, spec.gate, spec.resume_args, spec.wrap, *errands)
    for text in (*(" ".join(strings_in(line)) for line in lines), *strings_in([spec.params, spec.setup])):
        yield from (text[start:end] for start, end in _credentials_in(text))
    for match in ASSIGNMENT.finditer("\n".join(spec.setup)):
        if is_secret(match[1]) and "$" not in match[2]:
            yield match[2].strip("\"'")


def _credentials_in(text: str) -> Iterable[tuple[int, int]]:
    """Where they stand. None overlaps another."""
    spans = [match.span("value") for match in _NAMED.finditer(text) if is_credential(match["name"], match["value"])]
    spans += [match.span(2) for match in IN_A_URL.finditer(text) if not _NO_VALUE.fullmatch(match[2])]
    spans += [match.span(1) for pattern in WELL_KNOWN.values() for match in pattern.finditer(text)]
    reached = 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= reached:
            yield start, end
            reached = end
