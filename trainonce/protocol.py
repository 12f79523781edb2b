"""What ranks say to the process that leads an allocation, and what it answers."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from trainonce.channel import Channel, Message, as_line
from trainonce.errors import TrainonceError

Metrics = dict[str, float | str | None]  # JSON has no NaN or infinity, so those are JavaScript's words for them


@dataclass
class Attach:
    rank: int
    world_size: int
    node: int
    versions: dict[str, str]
    any_world_size: bool = False


@dataclass
class Attached:
    checkpoint: str | None
    update: int
    output: str
    later: bool  # the arm's one training loop is over
    turns: bool = False  # the schedule or the data may be others from this checkpoint on
    saved_by: int | None = None  # so many ranks, where the checkpoint's seal says
    written_for: int | None = None  # the ranks that the batch settings are meant for, if the number may change


@dataclass
class Fit:
    """The script's batch settings, for ranks that can be of any number."""

    rank: int
    micro: int
    accumulation: int
    reader: str | None = None  # the user's file that reads the number of ranks
    uneven: bool = False  # the ranks can take shares of different sizes


@dataclass(frozen=True)
class Fitted:
    """The settings to train with, and how the same global batch was made up before, or else as it is written."""

    micro: int
    accumulation: int
    global_batch: int
    ranks_before: int
    micro_before: int
    accumulation_before: int


@dataclass
class Compared:
    """What was found to be the same across a change of the ranks."""

    rank: int
    what: str
    terms: dict[str, Any]  # as the checkpoint's ranks would have them; they may then be declared otherwise


@dataclass
class Declare:
    rank: int
    terms: dict[str, Any]


@dataclass
class Begin:
    """Answered by a Verdict, which is `last` if nothing is left to train."""

    rank: int
    total: int | None
    block: int
    versions: dict[str, str]


@dataclass
class Decide:
    """An update has ended."""

    rank: int
    update: int
    metrics: Metrics
    saved: bool = False  # the script has made a save that is not one of the arm's
    planned: bool = False  # its rate is known to be the script's own next one, however far it has jumped


@dataclass(frozen=True)
class Verdict:
    save: bool = False
    last: bool = False


@dataclass
class ReportMetrics:
    rank: int
    update: int
    metrics: Metrics


@dataclass
class ReportRandomness:
    rank: int
    update: int
    states: dict[str, str]


@dataclass
class StageSave:
    rank: int
    update: int
    background: bool


@dataclass
class Staged:
    folder: str
    background: bool


@dataclass
class FilesWritten:
    rank: int
    update: int
    gpu_memory: int


@dataclass
class Lister:
    list: bool  # whether this rank is the one that syncs and lists its node's files


@dataclass
class FilesSynced:
    rank: int
    update: int
    files: list[str]
    known: dict[str, dict[str, Any]]  # those that were hashed as they were written
    seconds: float
    stall: float | None  # how long training waited, if it went on meanwhile
    in_place: str | None  # the folder, if the script chose it
    asked: bool  # the script would not have saved by itself


@dataclass
class Committed:
    exit: bool  # nothing that is trained from here on would be kept


@dataclass
class Locate:
    rank: int
    folder: str


@dataclass
class Located:
    known: bool  # a checkpoint in that folder would be found
    pattern: str


@dataclass
class Rotate:
    """Keep only so many of the script's own saves, as it would have."""

    rank: int
    limit: int | None


@dataclass
class Conclude:
    """The script ends its training by its own decision."""

    rank: int


@dataclass
class Replan:
    """The loop will not end where it had said."""

    rank: int
    total: int | None


@dataclass
class StartOver:
    """Before their first save, all ranks go back to update 1, and will declare these terms anew."""

    rank: int
    terms: list[str]


@dataclass
class LaterUpdate:
    """Of a loop after the one that is followed: a sign of life, and no more."""

    rank: int


@dataclass
class Warn:
    rank: int
    message: str
    warning: bool = True  # or else it is only a remark


@dataclass
class Refuse:
    rank: int
    reason: str


# The observer's calls


@dataclass
class ClaimResume:
    """Before the process knows its rank: whether it is the one to be given the flag that resumes."""

    place: str


@dataclass
class Granted:
    granted: bool


@dataclass
class Observe:
    rank: int
    world_size: int
    resumed: bool  # or there was nothing to resume from
    expected: bool  # to have, as nothing says that the checkpoint is a later stage's
    stage: int  # of the checkpoint that it has resumed from
    resumes: bool  # it is known how it would be told to
    versions: dict[str, str]


@dataclass
class Observing:
    staging: str | None  # None for a process that is not followed
    update: int


@dataclass
class Stepped:
    rank: int
    update: int
    metrics: Metrics
    can_save: bool  # at any update, if it is asked
    unfinished_from: int  # what it wrote after any earlier update is complete
    planned: bool = False  # as in Decide


@dataclass(frozen=True)
class Wanted:
    save: bool = False
    last: bool = False
    part_of: int | None = None  # another rank has saved after that update, and this one's part is awaited


@dataclass
class Writing:
    rank: int
    update: int


@dataclass
class Wrote:
    """Each replaces the rank's last one for that update."""

    rank: int
    update: int
    files: list[str]  # as they are staged
    note: dict[str, Any] | None  # if they are a checkpoint
    keys: list[str]  # by which to know those files when they are loaded
    state: dict[str, Any]  # its random generators, and what tells that a job has resumed
    age: float  # of the last write
    final: bool = True
    whole: bool = False  # one file holds it all
    leaving: bool = False


ObserverCall = ClaimResume | Observe | Stepped | Writing | Wrote
RankCall = (
    Attach
    | Fit
    | Compared
    | Declare
    | Begin
    | Decide
    | ReportMetrics
    | ReportRandomness
    | StageSave
    | FilesWritten
    | FilesSynced
    | Locate
    | Rotate
    | Conclude
    | Replan
    | StartOver
    | LaterUpdate
    | Warn
    | Refuse
)
Reply = Attached | Fitted | Verdict | Staged | Lister | Committed | Located | Granted | Observing | Wanted | None
_CALLS: dict[str, type[RankCall | ObserverCall]] = {
    "attach": Attach,
    "fit": Fit,
    "compared": Compared,
    "declare": Declare,
    "begin": Begin,
    "decide": Decide,
    "report": ReportMetrics,
    "randomness": ReportRandomness,
    "stage": StageSave,
    "written": FilesWritten,
    "synced": FilesSynced,
    "locate": Locate,
    "rotate": Rotate,
    "conclude": Conclude,
    "start_over": StartOver,
    "later_update": LaterUpdate,
    "warn": Warn,
    "refuse": Refuse,
    "replan": Replan,
    "claim_resume": ClaimResume,
    "observe": Observe,
    "stepped": Stepped,
    "writing": Writing,
    "wrote": Wrote,
}
_NAMES = {kind: name for name, kind in _CALLS.items()}


def call(channel: Channel, what: RankCall | ObserverCall) -> Message:
    return channel.ask({"do": _NAMES[type(what)], **vars(what)})


def read_call(line: bytes) -> RankCall | ObserverCall:
    try:
        fields = json.loads(line.decode())
        return _CALLS[fields.pop("do")](**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise TrainonceError(
            "The script has imported another release of trainonce than its job runs. Let it find the job's own "
            "copy, which comes first on PYTHONPATH."
        ) from None


def write_reply(reply: Reply | Exception) -> bytes:
    if isinstance(reply, Exception):
        return as_line({"error": str(reply), "type": type(reply).__name__})
    return as_line({} if reply is None else vars(reply))
