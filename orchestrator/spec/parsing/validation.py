"""Turns merged nodes into settings, or into problems that name the file, the line and the cause.

The `check_` functions need no valid settings, so that what they find is reported along with the rest.
"""

import os
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from orchestrator.errors import Problem, SpecError, suggest
from orchestrator.model.arm import Settings
from orchestrator.model.placeholders import PER_ALLOCATION, PER_EVALUATION, bare_characters, flatten, names_in
from orchestrator.model.resources import Resources, contradictions
from orchestrator.spec.parsing.nodes import Node, merge

SettingsT = TypeVar("SettingsT", bound=Settings)

_ALTERNATIVES = ("resources.alternatives", "resources.alternatives.*")  # one alone, or a list
# Where a scalar means its spelling: `account: 007` is not 7, and `VERSION: 1.10` is not 1.1.
_TEXT = (
    *("campaign", "cluster", "note", "checkpoints.best.metric", "env.*", "links.*"),
    *(
        f"{key}{items}"
        for key in (
            "command",
            "resume_args",
            "gate",
            "setup",
            "after",
            "after.command",
            "evaluate",
            "evaluate.command",
            "tags",
        )
        for items in ("", ".*")
    ),
    *(
        f"{shape}.{key}"
        for shape in (*_ALTERNATIVES, "resources", "after.resources", "evaluate.resources")
        for key in ("partition", "account", "qos", "gpu_type")
    ),
    *("exports.*", "checkpoints.require", "checkpoints.require.*", "watch.*", "watch.fail.*"),
)
_PATHS = (
    "root",
    "code",
    "render.*",
    "links.*",
    "inputs.*",
    "inputs.*.path",
    "trainer.data.*",
    "trainer.data.*.path",
    "trainer.validation",
    "trainer.validation.path",
    "trainer.deepspeed",
)
HF_PATHS = ("trainer.model.hf", "trainer.model.hf.name", "trainer.model.hf.path")  # or a name on the hub
# Those that an arm reads as it runs, with the short form of `trainer.data` and a model's folder.
DATA_PATHS = (*_PATHS[3:-1], "trainer.data", "trainer.data.path", *HF_PATHS)
_NULL_IS_A_VALUE = ("params", "science", "trainer_as_written")
_FILE_ONLY_KEYS = ("include", "arms", "seeds", "grid", "from")
_MAPPING = "must be a mapping of `key: value` lines"
_WORDING = {
    "model_type": _MAPPING,
    "dict_type": _MAPPING,
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "int_from_float": "must be a whole number",
    "float_parsing": "must be a number",
    "float_type": "must be a number",
    "string_type": "must be text",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
}


def rewrite(node: Node, pattern: Sequence[str], change: Callable[[Node], Node]) -> Node:
    """Apply `change` to the scalars at a path, in which `*` stands for every key or item."""
    if not pattern:
        return node if isinstance(node.value, dict | list | None) else change(node)
    step, rest = pattern[0], pattern[1:]
    if isinstance(node.value, dict) and (step == "*" or step in node.value):
        keys = node.value if step == "*" else [step]
        return replace(node, value={**node.value, **{key: rewrite(node.value[key], rest, change) for key in keys}})
    if isinstance(node.value, list) and step == "*":
        return replace(node, value=[rewrite(item, rest, change) for item in node.value])
    return node


def make_paths_absolute(tree: Node) -> Node:
    """Those that hold a placeholder are left for when it has been filled."""
    trainer = tree.get("trainer")
    if trainer and (stage := trainer.get("data")) and not isinstance(stage.value, list):
        tree = merge(tree, Node({"trainer": Node({"data": Node([stage], stage.origin)}, trainer.origin)}, tree.origin))
    for pattern in _PATHS:
        tree = rewrite(tree, pattern.split("."), _path_maker(pattern.partition(".*")[0]))
    return tree


def validate(tree: Node, model: type[SettingsT]) -> SettingsT:
    for pattern in _TEXT:
        tree = rewrite(tree, pattern.split("."), _as_typed)
    try:
        return model.model_validate(_without_nulls(tree.plain(), model))
    except ValidationError as error:
        raise SpecError(_explain(detail, tree) for detail in error.errors()) from None


