"""A JSON Schema of the campaign file, for editors. It checks keys and shapes, and leaves values to `submit`."""

import types
import typing
from typing import Any

from pydantic import BaseModel

from orchestrator.model.arm import Errand, Input, Settings
from orchestrator.model.trainer import Source

Schema = dict[str, Any]
_SCALAR: Schema = {"type": ["string", "number", "boolean", "null"]}
_NUMBER: Schema = {"type": ["number", "string", "null"]}  # or such as 1_000, 2h or a placeholder
_FLAG: Schema = {"type": ["boolean", "string", "null"]}
_MAY_BE_TEXT = (Errand, Input, Source)  # a command or a path alone stands for these
_OTHER_FORMS: dict[str, Schema] = {"until": {"type": "object"}, "hf": {"type": "object"}, "deepspeed": _SCALAR}
# These keys are used up in making the arms, so no model has them.
_SEEDS = "One arm for each of these seeds, named `ARM-s1`, `ARM-s2` and so on. It takes the place of `seed`."
_GRID = (
    "Lists of values by key, for one arm with each combination, named as in `ARM-lr=1e-4`. A plain name is a param, "
    "and a dotted one is any key. At the top of a file it needs no `arms`."
)
_FROM = (
    "Begin at another arm's checkpoint: `ARM@UPDATE`, or `ARM` for its end. `CAMPAIGN/ARM` reaches another campaign. "
    "It may hold `{{params.NAME}}`."
)
_INCLUDE = "Files to merge under this one, in order."
_ARMS = (
    "The experiments by name, which are required unless there is a `grid`. Each has the keys in which it "
    "differs from the file: any but `campaign`, `include` and `arms`."
)


def campaign_schema() -> Schema:
    keys = {**_keys(Settings), "seeds": {**_of(list[int]), "description": _SEEDS}}
    keys |= {"grid": {"type": ["object", "null"], "description": _GRID}, "from": {**_SCALAR, "description": _FROM}}
    del keys["scheduler"]
    keys["cluster"] = {**_of(list[str]), "description": keys["cluster"]["description"]}
    shared = {name: {"$ref": f"#/$defs/{name}"} for name in keys}
    arm = _mapping({name: value for name, value in shared.items() if name != "campaign"})
    top = {
        **shared,
        "include": {**_of(list[str]), "description": _INCLUDE},
        "arms": {"type": "object", "additionalProperties": arm, "description": _ARMS},
    }
    heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "trainonce campaign file"}
    return {**heading, **_mapping(top), "$defs": keys}


def _mapping(keys: Schema) -> Schema:
    """Nothing is required, since any key may come from an included file; and `null` takes a value away."""
    return {"type": ["object", "null"], "properties": keys, "additionalProperties": False}


def _keys(model: type[BaseModel]) -> Schema:
    keys = {}
    for name, field in model.model_fields.items():
        forms = [_of(field.annotation), *([_OTHER_FORMS[name]] if name in _OTHER_FORMS else [])]
        forms += [_of(list[str])] if name == "fail" else []
        keys[name] = {**_any_of(forms), "description": field.description}
        if type(field.default) in (str, int, float, bool, tuple):
            keys[name]["default"] = field.default
    return keys


def _of(kind: Any) -> Schema:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return _of(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return _any_of([_of(each) for each in arguments if each is not type(None)])
    if origin is typing.Literal:
        return _any_of([{"enum": [*arguments, None]}, {"type": "string", "pattern": _in_any_case(arguments)}])
    if origin in (list, tuple):
        return _any_of([{"type": "array", "items": (item := _of(arguments[0]))}, item])
    if origin is dict:
        return {"type": ["object", "null"], "additionalProperties": _of(arguments[1])}
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return _any_of([_mapping(_keys(kind)), *([_of(list[str])] if issubclass(kind, _MAY_BE_TEXT) else [])])
    return {} if kind is Any else _NUMBER if kind in (int, float) else _FLAG if kind is bool else _SCALAR


def _in_any_case(words: tuple[str, ...]) -> str:
    """Or a placeholder. JSON Schema has no flag for case."""
    spelled = ("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in words)
    return rf"^({'|'.join(spelled)})$|\{{\{{"


def _any_of(forms: list[Schema]) -> Schema:
    flat = [part for form in forms for part in form.get("anyOf", [form])]
    unlike = [form for number, form in enumerate(flat) if form not in flat[:number]]
    return unlike[0] if len(unlike) == 1 else {"anyOf": unlike}
