"""Fills the placeholders of a `render` file. In YAML, JSON and TOML a value keeps its type, and stays one value."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

from orchestrator.errors import Problem, SpecError
from orchestrator.model.placeholders import LITERAL_BRACES, PLACEHOLDER, fill, text_of

_KINDS = {".yaml": "yaml", ".yml": "yaml", ".json": "json", ".jsonc": "json", ".toml": "toml"}
# While a file is scanned, each placeholder is a word that all three formats take for plain text.
_STAND_IN = re.compile(r"TRAINONCE(\d+)PLACEHOLDER")
_BASIC = r'"(?:\\.|[^"\\\n])*"'
_BARE = r"""[^\s"'#,:=\[\]{}]+"""
_TOKENS = {
    "json": re.compile(rf"{_BASIC}|//.*|{_BARE}"),
    "toml": re.compile(r'"{3}(?:\\[\s\S]|[^\\])*?"{3,5}|' + r"'{3}[\s\S]*?'{3,5}|" + rf"{_BASIC}|'.*?'|#.*|{_BARE}"),
}
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_DIGITS = re.compile(r"[0-9]+|(0|[1-9][0-9]*)\.[0-9]+")
# What every reader of YAML, be it 1.1 or 1.2, takes for text without quotes.
_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null|inf|nan|e[-0-9]*)$)[A-Za-z/][A-Za-z0-9_./-]*")
_NOT_PRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class _Scalar(NamedTuple):
    """One that holds a placeholder."""

    start: int
    end: int
    text: str  # as it reads, without its quotes and escapes
    style: str  # "bare", "quoted", or YAML's "block"


def render(template: str, path: str, values: Mapping[str, Any]) -> str:
    """`path` tells the format, by any of its suffixes. Raises SpecError if the result could not be read."""
    kind = next((_KINDS[each] for each in reversed(PurePath(path.lower()).suffixes) if each in _KINDS), None)
    if kind is None or not PLACEHOLDER.search(template):
        return fill(template, values)
    source, names, scalars = _scan(template, path, kind)

    def filled(text: str, change: Callable[[str], str] = str) -> str:
        return _STAND_IN.sub(lambda match: change(text_of(names[int(match[1])], values)), text)

    def one_line(text: str) -> str:
        return "".join(character if character.isprintable() else " " for character in text)

    pieces, reached = [], 0
    for scalar in scalars:
        pieces.append(filled(source[reached : scalar.start], one_line))  # in comments, tags and anchors
        reached, text = scalar.end, filled(scalar.text)
        inside = [names[int(number)] for number in _STAND_IN.findall(scalar.text)]
        found = [getattr(each, "value", each) for each in (values.get(name, "") for name in inside)]
        if scalar.style == "block" and _is_simple(inside, values):
            pieces.append(filled(source[scalar.start : scalar.end]))
        elif scalar.style != "bare":
            pieces.append(_quoted(text) + ("\n" if scalar.style == "block" else ""))
        elif inside == ["checkpoint"] and not text:
            pieces.append({"yaml": "", "json": "null", "toml": '""'}[kind])
        elif _STAND_IN.fullmatch(scalar.text) and isinstance(found[0], int | float) and _DIGITS.fullmatch(text):
            pieces.append(text if _NUMBER.fullmatch(text) else _quoted(text))  # 3.10 stays so, and 007 is a name
        elif _STAND_IN.fullmatch(scalar.text) and isinstance(found[0], list | dict):
            pieces.append(_literal(json.loads(text), kind, path))
        elif _STAND_IN.fullmatch(scalar.text):
            pieces.append(_literal(found[0], kind, path))
        elif _NUMBER.fullmatch(text) and not any(isinstance(each, str) for each in found):  # as in 1e-{{params.n}}
            pieces.append(_literal(json.loads(text.lstrip("+")), kind, path))
        else:
            pieces.append(_literal(text, kind, path))
    return "".join([*pieces, filled(source[reached:], one_line)])


def _is_simple(names: list[str], values: Mapping[str, Any]) -> bool:
    """Whether these can stand in a block of text as they are."""
    texts = (text_of(name, values) for name in names)
    return all(text.isprintable() and not text[:1].isspace() for text in texts)


@lru_cache(maxsize=16)
def _scan(template: str, path: str, kind: str) -> tuple[str, list[str], list[_Scalar]]:
    from ruamel.yaml.error import MarkedYAMLError  # few arms need it, and every job imports this module

    names: list[str] = []

    def stand_in(match: re.Match[str]) -> str:
        names.append(match[1])
        return "{{" if match[1] == LITERAL_BRACES else f"TRAINONCE{len(names) - 1}PLACEHOLDER"

    source = PLACEHOLDER.sub(stand_in, template)
    try:
        return source, names, list(_in_yaml(source) if kind == "yaml" else _in_json_or_toml(source, kind))
    except MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        line, cause = mark.line + 1, error.problem
    except ValueError as error:
        line, cause = None, str(error)
    advice = "A placeholder stands for one value. To have it filled in as plain text, give the file another suffix."
    raise SpecError([Problem(path, line, f"This cannot be read as {kind.upper()}: {cause}. {advice}")])


def _in_yaml(source: str) -> Iterator[_Scalar]:
    from ruamel.yaml import YAML
    from ruamel.yaml.tokens import ScalarToken

    for token in YAML(typ="safe", pure=True).scan(source):
        if isinstance(token, ScalarToken) and _STAND_IN.search(token.value):
            style = "bare" if token.plain else "block" if token.style in "|>" else "quoted"
            yield _Scalar(token.start_mark.index, token.end_mark.index, token.value, style)


def _in_json_or_toml(source: str, kind: str) -> Iterator[_Scalar]:
    for token in _TOKENS[kind].finditer(source):
        if not _STAND_IN.search(token[0]) or token[0].startswith(("#", "//")):
            continue
        if token[0][0] in "\"'":
            text = json.loads(token[0]) if kind == "json" else tomllib.loads(f"x = {token[0]}")["x"]
            yield _Scalar(*token.span(), text, "quoted")
        elif kind == "toml" and "." in token[0] and re.compile(r" *(=|\]+ *$)", re.M).match(source, token.end()):
            for part in re.compile(r"[^.]*TRAINONCE[^.]*").finditer(source, *token.span()):  # of a dotted key
                yield _Scalar(*part.span(), part[0], "bare")
        else:
            yield _Scalar(*token.span(), token[0], "bare")


def _literal(value: Any, kind: str, path: str) -> str:
    if isinstance(value, str):
        return value if kind == "yaml" and _PLAIN.fullmatch(value) else _quoted(value)
    if isinstance(value, float):  # YAML 1.1 takes 1e-05, which has no point, for text
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))
    if isinstance(value, list):
        return "[" + ", ".join(_literal(item, kind, path) for item in value) + "]"
    if isinstance(value, dict):
        between = " = " if kind == "toml" else ": "
        return "{" + ", ".join(_quoted(key) + between + _literal(item, kind, path) for key, item in value.items()) + "}"
    if value is None and kind == "toml":
        raise SpecError([Problem(path, None, "A param that it uses is null, and TOML has no null. Give it a value.")])
    return json.dumps(value)


def _quoted(text: str) -> str:
    """In a form that all three formats read alike."""
    return _NOT_PRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))