def _path_maker(what: str) -> Callable[[Node], Node]:
    def make(node: Node) -> Node:
        if what.startswith(("links", "trainer")) and "{{" in str(node.value):
            return node
        return Node(str(node.path(what)), replace(node.origin, literal=True))

    return make


def _as_typed(node: Node) -> Node:
    typed = str(node.value).lower() if isinstance(node.value, bool) else str(node.value)
    return replace(node, value=typed if node.text is None else node.text)


def _without_nulls(value: Any, model: type[BaseModel] | None) -> Any:
    """A null takes a lower layer's value away. Under a key that the `model` lacks it stays, to be refused."""
    if not isinstance(value, dict):
        return value
    return {
        key: item if model and key in _NULL_IS_A_VALUE else _without_nulls(item, _section(model, key))
        for key, item in value.items()
        if item is not None or (model and key not in model.model_fields)
    }


@lru_cache(1024)
def _section(model: type[BaseModel] | None, key: str) -> type[BaseModel] | None:
    field = model.model_fields.get(key) if model else None
    return (
        next(_models_in(field.annotation), None) if field and typing.get_origin(field.annotation) is not dict else None
    )


def _explain(detail: ErrorDetails, tree: Node) -> Problem:
    path = [step for step in detail["loc"] if step != "[key]"]
    key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    origin = tree.nearest(path).origin
    if detail["type"] == "extra_forbidden":
        hint = suggest(str(path[-1]), _keys_at(path[:-1]), "keys")
        if len(path) == 1 and not hint.endswith("?"):
            hint = "A setting of your own script belongs under `params`."
        return origin.problem(f"{key} is not a known key. {hint}")
    if detail["type"] == "missing":
        return origin.problem(f"{key} is required.")
    if detail["type"] == "value_error":
        cause = str(detail["ctx"]["error"])
        return origin.problem(f"{key}: {cause}." if key else f"{cause[0].upper()}{cause[1:]}.")
    cause = _WORDING.get(detail["type"]) or detail["msg"].replace("Input should be", "must be")
    found = detail["input"]
    if key.endswith(".gpus") and isinstance(found, str) and ":" in found:
        return origin.problem(f"{key}: give only the number, and the type as gpu_type.")
    return origin.problem(f"{key}: {cause}" + ("." if isinstance(found, dict | list) else f", not {found!r}."))


def _keys_at(path: Sequence[str | int]) -> list[str]:
    model: type[BaseModel] = Settings
    for step in path:
        if step in model.model_fields:
            model = next(_models_in(model.model_fields[str(step)].annotation), model)
    keys = list(model.model_fields)
    return [key for key in (*keys, *_FILE_ONLY_KEYS) if key != "scheduler"] if model is Settings else keys


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)


_SHELL_LINES = ("command", "resume_args", "gate", "setup", "wrap", "after", "evaluate")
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
    known.update(["until"] if tree.get("until") else [])
    return {*known, "seed", "arm", "nodes", "ranks", "world_size", *PER_ALLOCATION}


def check_placeholders(tree: Node) -> Iterator[Problem]:
    known = known_in(tree)
    yield from unknown_in(tree.get("command"), {*known, "resume_args"})
    if (node := tree.get("resume_args")) and (
        single := re.search(r"(?<![{$])\{(checkpoint|output)\}", str(node.plain()))
    ):
        yield node.origin.problem(f"resume_args: write {{{single[0]}}}, with two braces on each side.")
    for key in ("resume_args", "gate", "after", "env"):
        yield from unknown_in(tree.get(key), known)
    yield from unknown_in(tree.get("evaluate"), {*known, *PER_EVALUATION})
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
    own = list(contradictions(resources))
    for contradiction in own:
        yield tree.nearest(["resources", "gpus"]).origin.problem(f"resources: {contradiction}. Change one of them.")
    for index, alternative in enumerate(resources.alternatives):
        shape = resources.model_copy(update={"alternatives": [alternative]}).shapes[-1]
        origin = tree.nearest(["resources", "alternatives", index, "gpus"]).origin
        for contradiction in (each for each in contradictions(shape) if each not in own):
            yield origin.problem(f"resources.alternatives[{index}]: {contradiction}. Give it options of its own.")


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
