"""The arguments and options that several verbs take."""

import os
import re
import sys
from typing import Annotated, Any

import typer

from orchestrator.errors import BadInputError, suggest
from trainonce.errors import TrainonceError

_BEFORE_THE_SPLIT = "_TRAINONCE_COMPLETE_HEAD"


def rejoin_split_words() -> None:
    """Bash splits a word at each `=` and `:`, which a grid's names have, and completes only the last piece."""
    if os.environ.get("_TRAINONCE_COMPLETE") == "complete_bash":
        pieces = [*os.environ.get("COMP_WORDS", "").split(), ""][: int(os.environ.get("COMP_CWORD", 0)) + 1]
        *words, typed = re.sub(" ?([=:]) ?", r"\1", " ".join(pieces)).split(" ")
        last = re.split("[=:]", typed)[-1]
        os.environ.update(COMP_WORDS=" ".join([*words, last]), COMP_CWORD=str(len(words)))
        os.environ[_BEFORE_THE_SPLIT] = typed.removesuffix(last)


def _complete(incomplete: str) -> list[str]:
    from orchestrator.sdk.connection import connect_to_look

    head = os.environ.get(_BEFORE_THE_SPLIT, "")
    try:
        names = connect_to_look().names(head + incomplete)
    except (TrainonceError, OSError):  # a message would garble the line that is being typed
        return []
    return [name.removeprefix(head) for name in names]


def _arm_argument(text: str) -> Any:
    return typer.Argument(metavar="ARM", help=text, autocompletion=_complete)


_NAMES = "CAMPAIGN/ARM, a unique short name, a job id, or a campaign for all its arms."
OneArm = Annotated[str, _arm_argument("CAMPAIGN/ARM, a unique short name, or a job id.")]
SomeArms = Annotated[str, _arm_argument(_NAMES)]
Arms = Annotated[list[str], _arm_argument(_NAMES)]
AnyArms = Annotated[list[str] | None, _arm_argument(f"{_NAMES} By default, all.")]
States = Annotated[list[str] | None, typer.Option("--state", metavar="STATE", help="Only arms in this state.")]
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Only arms with this tag.")]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Only arms with this param or seed. It also takes !=, <, <=, > and >=."),
]
Archived = Annotated[bool, typer.Option("--archived", help="Also archived arms.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the API's own objects.")]
Duplicate = Annotated[str | None, typer.Option(metavar="REASON", help="Allow a twin of an existing arm, on record.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="On a terminal, do not ask first.")]


def asks_first(yes: bool) -> bool:
    return not yes and sys.stdin.isatty()


def selection(
    states: list[str] | None, tags: list[str] | None, where: list[str] | None, archived: bool
) -> dict[str, Any]:
    """The fields of a `Selection`. States and tags may come with commas between them."""
    from orchestrator.model.records import State

    wanted, tagged = ([word.strip() for each in given or () for word in each.split(",")] for given in (states, tags))
    for word in wanted:
        if word.lower() not in tuple(State):
            raise BadInputError(f"--state: there is no state {word!r}. {suggest(word, tuple(State), 'states')}")
    if max(map(len, (wanted, tagged, where or []))) > 100 or any(len(each) > 500 for each in where or ()):
        raise BadInputError("Give at most 100 each of --state, --tag and --where, of 500 characters at most.")
    return {"state": [word.lower() for word in wanted], "tag": tagged, "where": where or [], "archived": archived}


def duration(flag: str, text: str) -> float:
    from orchestrator.model.fields import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInputError(f"{flag}: {error}.") from None
