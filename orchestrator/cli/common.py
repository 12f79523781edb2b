"""What the verbs share: their options, their backend, and printing JSON."""

import getpass
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.errors import BadInputError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from orchestrator.schemas.backend import Backend, Viewer
    from orchestrator.schemas.views import ArmSummary

_NAMES = "CAMPAIGN/ARM, a unique short name, a job id, or a campaign for all its arms."
OneArm = Annotated[str, typer.Argument(metavar="ARM", help="CAMPAIGN/ARM, a unique short name, or a job id.")]
Arms = Annotated[list[str], typer.Argument(metavar="ARM", help=_NAMES)]
AnyArms = Annotated[list[str] | None, typer.Argument(metavar="ARM", help=f"{_NAMES} By default, all.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the API's own objects.")]


def connect_to_look() -> "Viewer":
    """Spares `status` and `show` the import of all that acts."""
    from orchestrator.service.settings import Settings

    if (settings := Settings.load()).url:
        return connect()
    from orchestrator.service.looking import Looking

    return Looking(settings, actor=user_name())


def connect() -> "Backend":
    from orchestrator.service.settings import Settings

    settings = Settings.load()
    if settings.url is None:
        from orchestrator.service.service import Service

        return Service(settings, actor=user_name())

    from orchestrator.api.client import Client
    from orchestrator.urls import is_loopback

    if settings.token:
        return Client(settings.url, settings.token.get_secret_value())
    if is_loopback(settings.url) and settings.token_file.exists():
        return Client(settings.url, settings.token_file.read_text().strip())
    raise BadInputError(f"TRAINONCE_URL is set, so TRAINONCE_TOKEN must hold the token of {settings.url}.")


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container whose user has no name
        return f"user {os.getuid()}"


def duration(flag: str, text: str) -> float:
    from orchestrator.model.fields import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInputError(f"{flag}: {error}.") from None


def find(backend: "Viewer", names: Sequence[str]) -> list["ArmSummary"]:
    from orchestrator.schemas.backend import every

    return list(every(lambda cursor: backend.arms(names, cursor)))


def find_one(backend: "Backend", name: str) -> "ArmSummary":
    arms = find(backend, [name])
    if len(arms) > 1:
        raise BadInputError(f"{name} means {len(arms)} arms. Name one, such as {arms[0].full_name}.")
    return arms[0]


def print_json(value: "BaseModel | Sequence[BaseModel]") -> None:
    items = value if isinstance(value, Sequence) else [value]
    plain = [item.model_dump(mode="json") for item in items]
    print(json.dumps(plain if isinstance(value, Sequence) else plain[0], indent=2))
