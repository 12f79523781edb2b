"""All that can happen to a running chunk, and all that its state can have done about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from trainonce.chunk.pacing import Cadence, Hang, Patience
from trainonce.entries import Entry
from trainonce.protocol import Metrics, ObserverCall, RankCall, Reply
from trainonce.saving.checkpoints import Doubt
from trainonce.saving.kept import SaveNote
from trainonce.saving.pattern import Found
from trainonce.saving.retention import Retention
from trainonce.saving.seal import Files, Seal


class Asker(Protocol):
    """Someone who waits for one answer."""

    def answer(self, reply: Reply | Exception) -> None: ...


@dataclass
class PendingSave:
    """A save whose files are all written, on its way to being sealed."""

    callers: list[Asker]
    update: int
    began: float
    names: set[str] = field(default_factory=set)
    known: Files = field(default_factory=dict)  # hashed as they were written
    stall: float | None = None  # how long training waited, if it went on meanwhile
    asked: bool = False  # the script would not have saved by itself
    staged: Path | None = None  # the folder that we gave the ranks,
    in_place: str | None = None  # or the one that they chose
    ended: float | None = None  # of one that was only seen to appear


# From the ranks


@dataclass
class Called:
    caller: Asker
    call: RankCall | ObserverCall


@dataclass
class HungUp:
    caller: Asker


# From the job


@dataclass
class Tick:
    """Time has passed."""


@dataclass
class Launched:
    """The command has been started."""


@dataclass
class Cleared:
    """The checkpoint and the inputs are verified, and every node has passed the gate."""


@dataclass
class LeaseChanged:
    valid: bool


@dataclass
class LeaseTaken:
    """By another allocation."""


@dataclass
class DiskFull:
    """Our own writes to the arm directory fail."""


@dataclass
class DeadlineSet:
    deadline: float
    limit: float


@dataclass
class Terminated:
    """The job was sent SIGTERM, which does not say why."""


@dataclass
class StopWanted:
    cause: str  # the outcome that it makes
    at_once: bool = False  # with no save
    relief: bool = False  # a successor is ready to take over


@dataclass
class Amended:
    cadence: Cadence
    patience: Patience


@dataclass
class MonitorDied:
    name: str
    error: str
    vital: bool = False  # without it nothing can be saved


@dataclass
class Signalled:
    """Some process has been sent the signal to stop."""


@dataclass
class CommandEnded:
    """Every process has succeeded, or one has failed."""


@dataclass
class CommandGone:
    """After the kill: no process is left, and every line of the logs has been heard."""

    by_itself: bool  # none was killed or failed


# From the logs and folders of a script


@dataclass
class LoggedFailure:
    line: str


@dataclass
class LoggedUpdate:
    update: int
    metrics: Metrics
    time: float


@dataclass
class Unsealed:
    """The checkpoints that have appeared or changed, and are not sealed yet."""

    present: frozenset[Found]


@dataclass
class Settled:
    """One of them is whole, at rest and hashed. The answer is an error unless it was sealed."""

    caller: Asker
    found: Found
    files: Files
    began: float
    ended: float
    world_size: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    staged: Path | None = None  # our copy, if that is what is to be sealed


@dataclass
class Vanished:
    found: Found


@dataclass
class Noticed:
    warning: str


@dataclass
class Swept:
    """The last look at the folders is over."""

    not_whole: dict[Found, list[str]] = field(default_factory=dict)
    own: frozenset[Found] = frozenset()  # earlier jobs' checkpoints that the script saved unasked


# What came of an instruction


@dataclass
class Measured:
    save: PendingSave
    found: Found
    files: Files


@dataclass
class Published:
    save: PendingSave
    found: Found
    seal: Seal


@dataclass
class SaveFailed:
    save: PendingSave
    error: Exception


@dataclass
class Pruned:
    found: Found
    why: str


Event = (
    Called
    | HungUp
    | Tick
    | Launched
    | Cleared
    | LeaseChanged
    | LeaseTaken
    | DiskFull
    | DeadlineSet
    | Terminated
    | StopWanted
    | Amended
    | MonitorDied
    | Signalled
    | CommandEnded
    | CommandGone
    | LoggedFailure
    | LoggedUpdate
    | Unsealed
    | Settled
    | Vanished
    | Noticed
    | Swept
    | Measured
    | Published
    | SaveFailed
    | Pruned
)


# Instructions that the driver carries out


@dataclass
class Answer:
    caller: Asker
    reply: Reply | Exception = None


@dataclass
class LookUp:
    """Tell the caller whether checkpoints in that folder would be found."""

    caller: Asker
    folder: str


@dataclass
class Measure:
    """Hash it, on a worker. Measured or SaveFailed follows."""

    save: PendingSave
    ranks: int


@dataclass
class Keep:
    """As Measure, for the files that observed ranks have staged."""

    save: PendingSave
    note: SaveNote
    states: dict[int, dict[str, Any]]


@dataclass
class KeepGenerators:
    keys: list[str]
    states: dict[int, dict[str, Any]]


@dataclass
class Publish:
    """Seal it and put it in place. Published or SaveFailed is the very next event."""

    save: PendingSave
    found: Found
    seal: Seal


@dataclass
class Discard:
    staged: Path


@dataclass
class AmendSeal:
    found: Found
    changes: dict[str, Any]


@dataclass
class Prune:
    retention: Retention
    below: int


# Instructions for whoever runs the driver


@dataclass
class WriteEntry:
    entry: Entry


@dataclass
class NoteTraining:
    terms: dict[str, Any]
    hooked: bool


@dataclass
class NoteObserved:
    """The ranks tell of the script's saves."""


@dataclass
class NoteDoubt:
    doubt: Doubt


@dataclass
class AskWhy:
    """Ask the scheduler about the SIGTERM. StopWanted follows."""


@dataclass
class AskToStop:
    """Signal the script, or create its stop file."""


@dataclass
class Kill:
    """End whatever still runs. CommandGone follows."""

    hang: Hang | None = None


@dataclass
class LookOnceMore:
    """Look at the folders for the last time. Swept follows."""

    by_itself: bool


JobInstruction = WriteEntry | NoteTraining | NoteObserved | NoteDoubt | AskWhy | AskToStop | Kill | LookOnceMore
Order = LookUp | Measure | Keep | KeepGenerators | Publish | Discard | AmendSeal | Prune | JobInstruction
Instruction = Answer | Order
