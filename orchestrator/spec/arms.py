"""Expands a campaign document into the validated settings of each arm at each seed."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.errors import Problem, SpecError, suggest
from orchestrator.model.arm import ArmSpec, Branch, Settings
from orchestrator.model.fields import answers_to, check_name, composed
from orchestrator.model.placeholders import PLACEHOLDER, Typed, fill, names_in, param_values
from orchestrator.spec.branches import depths, read_from
from orchestrator.spec.grid import Grid, GridPoint
from orchestrator.spec.parsing.layers import Clusters, stack
from orchestrator.spec.parsing.nodes import Node, Origin, merge
from orchestrator.spec.parsing.validation import (
    DATA_PATHS,
    check_paths,
    check_placeholders,
    check_shell_lines,
    make_paths_absolute,
    rewrite,
)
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
    grid: dict[str, str] = field(default_factory=dict)
    branch: Branch | None = None
    branch_line: Origin | None = None
    clusters: tuple[str, ...] = ()  # if it may be on several
    passed_over: tuple[str, ...] = ()  # paths that its file names, and in whose place it reads others

    def origin(self, *path: str | int) -> Origin:
        return self.tree.nearest(path).origin

    @property
    def family(self) -> str | None:
        return self.base_name if self.grid else None


Copies = Callable[[Draft], Mapping[str, str]]  # the files that an arm reads in place of those that it names


@dataclass(frozen=True)
class Stacked:
    """An arm as its files have it, before its cluster has had a say. Nothing in it has been checked."""

    name: str
    family: str | None
    tree: Node


def expand(
    document: Node,
    overrides: Node,
    clusters: Clusters,
    only: Collection[str] | None = None,
    copies: Copies = lambda _: {},
) -> tuple[list[Draft], list[Problem]]:
    """The arms that are valid, with parents before their branches, and what is wrong with the others.

    With `only`, which has arms' whole names, those that differ from them in more than the seed are left out.
    """
    drafts, problems = dict[str, Draft](), set[Problem]()
    labels = only and {*only, *(re.sub(r"-s[0-9]+$", "", name) for name in only)}
    for name, label, point, stacked in _points(document, overrides, problems):
        if not labels or composed(label) in labels:
            _expand_point(name, label, point, stacked, clusters, copies, drafts, problems)
    try:
        depth = depths(_parents([*drafts.values()]))
    except SpecError as error:
        problems.update(error.problems)
        depth = {}
    return sorted(drafts.values(), key=lambda draft: depth.get(draft.base_name, 0)), sorted(problems, key=str)


def stack_arms(document: Node, overrides: Node) -> list[Stacked]:
    """For a machine that has neither the cluster's files nor its variables."""
    arms, problems = [], set[Problem]()
    for name, label, point, layers in _points(document, overrides, problems):
        tree = _with_defaults(replace(_stack_point(point, layers), origin=document.origin), document.origin)
        family = composed(name) if point.typed else None
        arms += [Stacked(composed(each), family, seeded) for each, seeded in _seeds(label, tree, problems)]
    if problems:
        raise SpecError(problems)
    return arms


def _stack_point(point: GridPoint, layers: list[Node]) -> Node:
    return functools.reduce(stack, [*layers, *filter(None, [point.layer])]).without("grid")


def _points(
    document: Node, overrides: Node, problems: set[Problem]
) -> Iterator[tuple[str, str, GridPoint, list[Node]]]:
    """Each with its arm's name in the file, its own name but for the seed, and its layers."""
    arms = _arms_of(document, overrides)
    arm_overrides = (overrides.get("arms") or Node({}, overrides.origin)).mapping("arms")
    for name, node in arm_overrides.items():
        if name not in arms.value:
            raise node.origin.error(f"There is no arm {name}. {suggest(name, arms.value, 'arms')}")

    layers: dict[str, tuple[list[Node], Grid]] = {}
    for name, arm in arms.value.items():
        try:
            own = _arm_layer(name, arm) if name or document.get("arms") else arm
            above = [
                overrides.without("arms"),
                *([_arm_layer(name, arm_overrides[name])] if name in arm_overrides else []),
            ]
            grid = Grid().under(document).under(own)
            for layer in above:
                grid = grid.under(layer, narrow=True)
            layers[name] = [document.without("arms"), own, *above], grid
        except SpecError as error:
            problems.update(error.problems)
    _check_count(arms, layers.values())
    for name, (stacked, grid) in layers.items():
        for point in grid.points():
            yield name, "-".join(filter(None, (name, point.label))), point, stacked


