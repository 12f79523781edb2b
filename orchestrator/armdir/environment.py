"""The record of the environment that an arm was submitted in. It holds secrets, so only its name goes anywhere else.

ROOT/.trainonce/environments/ID.json    which the nodes are sure to see
HOME/environments/ID.json               which no purge of scratch takes
"""

import os
import secrets
import subprocess
from collections.abc import Iterable
from pathlib import Path

from orchestrator.armdir.folders import make_store
from orchestrator.model.environment import Environment, worth_recording
from orchestrator.model.history import History
from orchestrator.model.paths import shared_folder
from orchestrator.model.reasons import Reason
from trainonce.errors import DamagedRecordError, TrainonceError
from trainonce.storage import Storage

_KIND = "environments"


class EnvironmentGoneError(TrainonceError):
    """No job may be queued: it would run with other variables, and nobody would know."""


def todays_environment() -> Environment:
    # os.umask() tells only by changing it, under the other threads' hands.
    umask = subprocess.run(["/bin/sh", "-c", "umask"], capture_output=True, check=True).stdout
    return Environment(worth_recording(os.environ), int(umask, 8))


def record_environment(environment: Environment, roots: Iterable[Path], home: Path) -> str:
    """Return its name. That is random, as a digest would let others try out guesses at a password."""
    name, storage = secrets.token_hex(16), Storage()
    spare = home / _KIND / f"{name}.json"
    storage.make_folder(spare.parent)
    for root in set(roots):  # by a link, so a root that has none is refused before any arm is on record
        storage.create(make_store(root, _KIND) / spare.name, vars(environment), private=True)
    storage.replace(spare, vars(environment), private=True)
    return name


def recorded_environment(history: History) -> Environment | None:
    """None for an arm of the first release, or a rehearsal: their jobs get that of whoever queues them."""
    site = history.site
    if site.recorded is None:
        return None
    paths = [shared_folder(Path(history.spec.root), _KIND, site.recorded).with_suffix(".json")]
    paths += [site.spares / _KIND / paths[0].name] if site.spares else []
    for path in paths:
        try:
            record = Storage().read(path)
        except DamagedRecordError:
            continue
        match record:
            case {"variables": dict(variables), "umask": int(umask)}:
                return Environment(variables, umask)
    raise EnvironmentGoneError(Reason.ENVIRONMENT_GONE.words(paths=" and ".join(map(str, paths))))
