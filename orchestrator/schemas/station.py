"""What the user's own machine may ask of each installation: a `Backend`'s methods, and those that join several."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from pydantic import BaseModel, Field

from orchestrator.model.records import Handoff
from orchestrator.progress import Progress, unwatched
from orchestrator.schemas.backend import Backend
from orchestrator.schemas.bodies import CampaignBody, ExportBody, MoveBody, Selection
from orchestrator.schemas.transfers import (
    Aspirant,
    FilePart,
    Grounds,
    Landing,
    Prospectus,
    Shipment,
    Sources,
    WaitingArm,
    Whereabouts,
)
from orchestrator.schemas.views import Adopted, ArmSummary, Exported, ResultRow


class Sight(BaseModel):
    arms: list[ArmSummary] = Field(default_factory=list)
    results: list[ResultRow] | None = None
    meanings: dict[str, dict[str, bool]] = Field(default_factory=dict)  # of each name: whether each arm is archived
    unknown: dict[str, str] = Field(default_factory=dict)  # why, for each name that means nothing here
    objection: str | None = None  # to a condition, whose param another cluster's arms may have
    knows_the_params: bool = False


class Station(Backend, Protocol):
    def look(self, names: Sequence[str], which: Selection, with_results: bool) -> Sight: ...

    def twins(self, aspirants: Sequence[Aspirant]) -> dict[str, str]: ...

    def grounds(self, root: str, caller: str, paths: dict[str, str]) -> Grounds: ...

    def sources(self, campaign: str, arm: str) -> Sources: ...

    def lacking_files(self, folder: str, shipment: Shipment) -> list[FilePart]: ...

    def read_files(self, folder: str, pieces: Sequence[FilePart]) -> Iterator[bytes]: ...

    def receive_files(self, folder: str, pieces: Sequence[FilePart], blocks: Iterable[bytes]) -> None: ...

    def settle_files(self, folder: str, shipment: Shipment) -> None: ...

    def remove_pickup(self, folder: str) -> None: ...

    def clear_inbox(self, arm_id: str, root: str) -> None: ...

    def export_for_pickup(self, body: ExportBody, homes: dict[str, str]) -> list[tuple[Exported, Shipment]]: ...

    def whereabouts(self, campaign: str, arm: str) -> Whereabouts | None: ...

    def waiting(self) -> tuple[list[WaitingArm], list[Whereabouts]]: ...

    def prospectus(self, campaign: str, arm: str, body: MoveBody) -> Prospectus: ...

    def foresee(self, arm: Prospectus, landing: Landing, thorough: bool) -> float | None: ...

    def inbox(self, arm_id: str, root: str) -> str: ...

    def pack_ahead(self, campaign: str, arm: str, body: MoveBody, progress: Progress = unwatched) -> Shipment: ...

    def depart(
        self, campaign: str, arm: str, to: str, body: MoveBody, unasked: bool, progress: Progress = unwatched
    ) -> Shipment: ...

    def arrive(self, arm_id: str, landing: Landing, progress: Progress = unwatched) -> Adopted: ...

    def turn_away(self, arm: Whereabouts, root: str) -> None: ...

    def take_back(self, campaign: str, arm: str, handoff: Handoff) -> None: ...

    def note_arrival(self, campaign: str, arm: str, handoff: Handoff) -> None: ...

    def examine(
        self, body: CampaignBody, probe_within: float | None, progress: Progress = unwatched
    ) -> list[dict[str, Any]]: ...

    def run(self, arguments: Sequence[str], progress: Progress = unwatched) -> int: ...
