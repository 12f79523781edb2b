"""Hashes the checkpoint and the inputs on every node, while the set-up and the script's imports run.

It only says whether all is as it was sealed and submitted. If not, the job starts again with the slow checks, which
find out what is wrong.
"""

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from trainonce.channel import Channel, ChannelClosedError
from trainonce.pieces import FilePiece, PieceHasher, hash_piece, usable_cores

Check = Callable[[PieceHasher], bool]
_ON_OTHER_NODES = 4  # threads on each


class _Batch:
    """The pieces of one check. A large checkpoint has too many for each to have a future."""

    def __init__(self, pieces: Sequence[FilePiece]) -> None:
        self.pieces = pieces
        self.digests: dict[int, str] = {}
        self.error: Exception | None = None
        self.settled = threading.Event()

    def work_on(self, index: int, digest_of: Callable[[FilePiece], str]) -> None:
        try:
            self.digests[index] = digest_of(self.pieces[index])
        except ChannelClosedError:
            raise
        except Exception as error:
            self.error = error
        if self.error or len(self.digests) == len(self.pieces):
            self.settled.set()


class Verification:
    def __init__(self, checks: Sequence[Check], inputs: int = 0) -> None:
        """The first checks are those of so many `inputs`."""
        self.inputs_passed = not (checks and inputs)
        self._inputs = inputs
        self.passed: bool | None = None if checks else True
        self._checks = checks
        self._over = threading.Event()
        self._pieces: queue.PriorityQueue[tuple[bool, int, int, int, _Batch]] = queue.PriorityQueue()

    def start(self, wake: Callable[[], None]) -> None:
        """`wake` is called once `passed` is known."""
        if self.passed:
            self.stop()
        else:
            threading.Thread(target=self._run, args=(wake,), name="verify", daemon=True).start()
            for _ in range(max(2, usable_cores())):
                threading.Thread(target=self._work, args=(hash_piece,), name="hash", daemon=True).start()

    def stop(self) -> None:
        self._over.set()

    def serve(self, channel: Channel) -> None:
        """Another node offers to hash. What it fails at is left to the others."""
        with suppress(ChannelClosedError):
            self._work(lambda piece: str(channel.ask({**piece._asdict(), "path": str(piece.path)})["sha256"]))

    def _run(self, wake: Callable[[], None]) -> None:
        try:
            with ThreadPoolExecutor(len(self._checks)) as pool:
                hashers = (partial(self._hash, later=n >= self._inputs) for n in range(len(self._checks)))
                results = pool.map(lambda check, hasher: check(hasher), self._checks, hashers)
                self.inputs_passed = all(itertools.islice(results, self._inputs))
                wake()
                self.passed = self.inputs_passed and all(results)
        except Exception:  # the slow checks will meet it too, and know what it means
            self.passed = None if self._over.is_set() else False  # a job that is stopping has no use for those
        self.stop()
        wake()

    def _hash(self, pieces: Sequence[FilePiece], *, later: bool) -> list[str]:
        batch = _Batch(pieces)
        key = id(batch)
        for index, piece in enumerate(pieces):
            self._pieces.put((later, -piece.size(), key, index, batch))
        while pieces and not batch.settled.wait(0.2):
            if self._over.is_set():
                raise InterruptedError
        if batch.error:
            raise batch.error
        return [batch.digests[index] for index in range(len(pieces))]

    def _work(self, digest_of: Callable[[FilePiece], str]) -> None:
        while not self._over.is_set():
            try:
                *_, index, batch = item = self._pieces.get(timeout=0.2)
            except queue.Empty:
                continue
            try:
                batch.work_on(index, digest_of)
            except ChannelClosedError:
                self._pieces.put(item)
                raise


def offer_to_hash(address: str) -> None:
    """On a node other than the supervisor's."""

    def work() -> None:
        with suppress(ChannelClosedError):
            channel = Channel.connect(address, "hasher")
            with closing(channel), suppress(OSError):
                while True:
                    asked = channel.receive()
                    channel.send({"sha256": hash_piece(FilePiece(Path(asked["path"]), asked["start"], asked["limit"]))})

    for _ in range(min(_ON_OTHER_NODES, usable_cores())):
        threading.Thread(target=work, daemon=True).start()
