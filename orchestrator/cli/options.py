"""The arguments and options that several verbs take."""

import sys
from typing import Annotated

import typer

from orchestrator.errors import BadInputError

_NAMES = "CAMPAIGN/ARM, a unique short name, a job id, or a campaign for all its arms."
OneArm = Annotated[str, typer.Argument(metavar="ARM", help="CAMPAIGN/ARM, a unique short name, or a job id.")]
Arms = Annotated[list[str], typer.Argument(metavar="ARM", help=_NAMES)]
AnyArms = Annotated[list[str] | None, typer.Argument(metavar="ARM", help=f"{_NAMES} By default, all.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the API's own objects.")]
Duplicate = Annotated[str | None, typer.Option(metavar="REASON", help="Allow a twin of an existing arm, on record.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="On a terminal, do not ask first.")]


def asks_first(yes: bool) -> bool:
    return not yes and sys.stdin.isatty()


def duration(flag: str, text: str) -> float:
    from orchestrator.model.fields import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInputError(f"{flag}: {error}.") from None
