"""Checks of the root and of the database's place."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from orchestrator.armdir.folders import nearest_existing
from orchestrator.doctor.findings import Finding, ok, problem, warning
from orchestrator.model.fields import format_size

_SHARED = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "panfs",
    "weka",
    "gluster",
    "afs",
    "dvs",
    "pvfs",
    "sshfs",
    "daos",
)
_TOO_LITTLE, _LITTLE = 10**8, 50 * 10**9


def file_system(path: Path) -> str:
    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"


def is_shared(kind: str) -> bool:
    return kind.removeprefix("fuse.").startswith(_SHARED)


def check_root(root: Path, *, for_nodes: bool) -> Iterator[Finding]:
    existing = nearest_existing(root)
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        yield problem("root", f"{existing} cannot be written to: {error.strerror}.", "Set `root` to a folder of yours.")
        return
    kind, free = file_system(existing), shutil.disk_usage(existing).free
    if for_nodes and not is_shared(kind):
        yield warning(
            "root",
            f"{root} is on {kind}, which is usually a disk of this host alone.",
            "Set `root` to shared storage, or see whether the nodes have it with --probe.",
        )
    else:
        yield ok("root", f"{root} is on {kind}.")
    said = f"{format_size(free)} are free below {root}, not counting any quota."
    fix = (
        "Free some, or set another `root`. An arm holds three checkpoints at a time, "
        "of about 16 bytes for each parameter."
    )
    yield ok("space", said) if free >= _LITTLE else (warning if free >= _TOO_LITTLE else problem)("space", said, fix)


def check_database(url: str) -> Finding:
    if not url.startswith("sqlite:///"):
        return ok("database", "It is PostgreSQL.")
    path = Path(url.removeprefix("sqlite:///"))
    if not is_shared(kind := file_system(path)):
        return ok("database", f"SQLite, at {path}, is on {kind}.")
    return warning(
        "database",
        f"SQLite, at {path}, is on a network file system ({kind}), whose locks may not hold between hosts.",
        "Run trainonce on one login node only, or set TRAINONCE_DATABASE_URL to PostgreSQL. Jobs never open it.",
    )
