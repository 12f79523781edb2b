"""What installations tell each other, by way of the user's own machine, to send files and to move an arm."""

from typing import Any

from pydantic import BaseModel, Field

from orchestrator.model.arm import Input
from orchestrator.model.records import Handoff
from orchestrator.schemas.bodies import MoveBody


class ShippedFile(BaseModel):
    digest: str = Field(pattern="^[0-9a-f]{64}$")
    size: int = Field(ge=0)
    executable: bool = False


class Shipment(BaseModel):
    """All names are relative to `folder`."""

    folder: str
    files: dict[str, ShippedFile] = Field(default_factory=dict)
    links: dict[str, str] = Field(default_factory=dict)
    texts: dict[str, str] = Field(default_factory=dict)  # files that the sender has made up
    whole: list[str] = Field(default_factory=list)  # folders that are to hold nothing else
    inputs: list[str] = Field(default_factory=list)  # which stay when another shipment lists their folder as whole

    @property
    def size(self) -> int:
        return sum(each.size for each in self.files.values())


class FilePart(BaseModel):
    name: str
    digest: str = Field(pattern="^[0-9a-f]{64}$")
    size: int
    offset: int


class Grounds(BaseModel):
    """Where things are on a cluster."""

    installation: str
    root: str
    sent: str  # the copy of the caller's files, each under its whole path
    paths: dict[str, tuple[str, str]]  # each as it is written out, and without links


class Sources(BaseModel):
    """The files that an arm was taken from, as paths on its cluster."""

    file: str | None
    code: str | None
    not_code: list[str]
    named: list[str]  # in the code, by its command
    files: list[str]  # to render
    inputs: list[str]
    spoilt: list[tuple[Input, str]] = []  # inputs that were sent and are no longer as it needs them, with that digest


class Aspirant(BaseModel):
    """An arm that is about to get this science and code."""

    name: str
    digest: str
    code_digest: str


class Elsewhere(BaseModel):
    """What the other clusters say of some aspirants."""

    twins: dict[str, str] = Field(default_factory=dict)  # by the aspirant's name
    unasked: list[str] = Field(default_factory=list)  # why, for each that could not be asked


class Whereabouts(BaseModel):
    """Of one installation's copy of an arm. The one with the most `requests` is the latest."""

    id: str
    campaign: str
    name: str
    requests: int
    leaving: Handoff | None
    to: str | None  # the cluster, until a `move` has brought it there
    unasked: bool  # whether that move is because the other cluster would start it sooner


class Prospectus(BaseModel):
    """Enough of an arm for another installation to tell whether it could carry it on. It holds no secret."""

    id: str
    spec: dict[str, Any]
    moves: list[tuple[int, str, str]]
    duplicate: bool
    withheld: dict[str, bool]
    inputs: dict[str, list[str]]  # each with the digests that will do
    large_inputs: list[str]  # which do not go along
    size: int  # of its bundle


class Landing(BaseModel):
    """How an arm is to be adopted at the end of a move."""

    move: MoveBody
    root: str
    folder: str  # which has the cluster's entry
    paths: dict[str, str]  # each old prefix with its new one, whether or not the arm has any of them


class WaitingArm(BaseModel):
    """It is queued, and its campaign file lists other clusters too."""

    campaign: str
    name: str
    among: list[str]
    asks_for: str  # equal for arms with the same resources
    starts_in: float | None  # seconds, by the scheduler's estimate
    waited: float
    since_arrival: float | None
