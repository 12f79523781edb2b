"""`run.write()`: writes a state and hashes it in one pass, at once or in the background from host buffers."""

from __future__ import annotations

import atexit
import io
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainonce.errors import TrainonceError
from trainonce.saving import digests
from trainonce.saving.digests import RunningDigest, SealedFile
from trainonce.saving.seal import Files
from trainonce.storage import PATIENCE, patiently

_SPARE = 0.1  # of the free memory


class NoSnapshotError(Exception):
    """The state must be written at once. The message says why."""


class Buffers:
    """Holds a copy of a state, so that it can be written while training goes on. They are used again.

    It is pickled as torch.save would, with the tensors' storages and NumPy's arrays kept apart. So views stay views,
    and what two objects share stays shared.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[Any]] = {}  # by size
        self._taken: list[Any] = []

    def recycle(self) -> None:
        """For when the last save has been written. What that one did not need is given back."""
        self._free = {}
        for buffer in self._taken:
            self._free.setdefault(buffer.nbytes(), []).append(buffer)
        self._taken = []

    def snapshot(self, state: Any, least: int = 0) -> Callable[[], Any] | None:
        """Returns what gives the state as it is now, unless its tensors have fewer bytes than `least`."""
        pickler = _Pickler()
        try:
            pickler.dump(state)
        except Exception as error:
            raise NoSnapshotError(f"The state cannot be copied by pickling ({error})") from None
        if sum(storage.nbytes() for storage in pickler.storages.values()) < least:
            return None
        self._check_room(pickler)
        arrays = [bytearray(array.raw()) for array in pickler.arrays]
        storages = {
            key: self._take(each).copy_(each, non_blocking=_on_cuda(each)) for key, each in pickler.storages.items()
        }
        for device in {each.device for each in pickler.storages.values() if _on_cuda(each)}:
            sys.modules["torch"].cuda.synchronize(device)  # with no argument, it waits for the current one alone
        pickler.file.seek(0)
        return _Unpickler(pickler.file, arrays, storages).load

    def _check_room(self, pickler: _Pickler) -> None:
        spare = {size: len(buffers) for size, buffers in self._free.items()}
        needed = sum(array.raw().nbytes for array in pickler.arrays)
        for storage in pickler.storages.values():
            size = storage.nbytes()
            spare[size] = spare.get(size, 0) - 1
            if size and spare[size] < 0:  # torch rounds a pinned buffer up to a power of two
                needed += 1 << (size - 1).bit_length() if _on_cuda(storage) else size
        # The node's other ranks are asking at this same moment.
        if needed and needed * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > free_memory() * (1 - _SPARE):
            raise NoSnapshotError("There is no memory for a copy of the state")

    def _take(self, like: Any) -> Any:
        torch, size = sys.modules["torch"], like.nbytes()
        if spare := self._free.get(size):
            self._taken.append(spare.pop())
        else:
            pinned = _on_cuda(like)
            self._taken.append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned).untyped_storage())
        return self._taken[-1]


def _on_cuda(storage: Any) -> bool:
    return bool(storage.device.type == "cuda")


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.arrays: list[pickle.PickleBuffer] = []
        self.storages: dict[int, Any] = {}
        torch = sys.modules.get("torch")
        self._kinds = (torch.storage.TypedStorage, torch.UntypedStorage) if torch else ()
        super().__init__(self.file, protocol=5, buffer_callback=self.arrays.append)

    def persistent_id(self, value: Any) -> tuple[int, Any] | None:
        if not isinstance(value, self._kinds):
            return None
        typed: Any = value
        storage = getattr(typed, "_untyped_storage", typed)
        self.storages.setdefault(storage._cdata, storage)
        return storage._cdata, None if storage is typed else typed.dtype


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, arrays: list[bytearray], storages: dict[int, Any]) -> None:
        super().__init__(file, buffers=arrays)
        self._storages = storages

    def persistent_load(self, name: tuple[int, Any]) -> Any:
        torch, (key, dtype) = sys.modules["torch"], name
        return torch.storage.TypedStorage(wrap_storage=self._storages[key], dtype=dtype or torch.uint8, _internal=True)


def free_memory(root: Path = Path("/")) -> float:
    """Bytes, by the host and by every control group that this process is in: Slurm limits a job through one."""
    free = []
    with suppress(OSError):
        free.append(_field(root / "proc/meminfo", "MemAvailable:") * 1024)
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            top = Path(root, "sys/fs/cgroup", "memory" if "memory" in controllers else "")
            for group in (Path(path), *Path(path).parents) if controllers in ("", "memory") else ():
                free += _left_in(top / str(group).lstrip("/"))
    return min(free, default=0)


def _left_in(group: Path) -> list[int]:
    """The page cache does not count, as it gives way. Shared memory does, and pinned buffers are booked as that."""
    for limit, *used in (("memory.max", "anon", "shmem"), ("memory.limit_in_bytes", "total_rss", "total_shmem")):
        with suppress(OSError, ValueError):
            return [int((group / limit).read_text()) - sum(_field(group / "memory.stat", name) for name in used)]
    return []


def _field(path: Path, name: str) -> int:
    return next((int(words[1]) for words in map(str.split, path.read_text().splitlines()) if words[0] == name), 0)


Dump = Callable[[Any, Any], object]  # of a state and a binary file
_BLOCK = 1 << 22  # small enough to be hashed and written from the processor's cache


class Save:
    """One rank's part of one checkpoint."""

    def __init__(self, folder: Path, buffers: Buffers | None) -> None:
        self.folder = folder
        self.why_at_once: str | None = None  # if it was to be in the background
        self._buffers = buffers
        self._waiting: list[tuple[str, Callable[[], Any], Dump]] = []
        self._written: dict[str, tuple[SealedFile, int]] = {}  # with the time of each

    @property
    def files(self) -> Files:
        """Those that are still as they were written."""
        now = {name: path.stat() for name in self._written if (path := self.folder / name).exists()}
        return {
            name: file
            for name, (file, time) in self._written.items()
            if name in now and (now[name].st_size, now[name].st_mtime_ns) == (file["size"], time)
        }

    def write(self, path: Path, state: Any, dump: Dump) -> None:
        if self.folder not in path.parents or ".." in path.parts:
            raise TrainonceError(f"run.write() takes a path inside the folder that run.saving() gave, and not {path}.")
        name = path.relative_to(self.folder).as_posix()
        self._waiting = [each for each in self._waiting if each[0] != name]
        if self._buffers:
            try:
                if copied := self._buffers.snapshot(state):
                    self._waiting.append((name, copied, dump))
                    return
            except NoSnapshotError as error:
                self.why_at_once = str(error)
        patiently(partial(self._write, name, state, dump), PATIENCE)

    def flush(self) -> None:
        while self._waiting:
            name, copied, dump = self._waiting.pop(0)
            patiently(partial(self._write, name, copied(), dump), PATIENCE)

    def _write(self, name: str, state: Any, dump: Dump) -> None:
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            dump(state, hashing := _HashingFile(file))
            file.flush()
            os.fsync(file.fileno())
        earlier = path.stat().st_mtime - 2
        os.utime(path, (earlier, earlier))  # so that a change within the same tick of the clock shows too
        self._written[name] = hashing.digest.file, path.stat().st_mtime_ns


class _HashingFile(io.RawIOBase):
    """It cannot seek, so what is hashed is what the file holds."""

    def __init__(self, file: Any) -> None:
        self.digest = RunningDigest(digests.PIECE_SIZE)
        self._file = file

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def write(self, data: Any) -> int:
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else view
        for start in range(0, view.nbytes, _BLOCK):
            self.digest.update(view[start : start + _BLOCK])
            self._file.write(view[start : start + _BLOCK])
        return view.nbytes


class Flight:
    """Work that goes on beside training, one piece after the other. The process outlives it, and fails if it does."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._process = os.getpid()
        atexit.register(self._at_exit)

    def start(self, work: Callable[[], None]) -> None:
        def guarded(earlier: threading.Thread | None) -> None:
            try:
                if earlier:
                    earlier.join()
                if self._error is None:
                    work()
            except BaseException as error:
                self._error = error

        self._thread = threading.Thread(target=guarded, args=(self._thread,), name="trainonce-save", daemon=False)
        self._thread.start()

    def check(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()

    def _at_exit(self) -> None:
        if self._error is not None and os.getpid() == self._process:
            traceback.print_exception(self._error)
            sys.stdout.flush()
            os._exit(1)
