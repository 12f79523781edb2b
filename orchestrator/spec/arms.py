"""Expands a campaign document into the validated settings of each arm at each seed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.errors import Problem, SpecError
from orchestrator.spec.fields import check_name
from orchestrator.spec.layers import Clusters, stack
from orchestrator.spec.models import Settings
from orchestrator.spec.nodes import Node, Origin, merge, suggest
from orchestrator.spec.placeholders import PLACEHOLDER, fill, flatten, names_in
from orchestrator.spec.validation import make_paths_absolute, validate

_WHOLE_FILE_KEYS = ("campaign", "arms", "include")


@dataclass(frozen=True)
class Draft:
    """An arm whose settings are valid, before anything on disk has been looked at."""

    name: str
    base_name: str
    settings: Settings
    tree: Node
    trainer_as_written: dict[str, Any] | None

    def origin(self, *path: str | int) -> Origin:
        return self.tree.nearest(path).origin


def expand(document: Node, overrides: Node, clusters: Clusters) -> list[Draft]:
    arms = document.get("arms")
    if arms is None or not arms.mapping("arms"):
        raise (arms or document).origin.error("arms is required, with at least one arm: `arms: {baseline: {}}`.")
    arm_overrides = (overrides.get("arms") or Node({}, overrides.origin)).mapping("arms")
    for name, node in arm_overrides.items():
        if name not in arms.value:
            raise node.origin.error(f"There is no arm {name}. {suggest(name, arms.value, 'arms')}")

    drafts: dict[str, Draft] = {}
    problems: list[Problem] = []
    for name, arm in arms.value.items():
        try:
            tree = stack(stack(document.without("arms"), _arm_layer(name, arm)), overrides.without("arms"))
            if name in arm_overrides:
                tree = stack(tree, _arm_layer(name, arm_overrides[name]))
            if scheduler := tree.get("scheduler"):
                raise scheduler.origin.error("scheduler belongs in clusters.yaml. Here, choose one with `cluster`.")
            tree = replace(_with_defaults(clusters.under(tree), document.origin), origin=document.origin)
            for full_name, seeded in _seeds(name, tree):
                _check_name(full_name, arm.origin)
                if full_name in drafts:
                    raise arm.origin.error(f"Two arms would be named {full_name}.")
                drafts[full_name] = make_draft(full_name, name, seeded)
        except SpecError as error:
            problems.extend(error.problems)
    if problems:
        raise SpecError(problems)
    return list(drafts.values())


def _check_name(name: str, origin: Origin) -> None:
    try:
        check_name(name)
    except ValueError as error:
        raise origin.error(f"arms: {error}.") from None


def _arm_layer(name: str, arm: Node) -> Node:
    _check_name(name, arm.origin)
    layer = Node(arm.mapping(f"The arm {name}"), arm.origin)
    for key in _WHOLE_FILE_KEYS:
        if key in layer.value:
            raise layer.value[key].origin.error(f"{key} belongs at the top of the file, not in an arm.")
    return layer


def _with_defaults(tree: Node, origin: Origin) -> Node:
    defaults = {"root": "runs"} if tree.get("trainer") else {"root": "runs", "code": "."}
    if tree.get("root") is None:
        tree = tree.without("root")
    return merge(Node.wrap(defaults, origin), tree)


def _seeds(name: str, tree: Node) -> Iterator[tuple[str, Node]]:
    seeds = tree.get("seeds")
    rest = tree.without("seeds")
    if seeds is None:
        yield name, rest
        return
    if tree.get("seed"):
        raise seeds.origin.error("Give either `seed` or `seeds`, not both.")
    items = seeds.value if isinstance(seeds.value, list) else [seeds]
    if not items or any(type(item.value) is not int for item in items):
        raise seeds.origin.error("seeds must be a list of whole numbers, such as [1, 2, 3].")
    for item in items:
        yield f"{name}-s{item.value}", merge(rest, Node({"seed": item}, rest.origin))


def make_draft(name: str, base_name: str, tree: Node) -> Draft:
    tree = make_paths_absolute(tree)
    trainer = tree.get("trainer")
    if trainer is not None:
        if command := tree.get("command"):
            raise command.origin.error("Give either `command` or `trainer`, not both.")
        for key in ("launch", "resume_args"):
            if node := tree.get(key):
                raise node.origin.error(f"{key} is for a `command`. The built-in trainer needs none.")
        # Its values are typed and checked now, so its placeholders are filled now.
        inputs = tree.get("inputs")
        values = dict(flatten("params", (tree.get("params") or Node({}, tree.origin)).plain()))
        values["seed"] = (tree.get("seed") or Node(0, tree.origin)).plain()
        for key, source in inputs.mapping("inputs").items() if inputs else ():
            values[f"inputs.{key}"] = (source.get("path") or source).plain()
        tree = make_paths_absolute(replace(tree, value={**tree.value, "trainer": _fill_tree(trainer, values)}))
    return Draft(name, base_name, validate(tree, Settings), tree, trainer.plain() if trainer else None)


def _fill_tree(node: Node, values: dict[str, Any]) -> Node:
    if isinstance(node.value, dict):
        return replace(node, value={key: _fill_tree(item, values) for key, item in node.value.items()})
    if isinstance(node.value, list):
        return replace(node, value=[_fill_tree(item, values) for item in node.value])
    if not isinstance(node.value, str) or not (names := names_in(node.value)):
        return node
    for name in names:
        if name not in values:
            raise node.origin.error(f"{{{{{name}}}}} is not known here. {suggest(name, values, 'placeholders')}")
    whole = re.fullmatch(PLACEHOLDER, node.value)
    return Node.wrap(values[whole[1]] if whole else fill(node.value, values), node.origin)
