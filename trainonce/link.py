"""One rank's calls to whoever runs the chunk. `attach()` and the hooks both speak through it."""

from __future__ import annotations

import hashlib
import json
import math
import os
import random
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from trainonce import protocol, versions
from trainonce.channel import ADDRESS_VARIABLE, Channel
from trainonce.errors import ContractError, TrainonceError
from trainonce.patches import stacks
from trainonce.protocol import Fitted, Located, Metrics, Staged, Verdict, call
from trainonce.saving.kept import read_note
from trainonce.saving.seal import Files, contents
from trainonce.storage import PATIENCE, patiently, sync

REHEARSAL_VARIABLE = "TRAINONCE_REHEARSAL"


class Standing:
    """How far this process's training is, where a hook or the observer knows."""

    update: int | None = None
    resumed_from = 0


progress = Standing()


class Link:
    def __init__(self, channel: Channel, rank: int, world_size: int, node: int, any_world_size: bool = False) -> None:
        self.rank = rank
        self.world_size = world_size
        self._channel = channel
        self._rehearsal = REHEARSAL_VARIABLE in os.environ
        attach = protocol.Attach(rank, world_size, node, versions.loaded(), any_world_size)
        reply = protocol.Attached(**call(channel, attach))
        self.checkpoint = Path(reply.checkpoint) if reply.checkpoint else None
        if self.checkpoint and (note := read_note(self.checkpoint)):  # as of a run from elsewhere
            self.checkpoint /= note.primary
        self.resumed_from = reply.update
        self.turns = reply.turns
        self.saved_by = reply.saved_by
        self.may_change = reply.written_for is not None
        self.written_for = reply.written_for or world_size
        self.output = Path(reply.output)
        self.begun = reply.later  # the arm's one training loop has, here or in an earlier process

    def declare(self, terms: dict[str, Any]) -> None:
        call(self._channel, protocol.Declare(self.rank, terms))

    def fit(self, micro: int, accumulation: int, reader: str | None, *, uneven: bool) -> Fitted:
        return Fitted(**call(self._channel, protocol.Fit(self.rank, micro, accumulation, reader, uneven)))

    def compared(self, what: str, terms: dict[str, Any]) -> None:
        call(self._channel, protocol.Compared(self.rank, what, terms))

    def warn(self, message: str, *, warning: bool = True) -> None:
        call(self._channel, protocol.Warn(self.rank, message, warning))

    def refuse(self, reason: str) -> NoReturn:
        """Fail the arm at once. The answer is a ContractError."""
        call(self._channel, protocol.Refuse(self.rank, reason))
        raise ContractError(reason)

    def begin(self, total: int | None, block: int = 1) -> bool:
        """Return whether there is nothing left to train. Saves and planned stops wait for the end of a `block`."""
        self.begun = True
        progress.update = progress.resumed_from = self.resumed_from
        return Verdict(**call(self._channel, protocol.Begin(self.rank, total, block, versions.loaded()))).last

    def decide(self, update: int, metrics: Metrics, *, saved: bool = False, planned: bool = False) -> Verdict:
        progress.update = update
        if self._rehearsal:
            call(self._channel, protocol.ReportRandomness(self.rank, update, _fingerprints()))
        return Verdict(**call(self._channel, protocol.Decide(self.rank, update, metrics, saved, planned)))

    def report(self, update: int, metrics: Metrics) -> None:
        call(self._channel, protocol.ReportMetrics(self.rank, update, metrics))

    def conclude(self) -> None:
        call(self._channel, protocol.Conclude(self.rank))

    def replan(self, total: int | None) -> None:
        call(self._channel, protocol.Replan(self.rank, total))

    def start_over(self, terms: list[str]) -> None:
        call(self._channel, protocol.StartOver(self.rank, terms))

    def later_update(self) -> None:
        call(self._channel, protocol.LaterUpdate(self.rank))

    def rotate(self, limit: int | None) -> None:
        call(self._channel, protocol.Rotate(self.rank, limit))

    def locate(self, folder: str) -> Located:
        return Located(**call(self._channel, protocol.Locate(self.rank, folder)))

    def stage(self, update: int, *, background: bool) -> Staged:
        return Staged(**call(self._channel, protocol.StageSave(self.rank, update, background)))

    def commit(
        self,
        update: int,
        folder: Path,
        began: float,
        *,
        asked: bool,
        in_place: bool = False,
        known: Files | None = None,
        stall: float | None = None,
    ) -> None:
        """With every other rank, have a save sealed. Raises SystemExit if it ends the chunk.

        `asked` says that the script would not have saved by itself. `known` are files that need no hashing.
        With `stall`, the time that training waited, it has gone on meanwhile.
        """
        channel = self._channel if stall is None else self._channel.another("rank")
        try:
            lister = protocol.Lister(**call(channel, protocol.FilesWritten(self.rank, update, _peak_gpu_memory())))
            files = patiently(lambda: contents(folder) if lister.list and folder.is_dir() else [], PATIENCE)
            for name in files:
                sync(folder / name)
            place, seconds = str(folder.absolute()) if in_place else None, time.monotonic() - began
            synced = protocol.FilesSynced(self.rank, update, files, known or {}, seconds, stall, place, asked)
            reply = protocol.Committed(**call(channel, synced))
        finally:
            if stall is not None:
                channel.close()
        if reply.exit:
            raise SystemExit(0)


_link: Link | None = None


def connect(
    rank: int, world_size: int, output: Path = Path(), every: int | None = None, *, any_world_size: bool = False
) -> Link:
    """A process has one link, whoever asks first. `output` and `every` count only outside a managed job."""
    global _link
    if _link is None:
        if not 0 <= rank < world_size:
            raise TrainonceError(f"Rank {rank} does not fit a world size of {world_size}. Check RANK and WORLD_SIZE.")
        if address := os.environ.get(ADDRESS_VARIABLE):
            stacks.offer()
            channel = Channel.connect(address, "rank")
        else:
            from trainonce.chunk import standalone

            channel = standalone.connect(output.absolute(), rank, world_size, every, any_world_size=any_world_size)
        node = int(os.environ.get("TRAINONCE_NODE_RANK") or os.environ.get("GROUP_RANK") or 0)
        _link = Link(channel, rank, world_size, node, any_world_size)
    return _link


def is_connected() -> bool:
    return _link is not None


def to_wire(number: float) -> float | str:
    """JSON has no NaN or infinity, so those travel as the words that JavaScript uses for them."""
    return number if math.isfinite(number) else json.dumps(number)


def _peak_gpu_memory() -> int:
    """On the fullest GPU. The current one would not do: in a save's own thread, that is always the first."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not (cuda and cuda.is_initialized()):
        return 0
    return max((int(cuda.max_memory_reserved(device)) for device in range(cuda.device_count())), default=0)


def _fingerprints() -> dict[str, str]:
    """Of the global random generators. In a rehearsal they tell which one a resume has lost."""
    states: dict[str, object] = {"Python's": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        _, key, *rest = numpy.get_state()
        states["NumPy's"] = (key.tolist(), rest)
    if torch := sys.modules.get("torch"):
        states["torch's"] = torch.get_rng_state().tolist()
        if torch.cuda.is_initialized():
            states["CUDA's"] = torch.cuda.get_rng_state().tolist()
    return {name: hashlib.sha256(repr(state).encode()).hexdigest()[:12] for name, state in states.items()}
