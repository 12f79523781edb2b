"""Hashes the checkpoint and the inputs on every node, while the set-up and the script's imports run.

It only says whether all is as it was sealed and submitted. If not, the job starts again with the slow checks, which
find out what is wrong.
"""

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from trainonce.channel import Channel, ChannelClosedError
from trainonce.hashing import Hasher, hash_file, usable_cores

Check = Callable[[Hasher], bool]
_ON_OTHER_NODES = 4  # threads on each


class Verification:
    def __init__(self, checks: Sequence[Check], inputs: int = 0) -> None:
        """The first checks are those of so many `inputs`."""
        self.inputs_passed = not (checks and inputs)
        self._inputs = inputs
        self.passed: bool | None = None if checks else True
        self._checks = checks
        self._over = threading.Event()
        self._files: queue.PriorityQueue[tuple[bool, int, int, Path, Future[str]]] = queue.PriorityQueue()

    def start(self, wake: Callable[[], None]) -> None:
        """`wake` is called once `passed` is known."""
        if self.passed:
            self.stop()
        else:
            threading.Thread(target=self._run, args=(wake,), name="verify", daemon=True).start()
            for _ in range(max(2, usable_cores())):
                threading.Thread(target=self._work, args=(hash_file,), name="hash", daemon=True).start()

    def stop(self) -> None:
        self._over.set()

    def serve(self, channel: Channel) -> None:
        """Another node offers to hash. What it fails at is left to the others."""
        with suppress(ChannelClosedError):
            self._work(lambda path: str(channel.ask({"path": str(path)})["sha256"]))

    def _run(self, wake: Callable[[], None]) -> None:
        try:
            with ThreadPoolExecutor(len(self._checks)) as pool:
                hashers = (partial(self._hash, later=n >= self._inputs) for n in range(len(self._checks)))
                results = pool.map(lambda check, hasher: check(hasher), self._checks, hashers)
                self.inputs_passed = all(itertools.islice(results, self._inputs))
                wake()
                self.passed = self.inputs_passed and all(results)
        except Exception:  # the slow checks will meet it too, and know what it means
            self.passed = False
        self.stop()
        wake()

    def _hash(self, paths: Sequence[Path], *, later: bool) -> list[str]:
        futures = [Future[str]() for _ in paths]
        for path, future in zip(paths, futures, strict=True):
            self._files.put((later, -path.stat().st_size, id(future), path, future))
        for future in futures:
            while not wait([future], 0.2).done:
                if self._over.is_set():
                    raise InterruptedError
        return [future.result() for future in futures]

    def _work(self, digest_of: Callable[[Path], str]) -> None:
        while not self._over.is_set():
            try:
                *_, path, future = item = self._files.get(timeout=0.2)
            except queue.Empty:
                continue
            try:
                future.set_result(digest_of(path))
            except ChannelClosedError:
                self._files.put(item)
                raise
            except Exception as error:
                future.set_exception(error)


def offer_to_hash(address: str) -> None:
    """On a node other than the supervisor's."""

    def work() -> None:
        with suppress(ChannelClosedError):
            channel = Channel.connect(address, "hasher")
            with closing(channel), suppress(OSError):
                while True:
                    channel.send({"sha256": hash_file(Path(channel.receive()["path"]))})

    for _ in range(min(_ON_OTHER_NODES, usable_cores())):
        threading.Thread(target=work, daemon=True).start()
