"""`export` of arms on other clusters, which brings their weights to this machine."""

import os
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import BadInputError, UnreachableError
from orchestrator.progress import Progress
from orchestrator.schemas.bodies import ExportBody
from orchestrator.schemas.transfers import Shipment
from orchestrator.schemas.views import Exported
from orchestrator.sdk.fleet.mirror import Mirror, ThisMachine, copy
from orchestrator.sdk.fleet.roster import Member
from orchestrator.sdk.fleet.station import PICKUP
from orchestrator.service.artifacts import export_folders, move_export, require_one_update
from trainonce.hashing import hash_json


def export(arms: dict[Member, list[str]], body: ExportBody, progress: Progress) -> list[Exported]:
    """A copy that is cut goes on where it stopped when this is run again."""
    if body.on_cluster or not any(member.remote for member in arms):
        if len(arms) > 1:
            raise BadInputError("The arms are on several clusters. With --on-cluster, export those of one at a time.")
        ((member, names),) = arms.items()
        return member.ask(lambda station: station.export(body.model_copy(update={"names": names})))
    if not os.path.isabs(body.out):
        raise BadInputError(f"out must be an absolute path, and {body.out!r} is not.")
    names = [name for each in arms.values() for name in each]
    homes = dict(zip(names, map(str, export_folders(body.out, names)), strict=True))
    pickups = {member: f"{member.grounds().root}/.trainonce/{PICKUP}/{hash_json(homes)[:16]}" for member in arms}
    try:
        ready = [
            (member, *each) for member in arms for each in _prepare(member, arms[member], pickups[member], body, homes)
        ]
        require_one_update(
            {f"{each.campaign}/{each.name}": (each.update, each.fell_back) for _, each, _ in ready}, body
        )
        mirrors = [_fetch(member, record, shipment, progress) for member, record, shipment in ready]
    except UnreachableError as error:
        raise UnreachableError(f"{error} Run this again, which goes on with what has been fetched.") from None
    finally:
        for member, pickup in pickups.items():
            with suppress(UnreachableError):
                member.ask(lambda station, pickup=pickup: station.remove_pickup(pickup), patient=False)  # type: ignore[misc]
    for mirror, (_, record, _) in zip(mirrors, ready, strict=True):
        Path(record.out).mkdir(exist_ok=True)
        move_export(mirror.folder, Path(record.out))
        mirror.remove()
    return [record for _, record, _ in ready]


def _prepare(
    member: Member, names: list[str], pickup: str, body: ExportBody, homes: dict[str, str]
) -> list[tuple[Exported, Shipment]]:
    there = body.model_copy(update={"names": names, "out": pickup})
    return member.ask(lambda station: station.export_for_pickup(there, homes))


def _fetch(member: Member, record: Exported, shipment: Shipment, progress: Progress) -> Mirror:
    mirror, what = Mirror(Path(record.out).with_name(f".{Path(record.out).name}.part")), f"Fetching {record.name}"
    member.ask(lambda station: copy(station, shipment, ThisMachine(), str(mirror.folder), what, progress))
    mirror.settle(shipment)
    return mirror
