"""Twins on other clusters, for a caller that knows some.

Each side announces what it is about to record before it asks the others, and answers from its announcements before
its database. So of two that submit the same at once, at least one hears of the other.
"""

import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

from orchestrator.errors import ConflictError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.records import State
from orchestrator.schemas.transfers import Aspirant
from orchestrator.service.context import Context
from orchestrator.service.submit.admission import twin_conflict
from orchestrator.store.tables import IdentityRow
from trainonce.storage import Storage

_UNKNOWN = "whatever a cluster that could not be asked may have"
_LONGEST = 900.0  # seconds, for which the announcement of a process on another host counts


@contextmanager
def announced(
    context: Context, specs: Sequence[ArmSpec], duplicate: str | None, *, dry_run: bool = False
) -> Iterator[dict[str, str]]:
    """Yields the twins that `duplicate` excuses, by the arm's full name. Record the arms within the block."""
    if context.ask_elsewhere is None or not specs:
        yield {}
        return
    aspirants = [Aspirant(name=each.full_name, digest=each.digest, code_digest=each.code_digest) for each in specs]
    (folder := _folder(context)).mkdir(exist_ok=True)
    path, who = folder / f"{secrets.token_hex(8)}.json", {"host": socket.gethostname(), "pid": os.getpid()}
    try:
        if not dry_run:
            Storage().replace(path, {**who, "time": context.clock.now(), "arms": [*map(dict, aspirants)]})
        said = context.ask_elsewhere(aspirants)
        refusals = [
            str(twin_conflict(each, said.twins[each.full_name])) for each in specs if each.full_name in said.twins
        ]
        if said.unasked and not refusals:
            refusals = [
                *said.unasked,
                f"{'It' if not said.unasked[1:] else 'They'} may have the same experiment already. Try again when "
                "that is mended. To go ahead all the same, say why with --duplicate REASON. `trainonce cluster remove` "
                "forgets a cluster.",
            ]
        if refusals and not duplicate:
            raise ConflictError("\n".join([*refusals, "Nothing was recorded or queued."]))
        yield {**({each.name: _UNKNOWN for each in aspirants} if said.unasked else {}), **said.twins}
    finally:
        path.unlink(missing_ok=True)


def twins(context: Context, aspirants: Sequence[Aspirant]) -> dict[str, str]:
    """What this installation has of the same science and code, by the aspirant's name."""
    coming = {(each["digest"], each["code_digest"]): each["name"] for each in _announcements(context)}
    found = {}
    with context.database.read() as session:
        for each in aspirants:
            identity = each.digest, each.code_digest
            if owner := session.get(IdentityRow, identity):
                if not (owner.arm.full_name == each.name and owner.arm.state == State.HANDED_OFF):  # it has moved
                    found[each.name] = owner.arm.full_name
            elif identity in coming:
                found[each.name] = f"{coming[identity]}, which is being submitted just now"
    return found


def _announcements(context: Context) -> Iterator[dict[str, str]]:
    for path in sorted(_folder(context).glob("[0-9a-f]*.json")):
        if record := Storage().read(path):
            dead = record["host"] == socket.gethostname() and not psutil.pid_exists(record["pid"])
            if dead or context.clock.now() - record["time"] > _LONGEST:
                path.unlink(missing_ok=True)
            else:
                yield from record["arms"]


def _folder(context: Context) -> Path:
    return context.settings.make_home() / "announced"
