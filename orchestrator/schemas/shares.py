"""What one installation adds to a view of several."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel

from orchestrator.schemas.sketches import ArmVersion
from orchestrator.schemas.views import ArmSummary, CampaignSummary, EventView, Overview

T = TypeVar("T")


class Portion(BaseModel, Generic[T]):
    share: T
    leaving: list[str]  # the arms in it that have been handed off, and that another cluster may have by now


@dataclass(frozen=True)
class Statistics:
    """The figures that monitoring asks for."""

    states: dict[str, int]
    needing_attention: int
    outcomes: dict[str, int]
    gpu_seconds: dict[str, float]  # by campaign
    running: list[ArmSummary]


@dataclass(frozen=True)
class OverviewShare:
    overview: Overview  # with every campaign, since a search may find its arms on another cluster
    found: list[str]  # the campaigns that match here
    trained_at: dict[str, float]  # by campaign: when its `loss` was


class Design(NamedTuple):
    """What a comparison needs of an arm's spec."""

    seed: int
    setting: str
    best: dict[str, str] | None
    budget: float | None
    trainer: dict[str, Any]


@dataclass
class Entrant:
    key: ArmVersion
    name: str
    seed: int
    design: Design
    params: dict[str, Any]
    metrics: list[str]
    cells: dict[str, Any]  # by column
    matches: bool  # the search
    in_reach: bool = True  # or else it is only remembered, and has no curves
    best_at: int | None = None


@dataclass(frozen=True)
class Lineup:
    """A campaign's arms, in the order of their submission."""

    summary: CampaignSummary
    trained_at: float  # when the summary's `loss` was
    entrants: list[Entrant]
    checkpoints: int  # bytes


@dataclass(frozen=True)
class EventBatch:
    installation: str  # whose ids the events have
    events: list[EventView]
    more: bool


@dataclass(frozen=True)
class Likeness:
    """An arm, to compare with one elsewhere. Its secrets are masked."""

    spec: dict[str, Any]
    code_digest: str
    files: dict[str, str] | None  # a digest for each