def _arms_of(document: Node, overrides: Node) -> Node:
    """A grid at the top of a file with no arms is that of one arm with no name."""
    arms = document.get("arms")
    if arms and arms.mapping("arms"):
        return arms
    axes = Grid().under(document).under(overrides, narrow=True).axes
    if grid := axes and (document.get("grid") or overrides.get("grid")):
        return Node({"": Node({}, grid.origin)}, grid.origin)
    raise (arms or document).origin.error("arms is required, with at least one arm: `arms: {baseline: {}}`.")


def _expand_point(
    name: str,
    label: str,
    point: GridPoint,
    layers: list[Node],
    clusters: Clusters,
    copies: Copies,
    drafts: dict[str, Draft],
    problems: set[Problem],
) -> None:
    (document, arm, *_), tree = layers, None
    try:
        tree = _stack_point(point, layers)
        listed = tree.nearest(["cluster"]).value
        several = (*dict.fromkeys(str(each.text or each.value) for each in listed),) if isinstance(listed, list) else ()
        tree = replace(
            _with_defaults(_on_its_cluster(tree, clusters, problems), document.origin), origin=document.origin
        )
        problems.update(check_shell_lines(tree))
        line = tree.get("from")
        branch, where = (read_from(line, tree.get("params")), line.origin) if line else (None, None)
        tree = tree.without("from")
        for seeded_name, seeded in _seeds(label, tree, problems):
            full_name = _check_name(seeded_name, arm.origin)
            if full_name in drafts:
                raise arm.origin.error(f"Two arms would be named {full_name}.")
            draft = make_draft(full_name, composed(name), seeded)
            if instead := copies(replace(draft, branch=branch)):
                draft = replace(
                    make_draft(full_name, composed(name), _reading(seeded, instead)), passed_over=(*instead,)
                )
            drafts[full_name] = replace(
                draft, grid=point.typed, branch=branch, branch_line=where, clusters=several if several[1:] else ()
            )
    except SpecError as error:
        problems.update(error.problems, *((check_placeholders(tree), check_paths(tree)) if tree else ()))


def _reading(tree: Node, instead: Mapping[str, str]) -> Node:
    tree = make_paths_absolute(tree)
    for pattern in DATA_PATHS:
        tree = rewrite(tree, pattern.split("."), lambda node: replace(node, value=instead.get(node.value, node.value)))
    return tree


def _parents(drafts: list[Draft]) -> dict[str, tuple[str, Origin]]:
    """By the arms' names in the file."""
    parents: dict[str, tuple[str, Origin]] = {}
    for draft in {(each.base_name, each.branch.named): each for each in drafts if each.branch}.values():
        assert draft.branch is not None
        assert draft.branch_line is not None
        named = draft.branch.named.removeprefix(f"{draft.settings.campaign}/")
        if parent := next((each for each in drafts if answers_to(named, each.name, each.family)), None):
            parents[draft.base_name] = parent.base_name, draft.branch_line
    return parents


def _check_count(arms: Node, layered: Iterable[tuple[list[Node], Grid]]) -> None:
    count = size = shared = 0
    for (document, *others), grid in layered:
        seeds = next(filter(None, (each.get("seeds") for each in (*reversed(others), document))), None)
        made = len(grid) * (len(seeds.value) if seeds and isinstance(seeds.value, list) else 1)
        shared = shared or _size(document)
        count, size = count + made, size + (shared + _size(others[0])) * made
    if count > MAX_ARMS:
        raise arms.origin.error(f"That makes {count:,} arms, and one file may make {MAX_ARMS:,}. Split it.")
    if size > MAX_VALUES:
        raise arms.origin.error(f"Its arms come to over {MAX_VALUES:,} values. Move the large ones to an input file.")


def _size(node: Node) -> int:
    parts = node.without("seeds", "grid").value.values() if isinstance(node.value, dict) else node.value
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
