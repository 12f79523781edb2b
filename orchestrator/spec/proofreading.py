"""Slips in an arm's text that need no valid settings to be found, so that they are reported along with the rest."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from orchestrator.errors import Problem, SpecError
from orchestrator.model.placeholders import PER_ALLOCATION, bare_characters, flatten, names_in
from orchestrator.model.resources import Resources, contradictions
from orchestrator.spec.nodes import Node, suggest

_SHELL_LINES = ("command", "resume_args", "gate", "setup", "wrap", "after")
# What a web page or a word processor makes of a space, of a flag's hyphens and of a quote.
_LOOK_ALIKES = {
    re.compile(r"[\xa0\u2000-\u200b\u202f\u3000]"): "a non-breaking or other odd space",
    re.compile(r"(?<!\S)[\u2010-\u2015\u2212]-?(?=[A-Za-z])"): "a dash where a flag's hyphens belong",
    re.compile(r"(?<![^\s=])[\u2018\u201c\u201e]"): "a curly quote",
}


def known_in(tree: Node) -> set[str]:
    """The names of the placeholders that have a value."""
    params = tree.get("params")
    known = {name for name, _ in flatten("params", params.plain() if params else {})}
    for key in ("inputs", "render"):
        if (node := tree.get(key)) and isinstance(node.value, dict):
            known.update(f"{key}.{name}" for name in node.value if node.get(name))
    return {*known, "seed", "arm", "nodes", "world_size", *PER_ALLOCATION, *(["until"] if tree.get("until") else [])}


def check_placeholders(tree: Node) -> Iterator[Problem]:
    known = known_in(tree)
    yield from unknown_in(tree.get("command"), {*known, "resume_args"})
    if (node := tree.get("resume_args")) and (
        single := re.search(r"(?<![{$])\{(checkpoint|output)\}", str(node.plain()))
    ):
        yield node.origin.problem(f"resume_args: write {{{single[0]}}}, with two braces on each side.")
    for key in ("resume_args", "gate", "after", "env"):
        yield from unknown_in(tree.get(key), known)
    for key in ("links", "stop"):  # what all nodes share cannot depend on the node
        yield from unknown_in(tree.get(key), known - {"node_rank"})
    fixed = {name for name in known - set(PER_ALLOCATION) if not name.startswith("render.")}
    yield from unknown_in(tree.get("checkpoints"), {*fixed, "output"})


def check_shell_lines(tree: Node) -> Iterator[Problem]:
    for key in _SHELL_LINES:
        top = tree.get(key)
        is_words = top and isinstance(top.value, list) and key != "setup"
        for node in () if is_words else _scalars(top):
            bare = bare_characters(str(node.value)).partition("<<")[0]  # a here-document is text
            for what in (what for pattern, what in _LOOK_ALIKES.items() if pattern.search(bare)):
                yield node.origin.problem(f"{key} holds {what}. Type it again, or put it in quotes if it is meant.")


def check_gpus(tree: Node, resources: Resources) -> Iterator[Problem]:
    for contradiction in contradictions(resources):
        yield tree.nearest(["resources", "gpus"]).origin.problem(f"resources: {contradiction}. Change one of them.")


def check_paths(tree: Node) -> Iterator[Problem]:
    """For an arm that will not get as far as reading them."""
    inputs = tree.get("inputs")
    named = (
        {f"inputs.{name}": node for name, node in inputs.value.items()}
        if inputs and isinstance(inputs.value, dict)
        else {}
    )
    for key, node in {**named, "code": tree.get("code")}.items():
        with suppress(SpecError):  # which has been reported
            if node and not os.path.exists(path := (node.get("path") or node).path(key)):
                yield node.origin.problem(f"{key}: {path} does not exist. Check the path.")


def unknown_in(node: Node | None, known: set[str]) -> Iterator[Problem]:
    for scalar in _scalars(node):
        for name in names_in(str(scalar.value)):
            if name not in known:
                hint = "Set `until`." if name == "until" else suggest(name, known - {"params"}, "placeholders")
                yield scalar.origin.problem(f"{{{{{name}}}}} has no value. {hint}")


def _scalars(node: Node | None) -> Iterator[Node]:
    if node and isinstance(node.value, dict | list):
        for item in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from _scalars(item)
    elif node:
        yield node
