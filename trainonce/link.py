"""One rank's end of the conversation with the coordinator. `attach()` and the HF hook both speak through it."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from trainonce import randomness, versions
from trainonce.errors import ContractError, TrainonceError
from trainonce.patches import stacks
from trainonce.protocol import ADDRESS_VARIABLE, Channel, Message
from trainonce.saving.seal import Files, contents
from trainonce.storage import sync


class Link:
    def __init__(self, channel: Channel, rank: int, world_size: int, node: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self._channel = channel
        self._rehearsal = randomness.REHEARSAL_VARIABLE in os.environ
        reply = self.ask("attach", world_size=world_size, node=node, versions=versions.loaded())
        self.checkpoint: Path | None = Path(reply["checkpoint"]) if reply["checkpoint"] else None
        self.resumed_from: int = reply["update"]
        self.output = Path(reply["output"])
        self.begun: bool = reply["later"]  # the arm's one training loop has, here or in an earlier process

    def ask(self, operation: str, **fields: Any) -> Message:
        if operation == "decide" and self._rehearsal:
            self.ask("randomness", update=fields["update"], states=randomness.fingerprints())
        return self._channel.ask({"do": operation, "rank": self.rank, **fields})

    def refuse(self, reason: str) -> NoReturn:
        """Fail the arm at once. The supervisor answers with a ContractError."""
        self.ask("refuse", reason=reason)
        raise ContractError(reason)

    def begin(self, total: int | None, block: int = 1) -> bool:
        """Return whether there is nothing left to train. Saves and planned stops wait for the end of a `block`."""
        self.begun = True
        return bool(self.ask("begin", total=total, block=block, versions=versions.loaded())["last"])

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
            mine = {"rank": self.rank, "update": update}
            lists = channel.ask({"do": "written", **mine, "gpu_memory": _peak_gpu_memory()})["list"]
            files = contents(folder) if lists and folder.is_dir() else []
            for name in files:
                sync(folder / name)
            part = {"files": files, "known": known or {}, "seconds": time.monotonic() - began, "stall": stall}
            place = str(folder.absolute()) if in_place else None
            reply = channel.ask({"do": "synced", **mine, **part, "in_place": place, "asked": asked})
        finally:
            if stall is not None:
                channel.close()
        if reply["exit"]:
            raise SystemExit(0)


_link: Link | None = None


def connect(rank: int, world_size: int, output: Path = Path(), every: int | None = None) -> Link:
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

            channel = standalone.connect(output.absolute(), rank, world_size, every)
        node = int(os.environ.get("TRAINONCE_NODE_RANK") or os.environ.get("GROUP_RANK") or 0)
        _link = Link(channel, rank, world_size, node)
    return _link


def to_wire(number: float) -> float | str:
    """JSON has no NaN or infinity, so those travel as the words that JavaScript uses for them."""
    return number if math.isfinite(number) else json.dumps(number)


def _peak_gpu_memory() -> int:
    """On the fullest GPU. The current one would not do: in a save's own thread, that is always the first."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not (cuda and cuda.is_initialized()):
        return 0
    return max((int(cuda.max_memory_reserved(device)) for device in range(cuda.device_count())), default=0)
