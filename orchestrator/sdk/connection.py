"""Reaching the backend, on the database, over HTTP or over SSH, and finding and awaiting arms there."""

import getpass
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from orchestrator.errors import BadInputError, UnreachableError
from orchestrator.progress import Progress, unwatched

if TYPE_CHECKING:
    from orchestrator.api.client import Client
    from orchestrator.schemas.backend import Backend, Viewer
    from orchestrator.schemas.filters import LogQuery, Selection, UpdateQuery
    from orchestrator.schemas.views import ArmSummary, LogPiece, UpdateView
    from orchestrator.sdk.fleet.backend import Fleet
    from orchestrator.service.settings import InstallationSettings

log = logging.getLogger(__name__)
POLL_INTERVAL = FOLLOW_INTERVAL = 0.5
_LONGEST_PAUSE = 60.0
_LOOKS_AT_THE_QUEUE = (0.3, 1.5, 6.0)


def connect(cluster: str | None = None, progress: Progress = unwatched) -> "Backend":
    """`progress` is told of the files that go to and from other clusters."""
    from orchestrator.service.settings import InstallationSettings

    settings = InstallationSettings.load()
    if settings.url is None:
        if fleet := connect_to_fleet(settings, cluster):
            fleet.progress = progress
            return fleet
        from orchestrator.service.context import open_context
        from orchestrator.service.service import Service

        return Service(open_context(settings, actor=user_name()))

    if cluster or settings.cluster:
        raise BadInputError("A cluster cannot be chosen while TRAINONCE_URL is set. Unset that.")

    from orchestrator.api.client import Client
    from orchestrator.urls import is_loopback

    if settings.token:
        return Client(settings.url, settings.token.get_secret_value())
    if is_loopback(settings.url) and settings.token_file.exists():
        return Client(settings.url, settings.token_file.read_text().strip())
    raise BadInputError(f"TRAINONCE_URL is set, so TRAINONCE_TOKEN must hold the token of {settings.url}.")


def connect_to_fleet(settings: "InstallationSettings", cluster: str | None = None) -> "Fleet | None":
    """None unless some cluster is reached over SSH."""
    cluster = cluster or settings.cluster
    if settings.url or not (cluster or (settings.home / "clusters.yaml").exists()):
        return None
    from orchestrator.sdk.ssh.entries import LOCAL, read_entries

    if not (entries := read_entries(settings.home)) and cluster in (None, LOCAL):
        return None
    from orchestrator.sdk.fleet.backend import Fleet
    from orchestrator.sdk.fleet.roster import Roster

    return Fleet(Roster(settings, entries, user_name(), cluster))


def fleet_of(backend: "Backend") -> "Fleet":
    from orchestrator.sdk.fleet.backend import Fleet

    if not isinstance(backend, Fleet):
        raise BadInputError(
            "That needs clusters with `ssh` in this machine's clusters.yaml, and no TRAINONCE_URL. Add one with "
            "`trainonce cluster add NAME --ssh HOST`. Between other installations, use `handoff` and `adopt`."
        )
    return backend


def mover_of(backend: "Backend") -> "Fleet | Client":
    """A service moves arms among its own clusters."""
    from orchestrator.api.client import Client

    return backend if isinstance(backend, Client) else fleet_of(backend)


def read_log(backend: "Backend", arm: "ArmSummary", query: "LogQuery", *, follow: bool) -> Iterator["LogPiece"]:
    """To its end, or with `follow` to the arm's. Then it outlasts a cut connection, and goes on at the same byte."""
    query, pause = query.model_copy(), 0.0
    while True:
        try:
            piece = backend.logs(arm.campaign, arm.name, query)
        except UnreachableError as error:
            if not follow:
                raise
            if not pause:
                log.warning("%s Trying again.", error)
            time.sleep(pause := min(2 * pause or POLL_INTERVAL, _LONGEST_PAUSE))
            continue
        query.cursor, pause = piece.cursor, 0.0
        yield piece
        if piece.ended or not (piece.more or follow):
            return
        if not piece.more:
            time.sleep(FOLLOW_INTERVAL)


def connect_to_look() -> "Viewer":
    """Spares `status`, `show` and `results` the import of all that acts."""
    from orchestrator.service.settings import InstallationSettings

    if (settings := InstallationSettings.load()).url:
        return connect()
    if fleet := connect_to_fleet(settings):
        return fleet
    from orchestrator.service.context import open_context
    from orchestrator.service.reports.viewer import LocalViewer

    return LocalViewer(open_context(settings, actor=user_name()))


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container whose user has no name
        return f"user {os.getuid()}"


def find(backend: "Viewer", names: Sequence[str], which: "Selection | None" = None) -> list["ArmSummary"]:
    return list(find_each(backend, names, which))


def find_each(backend: "Viewer", names: Sequence[str], which: "Selection | None" = None) -> Iterator["ArmSummary"]:
    from orchestrator.schemas.paging import every

    return every(lambda cursor: backend.arms(names, cursor, which=which))


def find_to_move(backend: "Viewer", names: Sequence[str]) -> list["ArmSummary"]:
    """Those that wait come first, or each that leaves would let one of them start where it is."""
    return sorted(find(backend, names), key=lambda arm: arm.state in ("running", "stopping"))


def find_one(backend: "Backend", name: str) -> "ArmSummary":
    arms = find(backend, [name])
    if len(arms) > 1:
        raise BadInputError(f"{name} means {len(arms)} arms. Name one, such as {arms[0].full_name}.")
    return arms[0]


def updates_of(
    backend: "Backend", arms: Sequence["ArmSummary"], which: "UpdateQuery", *, with_arm: bool
) -> list["UpdateView"]:
    from orchestrator.schemas.paging import every
    from orchestrator.schemas.views import NamedUpdate

    found = []
    for arm in arms:
        for update in every(partial(backend.updates, arm.campaign, arm.name, which)):
            found.append(NamedUpdate(**vars(update), arm=arm.full_name) if with_arm else update)
    return found


def await_the_end(
    backend: "Backend", names: Sequence[str], timeout: float, show: Callable[["ArmSummary"], None] = lambda _: None
) -> list["ArmSummary"]:
    """Return the arms as they are then, or when the time has run out."""
    deadline = time.monotonic() + timeout
    while True:
        arms = find(backend, names)
        for arm in arms:
            show(arm)
        if all(arm.has_ended for arm in arms) or time.monotonic() >= deadline:
            break
        time.sleep(min(POLL_INTERVAL, max(0.0, deadline - time.monotonic())))
    # An arm ends a moment before its last job leaves the queue, and scripts go on to use those GPUs.
    for pause in _LOOKS_AT_THE_QUEUE:
        if not any(arm.active for arm in arms) or time.monotonic() >= deadline:
            break
        time.sleep(pause)
        backend.tick(names)
        arms = find(backend, names)
    # One arm's last job may have set another going meanwhile.
    again = not all(arm.has_ended for arm in arms) and time.monotonic() < deadline
    return await_the_end(backend, names, deadline - time.monotonic(), show) if again else arms
