"""Reaching the backend, on the database or over HTTP, and finding arms there."""

import getpass
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from orchestrator.errors import BadInputError

if TYPE_CHECKING:
    from orchestrator.schemas.backend import Backend, Viewer
    from orchestrator.schemas.views import ArmSummary


def connect() -> "Backend":
    from orchestrator.service.settings import InstallationSettings

    settings = InstallationSettings.load()
    if settings.url is None:
        from orchestrator.service.context import open_context
        from orchestrator.service.service import Service

        return Service(open_context(settings, actor=user_name()))

    from orchestrator.api.client import Client
    from orchestrator.urls import is_loopback

    if settings.token:
        return Client(settings.url, settings.token.get_secret_value())
    if is_loopback(settings.url) and settings.token_file.exists():
        return Client(settings.url, settings.token_file.read_text().strip())
    raise BadInputError(f"TRAINONCE_URL is set, so TRAINONCE_TOKEN must hold the token of {settings.url}.")


def connect_to_look() -> "Viewer":
    """Spares `status` and `show` the import of all that acts."""
    from orchestrator.service.settings import InstallationSettings

    if (settings := InstallationSettings.load()).url:
        return connect()
    from orchestrator.service.context import open_context
    from orchestrator.service.reports.arms import LocalViewer

    return LocalViewer(open_context(settings, actor=user_name()))


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container whose user has no name
        return f"user {os.getuid()}"


def find(backend: "Viewer", names: Sequence[str]) -> list["ArmSummary"]:
    from orchestrator.schemas.backend import every

    return list(every(lambda cursor: backend.arms(names, cursor)))


def find_one(backend: "Backend", name: str) -> "ArmSummary":
    arms = find(backend, [name])
    if len(arms) > 1:
        raise BadInputError(f"{name} means {len(arms)} arms. Name one, such as {arms[0].full_name}.")
    return arms[0]
