"""The entries of an allocation's journal. A field's type is all that a reader checks, and all that the index stores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from trainonce.protocol import Metrics
from trainonce.storage import FORMAT


@dataclass(kw_only=True)
class _Line:
    format: int = FORMAT
    time: float = 0.0  # the journal sets it
    message: str | None = None  # one that has a message is an event of the arm


@dataclass(kw_only=True)
class Remark(_Line):
    kind: Literal[
        "warning",
        "boundary",
        "gate",
        "asked",
        "hang",
        "signal",
        "takeover",
        "after",
        "put_back",
        "hook",
        "queue",
        "ranks",
    ]


@dataclass(kw_only=True)
class UpdateEntry(_Line):
    kind: Literal["update"] = "update"
    update: int
    metrics: Metrics
    inferred: bool = False  # it is known only from its checkpoint


@dataclass(kw_only=True)
class RandomnessEntry(_Line):
    kind: Literal["randomness"] = "randomness"
    rank: int
    update: int
    states: dict[str, str]


@dataclass(kw_only=True)
class TakenInEntry(_Line):
    kind: Literal["taken_in"] = "taken_in"
    update: int


@dataclass(kw_only=True)
class RejectedEntry(_Line):
    kind: Literal["rejected"] = "rejected"
    update: int
    was: str
    path: str  # in quarantine, or still where it `was`
    problems: list[str]


@dataclass(kw_only=True)
class FellBackEntry(_Line):
    kind: Literal["fell_back"] = "fell_back"
    update: int


@dataclass(kw_only=True)
class FreshEntry(_Line):
    kind: Literal["fresh"] = "fresh"
    requests: int | None = None  # how many the job had read


@dataclass(kw_only=True)
class ResumedEntry(_Line):
    kind: Literal["resumed"] = "resumed"
    update: int
    path: str
    size: int
    requests: int | None = None


@dataclass(kw_only=True)
class TrainingEntry(_Line):
    kind: Literal["training"] = "training"
    total: int | None = None
    contract: dict[str, Any]
    hooked: bool | None = None


@dataclass(kw_only=True)
class SavedEntry(_Line):
    kind: Literal["saved"] = "saved"
    update: int
    path: str
    size: int
    seconds: float = 0.0  # that training waited


@dataclass(kw_only=True)
class PrunedEntry(_Line):
    kind: Literal["pruned"] = "pruned"
    update: int


@dataclass(kw_only=True)
class DistrustedEntry(_Line):
    kind: Literal["distrusted"] = "distrusted"
    update: int  # the last that is known to be good
    problem: str = ""


@dataclass(kw_only=True)
class StoppingEntry(_Line):
    kind: Literal["stopping"] = "stopping"
    cause: str = ""


@dataclass(kw_only=True)
class UnknownEntry(_Line):
    """Of a later release. Its message is still shown."""

    kind: str


Entry = (
    UpdateEntry
    | Remark
    | RandomnessEntry
    | TakenInEntry
    | RejectedEntry
    | FellBackEntry
    | FreshEntry
    | ResumedEntry
    | TrainingEntry
    | SavedEntry
    | PrunedEntry
    | DistrustedEntry
    | StoppingEntry
    | UnknownEntry
)
