"""Finding arms by what people type into a search box, or into the filter of a column."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Text, cast, select
from sqlalchemy.orm import Session

from orchestrator.errors import BadInputError
from orchestrator.model.conditions import Condition
from orchestrator.model.placeholders import leaves
from orchestrator.model.records import State
from orchestrator.schemas.views import ArmSummary
from orchestrator.store.queries import storable
from orchestrator.store.tables import AllocationRow, ArmRow, AttemptRow, CampaignRow

_TERMS = 10
_OPERATOR = r"==|!=|<=|>=|=|<|>"
_TERM = re.compile(r'(?:"[^"]*"?|\[[^\]]*\]?|[^\s"\[])+')


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def passes(value: Any, typed: str) -> bool:
    """A comparison such as `<2.5`, a number, or a part of the text."""
    typed, own = fold(typed).strip(), fold(value) if isinstance(value, str) else value
    if not re.sub(_OPERATOR, "", typed).strip():  # it is still being typed
        return True
    if value is None:
        return False
    if re.match(_OPERATOR, typed):
        return Condition(f"it{typed}", ["it"]).holds({"it": own})
    if isinstance(value, int | float) and not isinstance(value, bool) and _number(typed) is not None:
        return bool(value == _number(typed))
    return typed in fold(text_of(value))


class _Arm(NamedTuple):
    id: int
    text: str
    params: dict[str, Any]
    state: str
    tags: tuple[str, ...]


def search_ids(session: Session, typed: str, among: Sequence[ColumnElement[bool]]) -> list[int]:
    """The arms that meet every term."""
    texts = (CampaignRow.name, ArmRow.name, ArmRow.reason, ArmRow.after_reason, ArmRow.setback, ArmRow.note)
    as_stored = (cast(column, Text) for column in (ArmRow.params, ArmRow.tags, ArmRow.evaluations))
    query = select(ArmRow.id, ArmRow.state, ArmRow.after_state, *as_stored, *texts).join(CampaignRow).where(*among)
    arms = []
    for arm_id, state, after, params, tags, evaluations, campaign, name, *said in session.connection().execute(query):
        (values, spelled), labels = _params(params), _tags(tags)
        states = (state, "failed") if after == "failed" or '"failed"' in evaluations else (state,)
        text = "\n".join((fold("\n".join((f"{campaign}/{name}", *filter(None, said)))), *states, *labels, spelled))
        arms.append(_Arm(arm_id, text, values, state, labels))
    return _meeting(session, typed, arms)


def search_summaries(typed: str, summaries: Sequence[tuple[ArmSummary, dict[str, Any]]]) -> list[int]:
    """The places of those that meet every term. Each comes with its params. Their job ids are not known."""
    arms = []
    for place, (arm, params) in enumerate(summaries):
        (values, spelled), labels = _params(json.dumps(params)), tuple(map(fold, arm.tags))
        failed = State.FAILED in (arm.after and arm.after.state, *arm.evaluations)
        said = (arm.full_name, arm.reason, arm.after.reason if arm.after else None, arm.setback, arm.note)
        text = "\n".join((fold("\n".join(filter(None, said))), arm.state, *["failed"] * failed, *labels, spelled))
        arms.append(_Arm(place, text, values, arm.state, labels))
    return _meeting(None, typed, arms)


def _meeting(session: Session | None, typed: str, arms: list[_Arm]) -> list[int]:
    known = {key for arm in arms for key in arm.params}
    for term in _TERM.findall(re.sub(rf"\s*({_OPERATOR})\s*", r"\1", fold(typed)))[:_TERMS]:
        arms = [*filter(_test(session, term.replace('"', ""), known), arms)]
    return [arm.id for arm in arms]


def _test(session: Session | None, term: str, known: set[str]) -> Callable[[_Arm], bool]:
    if (label := re.fullmatch(r"(tag|state)(!=|==|=|:)(.+)", term)) and label[1] not in known:
        return lambda arm: (label[3] in (arm.tags if label[1] == "tag" else (arm.state,))) != (label[2] == "!=")
    with suppress(BadInputError):  # it is no condition on a param
        condition = Condition(term, known)
        if re.search("[^=!<>]$", term):
            return lambda arm: condition.holds(arm.params)
        return lambda arm: condition.concerns(arm.params)
    owners = select(AttemptRow.arm_id).join(AllocationRow).where(AllocationRow.job_id == term)
    by_job, number = set(session.scalars(owners) if session and storable(term) else ()), _number(term)
    return lambda arm: term in arm.text or arm.id in by_job or (number is not None and number in arm.params.values())


@lru_cache(maxsize=1 << 15)
def _params(stored: str) -> tuple[dict[str, Any], str]:
    """The values, in which `optimizer` also stands for `optimizer.name`, and their text."""
    values = leaves(json.loads(stored))
    folded = {fold(key): fold(value) if isinstance(value, str) else value for key, value in values.items()}
    named = {key.removesuffix(".name"): value for key, value in folded.items() if key.endswith(".name")}
    # Numbers are found by their values, or 3e-4 would find 3e-45.
    return {**named, **folded}, fold(
        "\n".join(text_of(each) for each in values.values() if type(each) not in (int, float))
    )


@lru_cache(maxsize=1 << 10)
def _tags(stored: str) -> tuple[str, ...]:
    return tuple(map(fold, json.loads(stored)))


def _number(text: str) -> int | float | None:
    for kind in (int, float):  # a whole number may be too large for a float to tell it from the next
        with suppress(ValueError):
            return kind(text)
    return None
