"""Makes the extensions that torch compiles on demand, such as DeepSpeed's operators, safe on a cluster.

torch keeps them in one cache, though they are built with -march=native, and guards a build with a lock file that a
killed job leaves behind, for which every later job would wait for ever.
"""

from __future__ import annotations

import hashlib
import os
import platform
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

BEAT, STALE = 2.0, 60.0  # seconds


def cpu_kind() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    return hashlib.sha256(f"{platform.machine()} {features}".encode()).hexdigest()[:12]


def patch(cpp_extension: Any) -> None:
    """Both names are private to torch. Where one is gone, torch's own way stays."""
    usual = getattr(cpp_extension, "_get_build_directory", None)
    if usual is None or not hasattr(cpp_extension, "FileBaton"):
        return

    def build_directory(name: str, *arguments: Any, **options: Any) -> str:
        return str(usual(os.path.join(f"cpu-{cpu_kind()}", name), *arguments, **options))

    cpp_extension._get_build_directory = build_directory
    cpp_extension.FileBaton = Baton


class Baton:
    """A lock whose holder keeps changing it. One that stands still is taken over."""

    def __init__(self, path: str, *_: Any, **__: Any) -> None:
        self._path = Path(path)
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)

    def try_acquire(self) -> bool:
        """False only once another process has finished the build."""
        if not (_create(self._path) or self._outwait()):
            return False
        self._beating.start()
        return True

    def wait(self) -> None:
        """`try_acquire` has waited."""

    def release(self) -> None:
        self._released.set()
        self._beating.join()
        for path in (self._path, *self._path.parent.glob(f"{self._path.name}.taken-*")):
            path.unlink(missing_ok=True)

    def _outwait(self) -> bool:
        seen, since, tries = None, time.monotonic(), 0
        while True:
            try:
                now = self._path.read_bytes()
            except FileNotFoundError:
                return False
            if now != seen:
                seen, since, tries = now, time.monotonic(), 0
            elif time.monotonic() - since > STALE:
                # Of all who wait, one gets this. If that one dies before its first beat, the next try has a new name.
                if _create(self._path.with_suffix(f".taken-{hashlib.sha256(now).hexdigest()[:12]}-{tries}")):
                    return True
                since, tries = time.monotonic(), tries + 1
            time.sleep(0.1)

    def _beat(self) -> None:
        while True:
            with suppress(OSError):
                self._path.write_text(uuid.uuid4().hex)
            if self._released.wait(BEAT):
                return


def _create(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
