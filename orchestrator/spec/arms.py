"""Expands a campaign document into the validated settings of each arm at each seed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.errors import Problem, SpecError, suggest
from orchestrator.model.arm import ArmSpec, Settings
from orchestrator.model.fields import check_name, composed
from orchestrator.model.placeholders import PLACEHOLDER, Typed, fill, names_in, param_values
from orchestrator.spec.parsing.layers import Clusters, stack
from orchestrator.spec.parsing.nodes import Node, Origin, merge
from orchestrator.spec.parsing.validation import check_paths, check_placeholders, check_shell_lines, make_paths_absolute
from orchestrator.spec.trainer_section import complete, validate_with_epochs

MAX_ARMS, MAX_VALUES = 20_000, 10_000_000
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


def expand(document: Node, overrides: Node, clusters: Clusters) -> tuple[list[Draft], list[Problem]]:
    """The arms that are valid, and what is wrong with the others."""
    arms = document.get("arms")
    if arms is None or not arms.mapping("arms"):
        raise (arms or document).origin.error("arms is required, with at least one arm: `arms: {baseline: {}}`.")
    arm_overrides = (overrides.get("arms") or Node({}, overrides.origin)).mapping("arms")
    for name, node in arm_overrides.items():
        if name not in arms.value:
            raise node.origin.error(f"There is no arm {name}. {suggest(name, arms.value, 'arms')}")

    _check_count(document, arms, overrides)
    drafts: dict[str, Draft] = {}
    problems: set[Problem] = set()
    for name, arm in arms.value.items():
        tree = None
        try:
            tree = stack(stack(document.without("arms"), _arm_layer(name, arm)), overrides.without("arms"))
            if name in arm_overrides:
                tree = stack(tree, _arm_layer(name, arm_overrides[name]))
            tree = replace(
                _with_defaults(_on_its_cluster(tree, clusters, problems), document.origin), origin=document.origin
            )
            problems.update(check_shell_lines(tree))
            for seeded_name, seeded in _seeds(name, tree, problems):
                full_name = _check_name(seeded_name, arm.origin)
                if full_name in drafts:
                    raise arm.origin.error(f"Two arms would be named {full_name}.")
                drafts[full_name] = make_draft(full_name, composed(name), seeded)
        except SpecError as error:
            problems.update(error.problems, *((check_placeholders(tree), check_paths(tree)) if tree else ()))
    return list(drafts.values()), sorted(problems, key=str)


def _check_count(document: Node, arms: Node, overrides: Node) -> None:
    def seeds(arm: Node) -> int:
        given = overrides.get("seeds") or arm.get("seeds") or document.get("seeds")
        return len(given.value) if given and isinstance(given.value, list) else 1

    if (count := sum(map(seeds, arms.value.values()))) > MAX_ARMS:
        raise arms.origin.error(f"That makes {count:,} arms, and one file may make {MAX_ARMS:,}. Split it.")
    shared = _size(document.without("arms"))
    if sum((shared + _size(arm)) * seeds(arm) for arm in arms.value.values()) > MAX_VALUES:
        raise arms.origin.error(f"Its arms come to over {MAX_VALUES:,} values. Move the large ones to an input file.")


def _size(node: Node) -> int:
    parts = node.without("seeds").value.values() if isinstance(node.value, dict) else node.value
    return 1 + (sum(map(_size, parts)) if isinstance(node.value, dict | list) else len(str(node.value)) // 64)


def _check_name(name: str, origin: Origin) -> str:
    try:
        return check_name(name)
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
    needs_no_code = tree.get("trainer") and not tree.nearest(["trainer", "model"]).get("factory")
    defaults = {"root": "runs"} if needs_no_code else {"root": "runs", "code": "."}
    if tree.get("root") is None:
        tree = tree.without("root")
    return merge(Node.wrap(defaults, origin), tree)


def _on_its_cluster(tree: Node, clusters: Clusters, problems: set[Problem]) -> Node:
    """After a problem it goes on as best it can, as `_seeds` does, so that the other keys are checked too."""
    if scheduler := tree.get("scheduler"):
        problems.add(scheduler.origin.problem("scheduler belongs in clusters.yaml. Here, choose one with `cluster`."))
    try:
        return clusters.under(tree)
    except SpecError as error:
        problems.update(error.problems)
        return merge(tree, Node.wrap({"cluster": "unknown"}, tree.origin))


def _seeds(name: str, tree: Node, problems: set[Problem]) -> Iterator[tuple[str, Node]]:
    seeds = tree.get("seeds")
    rest = tree.without("seeds")
    if seeds is None:
        yield name, rest
        return
    if tree.get("seed"):
        problems.add(seeds.origin.problem("Give either `seed` or `seeds`, not both."))
    items = seeds.value if isinstance(seeds.value, list) else [seeds]
    if not items or not all(re.fullmatch(r"[0-9]{1,16}(\.0)?", str(item.value)) for item in items):
        problems.add(seeds.origin.problem("seeds must be a list of whole numbers, such as [1, 2, 3]."))
        items = [Node(0, seeds.origin)]
    for item in items:
        yield f"{name}-s{int(str(item.value).removesuffix('.0'))}", merge(rest, Node({"seed": item}, rest.origin))


def spellings_in(tree: Node) -> dict[str, str]:
    params = tree.get("params")
    return dict(params.spellings("params")) if params else {}


def as_tree(spec: ArmSpec, stored: dict[str, Any], origin: Origin) -> Node:
    """Recorded settings, to put changes on."""
    tree = Node.wrap(stored, origin)
    return replace(tree, value={**tree.value, "params": tree.value["params"].spelled("params", spec.spellings)})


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
        params = tree.get("params") or Node({}, tree.origin)
        values: dict[str, Any] = {**param_values(params.plain(), spellings_in(tree))}
        values["seed"] = (tree.get("seed") or Node(0, tree.origin)).plain()
        for key, source in inputs.mapping("inputs").items() if inputs else ():
            values[f"inputs.{key}"] = (source.get("path") or source).plain()
        trainer = complete(trainer)
        tree = make_paths_absolute(replace(tree, value={**tree.value, "trainer": _fill_tree(trainer, values)}))
        tree = replace(tree, value={**tree.value, "trainer": complete(tree.value["trainer"])})
    return Draft(name, base_name, validate_with_epochs(tree, Settings), tree, trainer.plain() if trainer else None)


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
    value = values[whole[1]] if whole else fill(node.value, values)
    if isinstance(value, Typed):
        return replace(Node.wrap(value.value, node.origin), text=value.text)
    return Node.wrap(value, node.origin)
