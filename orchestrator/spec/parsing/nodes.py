"""A tree of settings in which every value remembers the file and line that gave it."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.errors import Problem, SpecError

MAX_DEPTH = 50
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


@dataclass(frozen=True)
class Origin:
    file: str
    line: int | None
    folder: Path  # what relative paths start from
    literal: bool = False  # its paths have been expanded once already
    cluster: bool = False  # it is one of a cluster's defaults

    def problem(self, message: str) -> Problem:
        return Problem(self.file, self.line, message)

    def error(self, message: str) -> SpecError:
        return SpecError([self.problem(message)])


@dataclass(frozen=True)
class Node:
    value: Any  # a scalar, a list of nodes, or a dict of nodes
    origin: Origin
    text: str | None = None  # a scalar as it was typed: 1.10, 007

    @classmethod
    def wrap(cls, value: Any, origin: Origin, depth: int = 0) -> "Node":
        if depth > MAX_DEPTH + 5:  # a stored spec has the same values a little further down
            raise origin.error(f"It nests deeper than {MAX_DEPTH} levels. Flatten it.")
        if isinstance(value, dict):
            items = (
                (cls.wrap(str(key), origin).value, cls.wrap(item, origin, depth + 1)) for key, item in value.items()
            )
            return cls(dict(items), origin)
        if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            raise origin.error(f"{value!a} holds half of a character. Type it again.")
        if isinstance(value, list | tuple):
            return cls([cls.wrap(item, origin, depth + 1) for item in value], origin)
        if isinstance(value, float) and not math.isfinite(value):
            raise origin.error(f"{value} is not a finite number. Give one, or put it in quotes if it is text.")
        return cls(value, origin)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def spellings(self, name: str) -> Iterator[tuple[str, str]]:
        """Of the numbers and truth values in it, by their dotted names."""
        for key, node in self._children():
            yield from node.spellings(f"{name}.{key}")
        if self.text and isinstance(self.value, int | float):
            yield name, self.text

    def spelled(self, name: str, spellings: Mapping[str, str]) -> "Node":
        """The inverse of `spellings`."""
        children = {key: node.spelled(f"{name}.{key}", spellings) for key, node in self._children()}
        if not children:
            return replace(self, text=spellings.get(name))
        return replace(self, value=children if isinstance(self.value, dict) else list(children.values()))

    def _children(self) -> Iterable[tuple[str | int, "Node"]]:
        if isinstance(self.value, list):
            return enumerate(self.value)
        return self.value.items() if isinstance(self.value, dict) else ()

    def get(self, key: str) -> "Node | None":
        node: Node | None = self.value.get(key) if isinstance(self.value, dict) else None
        return None if node is None or node.value is None else node

    def without(self, *keys: str) -> "Node":
        return replace(self, value={key: node for key, node in self.value.items() if key not in keys})

    def nearest(self, path: Sequence[str | int]) -> "Node":
        """The deepest node that exists along a path."""
        node = self
        for step in path:
            children = dict(enumerate(node.value)) if isinstance(node.value, list) else node.value
            if isinstance(children, dict) and step in children:
                node = children[step]
        return node

    def mapping(self, what: str) -> dict[str, "Node"]:
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.origin.error(f"{what} must be a mapping of `key: value` lines.")
        return self.value

    def string(self, what: str) -> str:
        if isinstance(self.value, dict | list | None):
            raise self.origin.error(f"{what} must be text.")
        return str(self.value) if self.text is None else self.text

    def path(self, what: str) -> Path:
        """An absolute path, with `~` and variables expanded."""

        def expand(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if name not in os.environ:
                raise self.origin.error(f"{what} uses ${name}, which is not set. Export it, or write the path out.")
            return os.environ[name]

        text = self.string(what)
        text = text if self.origin.literal else os.path.expanduser(_VARIABLE.sub(expand, text))
        if not text or "\0" in text:
            raise self.origin.error(f"{what} is not a path. Name a file or a folder.")
        return Path(os.path.realpath(self.origin.folder / text))


def merge(lower: Node, higher: Node) -> Node:
    """Mappings merge key by key. Anything else, lists too, is replaced."""
    if not (isinstance(lower.value, dict) and isinstance(higher.value, dict)):
        return higher
    merged = dict(lower.value)
    for key, node in higher.value.items():
        merged[key] = merge(merged[key], node) if key in merged else node
    return Node(merged, higher.origin)
