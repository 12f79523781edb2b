"""What is wrong with a request's parameters or body, in sentences that name the value and what is allowed."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.api.problems import ProblemDetails

_MOST_SENTENCES = 10
_LONGEST_VALUE = 80
# Pydantic ends a location with the member of a union that it tried.
_MEMBER = re.compile(r"str|int|float|bool|constrained-\w+|[\w-]+\[.*\]")
_ALLOWED = {
    "int_parsing int_type int_from_float": "a whole number",
    "int_parsing_size": "a smaller whole number",
    "float_parsing float_type finite_number": "a number",
    "bool_parsing bool_type": "true or false",
    "string_type string_unicode": "text",
    "list_type": "a list",
    "dict_type model_type model_attributes_type": "an object",
    "enum literal_error": "{expected}",
    "greater_than_equal": "at least {ge:,}",
    "greater_than": "more than {gt:,}",
    "less_than_equal": "at most {le:,}",
    "less_than": "less than {lt:,}",
    "string_too_long": "text of at most {max_length:,} characters",
    "string_too_short": "text of {min_length:,} or more characters",
    "too_long": "a list of at most {max_length:,} items",
    "too_short": "a list of {min_length:,} or more items",
}
Detail = Mapping[str, Any]


def explain(details: Sequence[Detail]) -> ProblemDetails:
    if any(detail["type"] == "json_invalid" or tuple(detail["loc"]) == ("body",) for detail in details):
        return ProblemDetails.of(422, "The body must be a JSON object, sent as application/json.")
    by_name = defaultdict(list)
    for detail in details:
        place, *parts = detail["loc"]
        path = [*parts[:1], *(part for part in parts[1:] if isinstance(part, str) and not _MEMBER.fullmatch(part))]
        by_name[place, ".".join(map(str, path)) or place].append(detail)
    wrong = [*by_name.items()][:_MOST_SENTENCES]
    problem = ProblemDetails.of(422, " ".join(_sentence(name[:_LONGEST_VALUE], each) for (_, name), each in wrong))
    given = {name: each[0]["input"] for (place, name), each in wrong if place == "query"}
    problem.rejected = {name: value for name, value in given.items() if isinstance(value, str)}
    return problem


def _sentence(name: str, details: Sequence[Detail]) -> str:
    first = details[0]
    if first["type"] == "missing":
        return f"`{name}` is needed."
    if first["type"] == "extra_forbidden":
        return f"`{name}` is not known here. The API page lists what is."
    value = _shown(first["input"])
    if first["type"] == "string_pattern_mismatch":
        cursor = name in ("cursor", "before")
        return (
            f"`{name}` must be {'as an earlier answer gave it' if cursor else 'of the form in the API'}, not {value}."
        )
    if allowed := dict.fromkeys(filter(None, map(_allowed, details))):
        *others, last = (choice for each in allowed for choice in re.split(r"(?<=')(?:, | or )(?=')", each))
        return f"`{name}` must be {', '.join(others)}{' or ' * bool(others)}{last}, not {value}."
    return f"`{name}` cannot be {value}: {first['msg'].removeprefix('Value error, ').rstrip('.')}."


def _allowed(detail: Detail) -> str | None:
    phrase = next((phrase for kinds, phrase in _ALLOWED.items() if detail["type"] in kinds.split()), None)
    return phrase and phrase.format(**detail.get("ctx", {}))


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"a list of {len(value):,}" if isinstance(value, list) else "an object"
    text = repr(value) if isinstance(value, str) else json.dumps(value, default=str)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
