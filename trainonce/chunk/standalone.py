"""`attach()` outside a managed job: rank 0 does the supervisor's part, in a local folder, with no lease."""

from __future__ import annotations

import atexit
import os
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

from orchestrator.rules.audit import Audit
from trainonce.chunk.ledger import Ledger
from trainonce.chunk.pacing import Cadence, Pacer
from trainonce.chunk.ranks import Coordinator
from trainonce.contract import Contract
from trainonce.errors import TrainonceError
from trainonce.protocol import Channel, ChannelClosedError, Hub
from trainonce.saving.checkpoints import Checkpoints, PlainMover, choose

_WAIT_FOR_RANKS = 600.0


def connect(output: Path, rank: int, world_size: int, every: int | None) -> Channel:
    address_file = output / ".rank-0"
    if rank == 0:
        return Channel.connect(_lead(output, address_file, world_size, every), "rank")
    deadline = time.monotonic() + _WAIT_FOR_RANKS
    while time.monotonic() < deadline:
        try:
            return Channel.connect(address_file.read_text(), "rank")
        except (FileNotFoundError, ChannelClosedError):  # not there yet, or left by an earlier run
            time.sleep(0.05)
    raise TrainonceError(f"Rank 0 did not attach in {output}. All ranks must call attach() with one folder.")


def _lead(output: Path, address_file: Path, world_size: int, every: int | None) -> str:
    output.mkdir(parents=True, exist_ok=True)
    checkpoints = Checkpoints(output, output / ".staging", output / "quarantine", PlainMover())
    choice = choose(checkpoints.find())
    if choice.rejected and choice.seal is None:
        raise TrainonceError(
            f"No checkpoint in {output} is valid ({choice.describe_rejected()}). "
            "Restore one, or move them away to start from zero."
        )
    for found, problems in choice.rejected.items():
        _say("quarantined", f"Moved to {checkpoints.quarantine(found.path)}: {', '.join(problems)}.")
    _say("start", f"Not in a managed job. Starting after update {choice.update}, and saving in {output}.")

    contract = Contract(choice.seal.contract if choice.seal else {})
    no_audit = Audit.none()  # no journal holds an earlier curve
    ledger = Ledger(checkpoints, choice, contract, Pacer(Cadence(every=every)), no_audit, _say, lambda: None)
    ledger.clear_leftovers()
    coordinator = Coordinator(ledger)
    one_host = int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) == world_size
    host = "127.0.0.1" if one_host else socket.gethostname()
    arrivals = threading.Semaphore(0)

    def serve(channel: Channel) -> None:
        arrivals.release()
        coordinator.serve(channel)

    hub = Hub(host if one_host else "", host, {"rank": serve})
    # The others may still be waiting for their last answer when rank 0's script ends.
    atexit.register(coordinator.roster.wait_until_alone, 0, 10.0)

    draft = address_file.with_suffix(".new")
    draft.touch(0o600)
    draft.write_text(hub.address)
    draft.rename(address_file)
    # With nothing left to train, rank 0 could be gone before a slow rank has asked.
    if not all(arrivals.acquire(timeout=_WAIT_FOR_RANKS) for _ in range(world_size - 1)):
        raise TrainonceError(f"Not all {world_size} ranks attached in {output}. Every rank must call attach().")
    return hub.address


def _say(kind: str, message: str | None = None, **fields: Any) -> None:
    if message:
        print(f"trainonce: {message}", file=sys.stderr, flush=True)
