"""Each rank's own file in a checkpoint, and who reads it when the ranks have become more or fewer."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from trainonce.hooks.session import Session


def path(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"trainonce-rank-{rank}.pt"


def read(session: Session, device: Any) -> dict[str, Any]:
    """Empty unless the hook saved the checkpoint. Each file's running sums go to one rank, so that they count once."""
    checkpoint, rank = session.checkpoint, session.rank
    if checkpoint is None or not path(checkpoint, rank % session.saved_by).is_file():
        return {}
    mine = range(rank, session.saved_by, session.world_size)
    load = sys.modules["torch"].load
    files = [load(path(checkpoint, each), "cpu", weights_only=False) for each in mine or [rank % session.saved_by]]
    saved: dict[str, Any] = files[0]
    if device.type == "cuda":  # the rank that saved it may have had another GPU of its node
        position, start = saved["position"], saved["epoch_start"]
        states = saved["randomness"], saved["outset"]["randomness"], start and start[0], position["entered"]
        for state in (each for each in (*states, *position["drawn"].values()) if each and each["cuda"]):
            state["cuda"] = device.index or 0, state["cuda"][1]
    shares = [each["memory"] for each in files] if mine else []
    return {**saved, "shares": shares, "seeds": {each["outset"]["seed"] for each in files}}
