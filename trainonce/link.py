"""One rank's end of the conversation with the coordinator. `attach()` and the HF hook both speak through it."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

from trainonce import stacks
from trainonce.channel import ADDRESS_VARIABLE, Channel, Message
from trainonce.errors import TrainonceError
from trainonce.seal import contents
from trainonce.storage import sync

_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "lightning", "jax")


class Link:
    def __init__(self, channel: Channel, rank: int, world_size: int, node: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.begun = False
        self._channel = channel
        reply = self.ask("attach", world_size=world_size, node=node, versions=_versions())
        self.checkpoint: Path | None = Path(reply["checkpoint"]) if reply["checkpoint"] else None
        self.resumed_from: int = reply["update"]
        self.output = Path(reply["output"])

    def ask(self, operation: str, **fields: Any) -> Message:
        return self._channel.ask({"do": operation, "rank": self.rank, **fields})

    def begin(self, total: int | None) -> bool:
        """Return whether there is nothing left to train."""
        self.begun = True
        return bool(self.ask("begin", total=total, versions=_versions())["last"])

    def commit(self, update: int, folder: Path, began: float, *, in_place: bool = False) -> None:
        """With every other rank, have a save sealed. Raises SystemExit if it ends the chunk."""
        files = contents(folder) if self.ask("written", update=update)["list"] and folder.is_dir() else []
        for name in files:
            sync(folder / name)
        place = str(folder.absolute()) if in_place else None
        if self.ask("synced", update=update, files=files, seconds=time.monotonic() - began, in_place=place)["exit"]:
            raise SystemExit(0)


_link: Link | None = None


def connect(rank: int, world_size: int, output: Path = Path(), every: int | None = None) -> Link:
    """A process has one link, whoever asks first. `output` and `every` count only outside a managed job."""
    global _link
    if _link is None:
        if not 0 <= rank < world_size:
            raise TrainonceError(f"Rank {rank} does not fit a world size of {world_size}.")
        if address := os.environ.get(ADDRESS_VARIABLE):
            stacks.offer()
            channel = Channel.connect(address, "rank")
        else:
            from trainonce import standalone

            channel = standalone.connect(output.absolute(), rank, world_size, every)
        node = int(os.environ.get("TRAINONCE_NODE_RANK") or os.environ.get("GROUP_RANK") or 0)
        _link = Link(channel, rank, world_size, node)
    return _link


def to_wire(number: float) -> float | str:
    """JSON has no NaN or infinity, so those travel as the words that JavaScript uses for them."""
    return number if math.isfinite(number) else json.dumps(number)


def _versions() -> dict[str, str]:
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"Python": python, **{name: str(version) for name, version in found.items() if version}}
