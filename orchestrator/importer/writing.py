"""A campaign as YAML that is meant to be edited."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

WIDTH = 110
_NOT_TEXT = ("true", "false", "null", "yes", "no", "on", "off")


class Number(str):
    """Written with no quotes, and spelled as the script had it."""

    @classmethod
    def or_text(cls, text: str) -> str:
        return cls(text) if re.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e-?[0-9]{1,2})?", text) else text


def comment(text: str, hanging: str = "") -> list[str]:
    shown = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        shown,
        WIDTH,
        initial_indent="# ",
        subsequent_indent=f"# {hanging}",
        break_on_hyphens=False,
        break_long_words=False,
    )


def write_yaml(heading: Sequence[str], document: Mapping[str, Any], remarks: Mapping[str, str]) -> str:
    lines = list(heading)
    for key, value in document.items():
        lines += ["", *comment(remarks[key])] if key in remarks else []
        lines += _entry(key, value)
    return "\n".join([*lines, ""])


def _entry(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        yield f"{key}:"
        yield from (f"  {_flow(name)}: {_flow(item)}" for name, item in value.items())
    elif key not in ("command", "setup", "wrap") or not re.sub("[\n\t]", "", value).isprintable():
        yield f"{key}: {_flow(value)}"
    elif key == "setup" or re.search(r"\n|\t|  ", value):
        yield f"{key}: |{'2' if value[0].isspace() else ''}-"
        yield from (f"  {line}" if line else "" for line in value.split("\n"))
    else:
        yield f"{key}: >-"
        line = " "
        for piece in re.split(r" (?=--)", value):  # a flag stays with its value
            if len(line) + len(piece) > WIDTH and line.strip():
                yield line
                line = " "
            line += f" {piece}"
        yield line


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, Number):
        return value
    plain = r"(--)?[A-Za-z_/][\w./=@-]*|[0-9]+[GM]|([0-9]+[hms])+"
    if isinstance(value, str) and re.fullmatch(plain, value) and value.lower() not in _NOT_TEXT:
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())


def campaign_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).strip(".-")[:48] or "campaign"
