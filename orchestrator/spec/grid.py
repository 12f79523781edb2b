"""`grid`: one arm for each combination of some values, named after them as they were typed."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from orchestrator.model.secrets import is_credential
from orchestrator.spec.parsing.nodes import Node, merge
from trainonce.hashing import hash_json

_NOT_VARIED = ("campaign", "arms", "include", "seeds", "grid")
_LONGEST_VALUE = 60  # characters in a name


@dataclass(frozen=True)
class GridPoint:
    label: str
    typed: dict[str, str]  # by the whole key
    layer: Node | None


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[Node]] = field(default_factory=dict)  # by the whole key, such as params.lr

    def under(self, layer: Node, *, narrow: bool = False) -> "Grid":
        """A layer's own value for a key ends that axis. With `narrow` it is the only value, and stays in the names."""
        axes = {}
        for key, values in self.axes.items():
            own = _at(layer, key)
            if own is None or narrow:
                axes[key] = values if own is None else [own]
        grid = layer.value.get("grid") if isinstance(layer.value, dict) else None
        if grid is None:
            return Grid(axes)
        given = dict(_axes("", grid))
        return Grid({key: values for key, values in (axes | given).items() if values and grid.value is not None})

    def __len__(self) -> int:
        return min(math.prod(map(len, self.axes.values())), 10**15)

    def points(self) -> Iterator[GridPoint]:
        """With no axis there is one, which changes nothing."""
        short = [key.rpartition(".")[2] for key in self.axes]
        labels = [name if short.count(name) == 1 else key for name, key in zip(short, self.axes, strict=True)]
        for values in itertools.product(*self.axes.values()):
            typed = dict(zip(self.axes, map(_typed, values), strict=True))
            label = "-".join(f"{name}={_in_a_name(text)}" for name, text in zip(labels, typed.values(), strict=True))
            yield GridPoint(label, typed, _as_layer(dict(zip(self.axes, values, strict=True))))


def _axes(name: str, node: Node) -> Iterator[tuple[str, list[Node]]]:
    """`--set grid.a.b=[1, 2]` nests what a file writes with dots."""
    if not name or isinstance(node.value, dict):
        for key, below in node.mapping("grid").items():
            yield from _axes(f"{name}.{key}" if name else key or ".", below)
        return
    key = name if "." in name else f"params.{name}"
    values = node.value if isinstance(node.value, list) else [] if node.value is None else [node]
    if not all(key.split(".")) or key.partition(".")[0] in _NOT_VARIED:
        raise node.origin.error(f"grid: {name} cannot be varied. Name a param, or a key such as trainer.optimizer.lr.")
    if node.value == []:
        raise node.origin.error(f"grid: {name} has no values. Give some, as in [1e-4, 3e-4].")
    if isinstance(node.value, str) and "," in node.value:
        raise node.origin.error(f"grid: {name} needs brackets around its values, as in [{node.value}].")
    if any(is_credential(key.rpartition(".")[2], each.value) for each in values):
        raise node.origin.error(f"grid: {name} looks like a secret, and its values would be in the arms' names.")
    yield key, values


def _at(layer: Node, key: str) -> Node | None:
    node: Node | None = layer
    for step in key.split("."):
        node = node.get(step) if node else None
    return node


def _as_layer(values: dict[str, Node]) -> Node | None:
    layers = []
    for key, value in values.items():
        node = value
        for step in reversed(key.split(".")):
            node = Node({step: node}, node.origin)
        layers.append(node)
    return functools.reduce(merge, layers) if layers else None


def _typed(node: Node) -> str:
    if isinstance(node.value, dict):
        return ",".join(f"{key}:{_typed(item)}" for key, item in node.value.items())
    if isinstance(node.value, list):
        return ",".join(map(_typed, node.value))
    if node.text is not None:
        return node.text
    return (
        "null" if node.value is None else str(node.value).lower() if isinstance(node.value, bool) else str(node.value)
    )


def _in_a_name(text: str) -> str:
    """A name is a folder's, and is typed in a shell."""
    plain = re.sub(r"[^\w.,:+=-]", "_", text)
    return plain if len(plain) <= _LONGEST_VALUE else f"{plain[-_LONGEST_VALUE + 9 :]}.{hash_json(text)[:8]}"
