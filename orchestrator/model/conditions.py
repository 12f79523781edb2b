"""Conditions on an arm's params, as `--where` has them."""

import operator
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from orchestrator.errors import BadInputError, suggest

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Condition:
    """Its key may leave out what comes before a dot, as an arm's name does."""

    def __init__(self, text: str, known: Collection[str]) -> None:
        match = re.fullmatch(r"\s*([^=!<>]+?)\s*(==|!=|<=|>=|=|<|>)\s*(.*?)\s*", text, re.DOTALL)
        if match is None:
            raise BadInputError(f"--where {text}: write it as KEY=VALUE, such as lr=3e-4, or with !=, <, <=, > or >=.")
        key, self._compare, self._typed = match[1].removeprefix("params."), _COMPARISONS[match[2]], match[3]
        self._keys = [key] if key in known else [each for each in known if each.endswith(f".{key}")]
        if known and not self._keys:
            raise BadInputError(f"--where {text}: no arm has the param {key}. {suggest(key, known, 'params')}")

    def concerns(self, params: Mapping[str, Any]) -> bool:
        return any(key in params for key in self._keys)

    def holds(self, params: Mapping[str, Any]) -> bool:
        return any(self._holds_for(params[key]) for key in self._keys if key in params)

    def _holds_for(self, value: Any) -> bool:
        """Only numbers are greater or less than a number."""
        if isinstance(value, list):
            items = re.split(r"\s*,\s*", self._typed.strip("[] "))
            same = len(items) == len(value) and all(
                operator.eq(*_alike(*pair)) for pair in zip(value, items, strict=True)
            )
            return self._compare is (operator.eq if same else operator.ne)
        own, typed = _alike(value, self._typed)
        if isinstance(own, str) and not isinstance(_alike(0, self._typed)[1], str):
            return self._compare is operator.ne
        if isinstance(own, str) and type(value) in (int, float):
            return self._compare is operator.ne
        return self._compare(own, typed)


def _alike(value: Any, typed: str) -> tuple[Any, Any]:
    """Both as numbers if they can be, and otherwise as text."""
    if isinstance(value, bool) or value is None:
        return "null" if value is None else str(value).lower(), typed.lower()
    for kind in (int, float):  # a whole number may be too large for a float to tell it from the next
        with suppress(ValueError):
            return kind(str(value)), kind(typed)
    return str(value), typed
