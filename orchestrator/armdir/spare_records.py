"""A second copy of an arm's records, in the home, where nothing is purged. Unlike the database, a job can use it.

Each arm has a folder, mostly of one file. Whoever looks after the chain writes a new file with all that they know,
and only then removes those that they have read. So two who write at once lose nothing, and need no lock.
"""

import os
import secrets
from collections import ChainMap
from contextlib import suppress
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import listed
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.records import Site
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json
from trainonce.storage import PASSING, Record, Storage


def spare_of(history: History) -> Path | None:
    """An arm that comes back in a bundle gets a new one, as its records may differ from those that it left."""
    adopted = history.last_adoption and history.last_adoption.time
    return spare_named(
        hash_json([history.arm.id, str(history.spec.directory), adopted])[:32], history.spec, history.site
    )


def spare_named(name: str, spec: ArmSpec, site: Site) -> Path | None:
    if site.spares is None or site.uid != os.getuid() or spec.outline or spec.rehearse_until:
        return None
    return site.spares / "records" / name


def keep(directory: ArmDirectory, spare: Path) -> None:
    """Nothing waits for it: a node may have the home read-only, or not at all."""
    storage, read = directory.storage.impatient(), dict(directory.records)
    with suppress(OSError):
        files = _read(storage, spare)
        kept = dict(ChainMap(*files.values()))
        if read.keys() - kept.keys() and storage.exists(spare.parents[1]):
            storage.make_folder(spare)
            storage.replace(spare / f"{secrets.token_hex(8)}.json", {"records": kept | read}, private=True)
            for path in files:
                storage.remove(path)


def restore(directory: ArmDirectory, spare: Path) -> list[str]:
    """Return the names of those that were gone. An error that may pass is raised."""
    kept = ChainMap(*_read(directory.storage.impatient(), spare).values())
    return directory.restore({name: kept[name] for name in kept if name not in directory.records})


def describe_restored(names: list[str]) -> str:
    return f"Records were gone, as after a purge, and have been put back: {listed(sorted(names))}."


def _read(storage: Storage, spare: Path) -> dict[Path, dict[str, Record]]:
    files = {}
    try:
        for path in (spare / name for name in storage.names(spare)):
            with suppress(TrainonceError):
                if found := storage.read(path):
                    files[path] = found["records"]
    except OSError as error:
        if error.errno in PASSING:
            raise
    return files
