"""`attach()` outside a managed job: rank 0 does the supervisor's part, in a local folder, with no lease."""

from __future__ import annotations

import atexit
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from trainonce.channel import Channel, ChannelClosedError, Hub
from trainonce.chunk.driver import Driver, Workers
from trainonce.chunk.events import Cleared, JobInstruction, WriteEntry
from trainonce.chunk.inbox import Inbox
from trainonce.chunk.pacing import Cadence, Pacer
from trainonce.chunk.state import ChunkState, Outset
from trainonce.contract import Contract
from trainonce.errors import TrainonceError
from trainonce.rescaling import Leeway
from trainonce.saving.checkpoints import Checkpoints, PlainMover, choose

_WAIT_FOR_RANKS = 600.0


def connect(output: Path, rank: int, world_size: int, every: int | None, *, any_world_size: bool = False) -> Channel:
    address_file = output / ".rank-0"
    if rank == 0:
        leeway = Leeway(world_size, world_size, world_size) if any_world_size else None
        return Channel.connect(_lead(output, address_file, world_size, every, leeway), "rank")
    deadline = time.monotonic() + _WAIT_FOR_RANKS
    while time.monotonic() < deadline:
        try:
            return Channel.connect(address_file.read_text(), "rank")
        except (FileNotFoundError, ChannelClosedError):  # not there yet, or left by an earlier run
            time.sleep(0.05)
    raise TrainonceError(f"Rank 0 did not attach in {output}. All ranks must call attach() with one folder.")


def _lead(output: Path, address_file: Path, world_size: int, every: int | None, leeway: Leeway | None) -> str:
    output.mkdir(parents=True, exist_ok=True)
    checkpoints = Checkpoints(output, output / ".staging", output / "quarantine", PlainMover())
    choice = choose(checkpoints.find())
    if choice.rejected and choice.seal is None:
        raise TrainonceError(
            f"No checkpoint in {output} is valid ({choice.describe_rejected()}). "
            "Restore one, or move them away to start from zero."
        )
    for found, problems in choice.rejected.items():
        _say(f"Moved to {checkpoints.quarantine(found.path)}: {', '.join(problems)}.")
    _say(f"Not in a managed job. Starting after update {choice.update}, and saving in {output}.")

    contract = Contract(choice.seal.contract if choice.seal else {})
    outset = Outset(output, checkpoints.staging, choice, contract, Pacer(Cadence(every=every)), leeway=leeway)
    leader = Leader(outset, checkpoints, _show)
    one_host = int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) == world_size
    host = "127.0.0.1" if one_host else socket.gethostname()
    arrivals = threading.Semaphore(0)

    def serve(channel: Channel) -> None:
        leader.inbox.serve(channel)
        arrivals.release()

    hub = Hub(host if one_host else "", host, {"rank": serve})
    # The others may still be waiting for their last answer when rank 0's script ends.
    atexit.register(leader.wait_until, lambda state: state.hooked.present <= {0}, 10.0)

    draft = address_file.with_suffix(".new")
    draft.touch(0o600)
    draft.write_text(hub.address)
    draft.rename(address_file)
    # With nothing left to train, rank 0 could be gone before a slow rank has asked.
    if not all(arrivals.acquire(timeout=_WAIT_FOR_RANKS) for _ in range(world_size - 1)):
        raise TrainonceError(f"Not all {world_size} ranks attached in {output}. Every rank must call attach().")
    return hub.address


class Leader:
    """Runs a chunk's state in a thread of a training process, where there is no job to stop."""

    def __init__(self, outset: Outset, checkpoints: Checkpoints, act: Callable[[JobInstruction], None]) -> None:
        self.state = ChunkState(outset, time.monotonic())
        self.inbox = Inbox()
        self.workers = Workers(self.inbox.post)
        self._driver = Driver(self.state, checkpoints, self.workers, time.monotonic, act)
        self._moved = threading.Condition()
        self._driver.clear_leftovers()
        self._driver.dispatch(Cleared())
        threading.Thread(target=self._run, name="trainonce", daemon=True).start()

    def wait_until(self, condition: Callable[[ChunkState], bool], timeout: float) -> None:
        with self._moved:
            self._moved.wait_for(lambda: condition(self.state), timeout)

    def _run(self) -> None:
        with closing(self.inbox):  # so that a fault here leaves no rank waiting
            while not self.state.done:
                for event in self.inbox.take(None):
                    with self._moved:
                        self._driver.dispatch(event)
                        self._moved.notify_all()


def _show(instruction: JobInstruction) -> None:
    if isinstance(instruction, WriteEntry) and instruction.entry.message:
        _say(instruction.entry.message)


def _say(message: str) -> None:
    print(f"trainonce: {message}", file=sys.stderr, flush=True)
