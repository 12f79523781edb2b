"""Which arms a list shows: by state, tag and the values of their params, and without those that are archived."""

import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import null, select
from sqlalchemy.orm import Session

from orchestrator.errors import BadInputError, suggest
from orchestrator.model.fields import composed
from orchestrator.model.placeholders import leaves
from orchestrator.schemas.bodies import Selection
from orchestrator.store.queries import find_arms
from orchestrator.store.tables import ArmRow

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def named(session: Session, names: Sequence[str], *, archived: bool) -> list[ArmRow]:
    """A name that means nothing but archived arms means those, even if they are not wanted otherwise."""
    arms: set[ArmRow] = set()
    for name in names:
        found = find_arms(session, name)
        arms.update([arm for arm in found if archived or not arm.archived] or found)
    return sorted(arms, key=lambda arm: arm.id)


def select_ids(session: Session, names: Sequence[str], which: Selection) -> list[int]:
    """In the order of submission."""
    ids = dict.fromkeys(arm.id for arm in named(session, names, archived=which.archived))
    if names and not (which.state or which.tag or which.where):
        return [*ids]
    query = select(
        ArmRow.id, ArmRow.tags if which.tag else null(), ArmRow.params if which.where else null(), ArmRow.state
    )
    rows = session.execute((query if names or which.archived else query.where(~ArmRow.archived)).order_by(ArmRow.id))
    arms = [row for row in rows if not names or row[0] in ids]
    params = {row[0]: leaves(row[2] or {}) for row in arms} if which.where else {}
    conditions = [Condition(text, {key for each in params.values() for key in each}) for text in which.where]
    return [
        arm_id
        for arm_id, tags, _, state in arms
        if (not which.state or state in which.state)
        and all(composed(tag) in (tags or ()) for tag in which.tag)
        and all(condition.holds(params[arm_id]) for condition in conditions)
    ]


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
