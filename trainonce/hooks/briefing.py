"""What a job tells the hooks in its script's processes, and the calls of a process that has not attached."""

from __future__ import annotations

import functools
import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trainonce import protocol
from trainonce.channel import ADDRESS_VARIABLE, Channel, Message
from trainonce.errors import TrainonceError
from trainonce.hooks import BRIEFING_VARIABLE
from trainonce.saving.kept import Places, SaveNote, read_note


@dataclass(frozen=True)
class Briefing:
    output: str
    work: str
    follows: bool  # or else the campaign file says what an update is, and where it is saved
    checkpoint: str | None
    start: str | None  # that, as the script knows it
    told: bool  # the campaign file has the script resume
    names: str  # of its checkpoints
    only_those: bool
    hooked: bool  # the ranks attached the last time
    turns: bool = False  # the script's schedule takes the place of the checkpoint's
    unverified: bool = False  # the command may have been started before its checkpoint was verified

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    @functools.cached_property
    def places(self) -> Places:
        return Places(Path(self.output), Path(self.work))

    @functools.cached_property
    def note(self) -> SaveNote | None:
        return read_note(Path(self.checkpoint)) if self.checkpoint else None


@functools.cache
def briefing() -> Briefing | None:
    text = os.environ.get(BRIEFING_VARIABLE)
    return Briefing(**json.loads(text)) if text and ADDRESS_VARIABLE in os.environ else None


def connect() -> Channel:
    return Channel.connect(os.environ[ADDRESS_VARIABLE], "rank")


def ask(call: protocol.RankCall | protocol.ObserverCall) -> Message:
    """Nothing comes back if the supervisor cannot be reached. The script goes on all the same."""
    with suppress(TrainonceError, KeyError):
        channel = connect()
        try:
            return protocol.call(channel, call)
        finally:
            channel.close()
    return {}


def tell(message: str, *, warning: bool = True) -> None:
    """Among the arm's events, once however many ranks say it."""
    if place()[0] == 0:
        print(f"trainonce: {'WARNING: ' * warning}{message}", file=sys.stderr)
    ask(protocol.Warn(0, message, warning))


def place() -> tuple[int, int]:
    """This process's rank, and the world size."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank, size in (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")):
        if os.environ.get(rank, "").isdigit() and os.environ.get(size, "").isdigit():
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def program() -> str:
    return os.path.basename(sys.argv[0]) if sys.argv else ""


def source_of(file: str) -> str:
    """Of a script, to see what it is able to do."""
    with suppress(OSError), open(file, errors="replace") as text:
        return text.read(1 << 20)
    return ""
