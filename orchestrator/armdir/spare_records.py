"""A second copy of an arm's records, in the home, where nothing is purged. Unlike the database, a job can use it.

It is one file for each arm. Whoever looks after the chain adds what they have read, so a lost write is made good by
the next. Records never change, so an old copy only has fewer.
"""

import os
from contextlib import suppress
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import listed
from orchestrator.model.history import History
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json
from trainonce.storage import Record, Storage


def spare_of(history: History) -> Path | None:
    """An arm that comes back in a bundle gets a new one, as its records may differ from those that it left."""
    site, spec = history.site, history.spec
    if site.spares is None or site.uid != os.getuid() or spec.outline or spec.rehearse_until:
        return None
    name = hash_json([history.arm.id, str(spec.directory), history.last_adoption and history.last_adoption.time])
    return site.spares / "records" / f"{name[:32]}.json"


def keep(directory: ArmDirectory, spare: Path) -> None:
    """Nothing waits for it: a node may have the home read-only, or not at all."""
    storage = directory.storage.impatient()
    kept, read = _read(storage, spare), dict(directory.records)
    with suppress(OSError):
        if read.keys() - kept.keys() and storage.exists(spare.parents[1]):
            storage.make_folder(spare.parent)
            storage.replace(spare, {"records": kept | read}, private=True)


def restore(directory: ArmDirectory, spare: Path) -> list[str]:
    """Return the names of those that were gone."""
    kept = _read(directory.storage.impatient(), spare)
    return directory.restore({name: kept[name] for name in kept if name not in directory.records})


def describe_restored(names: list[str]) -> str:
    return f"Records were gone, as after a purge, and have been put back: {listed(sorted(names))}."


def _read(storage: Storage, spare: Path) -> dict[str, Record]:
    with suppress(OSError, TrainonceError):
        return dict((storage.read(spare) or {}).get("records", {}))
    return {}
