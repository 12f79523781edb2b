"""What kind of file system a path is on."""

import os
from pathlib import Path

import psutil

_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "apfs", "hfs")


def file_system(path: Path) -> str:
    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"


def is_local(path: Path) -> bool:
    """Any that is not known to be may be shared between hosts."""
    return file_system(path) in _LOCAL
