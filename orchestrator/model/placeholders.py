"""`{{name}}` placeholders: finding them, and filling them so that a value stays one word of text."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.model.arm import ArmSpec

PLACEHOLDER = re.compile(r'\{\{\s*([A-Za-z_][\w.-]*|"\{\{")\s*\}\}')
LITERAL_BRACES = '"{{"'
# Known only once an allocation runs.
PER_ALLOCATION = ("output", "checkpoint", "master_addr", "master_port", "node_rank")
PER_EVALUATION = ("result", "update")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LEADING_ZERO = re.compile(r"0[0-9]+")  # no format has such a number, and it is a name: 007, or a commit


@dataclass(frozen=True)
class Typed:
    """A param that is not text, with the text that a command gets for it."""

    value: Any
    text: str


def flatten(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value under its name, and each part of a mapping under a dotted name."""
    yield prefix, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(f"{prefix}.{key}", item)


def leaves(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name[1:]: value for name, value in flatten("", params) if not isinstance(value, dict)}


def param_values(params: dict[str, Any], spellings: Mapping[str, str]) -> dict[str, str | Typed]:
    """Lists and mappings are JSON, in which a number keeps its spelling as far as JSON allows."""

    def as_json(name: str, value: Any) -> str:
        if isinstance(value, dict):
            pairs = (f"{as_json('', key)}: {as_json(f'{name}.{key}', item)}" for key, item in value.items())
            return "{" + ", ".join(pairs) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(as_json(f"{name}.{index}", item) for index, item in enumerate(value)) + "]"
        typed = spellings.get(name, "")
        value = typed if _LEADING_ZERO.fullmatch(typed) else value
        return typed if _JSON_NUMBER.fullmatch(typed) else json.dumps(value, ensure_ascii=False)

    return {
        name: value if isinstance(value, str) else Typed(value, spellings.get(name) or as_json(name, value))
        for name, value in flatten("params", params)
    }


def values_of(spec: ArmSpec) -> dict[str, Any]:
    """The placeholders that an arm's settings decide."""
    values = {
        **param_values(spec.params, spec.spellings),
        **{f"inputs.{name}": source.path for name, source in spec.inputs.items()},
        "seed": spec.seed,
        "arm": spec.first_name or spec.name,
        "nodes": spec.resources.nodes,
        "ranks": spec.resources.ranks_per_node,
        "world_size": spec.resources.world_size,
    }
    if spec.until is not None:
        values["until"] = spec.until
    return values


def tidy(text: str) -> str:
    """Without the spaces inside its placeholders, which mean nothing."""
    return PLACEHOLDER.sub(r"{{\1}}", text)


def names_in(text: str) -> list[str]:
    return [name for name in PLACEHOLDER.findall(text) if name != LITERAL_BRACES]


def fill(text: str, values: Mapping[str, Any]) -> str:
    return PLACEHOLDER.sub(lambda match: text_of(match[1], values), text)


def fill_command(command: str | list[str], values: Mapping[str, Any]) -> str:
    """A line of shell. In a list, every item is one word, whatever it holds."""
    if isinstance(command, list):
        return shlex.join(fill(word, values) for word in command)
    quoting = _Quoting()
    pieces = PLACEHOLDER.split(command)
    for index, piece in enumerate(pieces):
        if index % 2:
            pieces[index] = quoting.quote(text_of(piece, values))
        else:
            quoting.read(piece)
    return "".join(pieces)


def bare_characters(line: str) -> str:
    """A line of shell with what is quoted or in brackets made into x, and comments into spaces."""
    quoting, seen = _Quoting(), []
    for character in line:
        before = quoting.inside
        quoting.read(character)
        seen.append(
            " " if quoting.inside == "#" else "x" if (before and before != "#") or quoting.inside else character
        )
    return "".join(seen)


def text_of(name: str, values: Mapping[str, Any]) -> str:
    if name == LITERAL_BRACES:
        return "{{"
    value = values[name]
    if isinstance(value, Typed):
        return value.text
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class _Quoting:
    """Follows the quotes of a shell line, because people write "{{output}}/x" as often as {{output}}/x."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self._previous = " "
        self._escaped = False

    @property
    def inside(self) -> str:
        return "\\" if self._escaped else "".join(self._open[:1])

    def read(self, text: str) -> None:
        for character in text:
            inside = self._open[-1] if self._open else ""
            if self._escaped:
                self._escaped = False
            elif inside in ("'", "#"):
                if character == {"'": "'", "#": "\n"}[inside]:
                    self._open.pop()
            elif character == "\\":
                self._escaped = True
            elif character == {'"': '"', "(": ")"}.get(inside):
                self._open.pop()
            elif inside == '"':
                if character == "(" and self._previous == "$":
                    self._open.append("(")
            elif character in "'\"(" or (character == "#" and self._previous.isspace()):
                self._open.append(character)
            self._previous = character

    def quote(self, value: str) -> str:
        inside = self._open[-1] if self._open else ""
        self._previous, self._escaped = "x", False
        if inside == "#":
            return " ".join(value.split())
        if inside == "'":
            return value.replace("'", "'\\''")
        if inside == '"':
            return re.sub(r'([\\"$`])', r"\\\1", value)
        return shlex.quote(value)


HERE = re.compile(r"\{\{\s*resume_args\s*\}\}")
_PIPE = re.compile(r"(?<![|>])\|(?!\|)")
_NEXT_COMMAND = re.compile(r"(?<![|\s\\])\s*(&&|\|\||;|\n|&(?![>&\d-]))(?=\s*[^\s|&;])")


def with_resume_args(command: str | list[str], arguments: str | list[str] | None) -> str | list[str]:
    """At {{resume_args}}; or else on the last command, and in a pipeline on its first part. `tee` must not get them."""
    if isinstance(command, list):
        words = (
            arguments
            if isinstance(arguments, list)
            else shlex.split(re.sub(r"\{\{\s*(.*?)\s*\}\}", r"{{\1}}", arguments or ""))
        )
        places = [index for index, word in enumerate(command) if HERE.fullmatch(word)] or [len(command)]
        return [*command[: places[0]], *words, *command[places[0] + 1 :]]
    text = shlex.join(arguments) if isinstance(arguments, list) else arguments or ""
    if HERE.search(command):
        return HERE.sub(lambda _: text, command)
    bare = bare_characters(command).rstrip("; \n")
    pipe = _PIPE.search(bare, _last_command(bare))
    end = pipe.start() if pipe else len(bare)
    return f"{command[:end].rstrip(' ')} {text} {command[end:]}".rstrip() if text else command


def is_a_guess(command: str | list[str]) -> bool:
    """Whether the command has several parts, and does not say which takes the arguments."""
    return isinstance(command, str) and not HERE.search(command) and _last_command(bare_characters(command).strip()) > 0


def _last_command(bare: str) -> int:
    return max((match.end() for match in _NEXT_COMMAND.finditer(bare)), default=0)


def is_told_to_resume(spec: ArmSpec) -> bool:
    """Whether the campaign file gives the script its checkpoint."""
    command = spec.command if isinstance(spec.command, list) else [spec.command or ""]
    texts = (*command, *spec.env.values(), *spec.links.values(), *spec.templates.values())
    return bool(spec.resume_args or spec.checkpoints.latest) or any("checkpoint" in names_in(text) for text in texts)
