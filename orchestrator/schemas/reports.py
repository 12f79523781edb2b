"""The objects that sum things up: overviews, curves and timelines. The dashboard is drawn from these."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from orchestrator.model.records import State
from orchestrator.rules.timeline import Phase
from orchestrator.schemas.views import ArmSummary


class CampaignSummary(BaseModel):
    name: str
    arms: int
    states: dict[State, int]
    attention: int = Field(description="How many of its arms need a person.")
    progress: float = Field(description="From 0 to 1: the mean over its arms.")
    loss: float | None = Field(description="Of the arm that trained last.")
    seconds_left: float | None = Field(description="Of the arm that has longest to train.")
    left_is_a_minimum: bool = Field(description="Whether some arms are waiting, or have no estimate yet.")
    gpu_hours: float
    changed_at: datetime


class Overview(BaseModel):
    """`states` counts all arms. The lists hold what matches the search, and `matching` counts that."""

    states: dict[State, int]
    needing_attention: int
    attention: list[ArmSummary]
    campaigns: list[CampaignSummary]
    arms: list[ArmSummary]
    matching: dict[str, int] = Field(description="The full length of `attention`, `campaigns` and `arms`.")


class ComparedArm(ArmSummary):
    params: dict[str, Any] = Field(description="Those that differ within the campaign, the seed included.")


class CampaignDetail(BaseModel):
    summary: CampaignSummary
    params: list[str] = Field(description="The names of those that differ between its arms.")
    shared: dict[str, Any] = Field(description="The params that all its arms have alike.")
    metric_names: list[str]
    arms: list[ComparedArm]
    matching: int


class Series(BaseModel):
    """Columns of equal length, in the order of the updates."""

    updates: list[int] = Field(default_factory=list)
    times: list[float] = Field(default_factory=list, description="Seconds since the epoch.")
    values: list[float | None] = Field(default_factory=list, description="Null where it was not finite.")
    means: list[float | None] = Field(default_factory=list, description="Of the updates that each point stands for.")


class Curve(BaseModel):
    metric: str
    counted: Series
    redone: list[Series]
    stride: int = Field(description="How many updates share one lowest and one highest point; 1 if all are there.")


class SpanView(BaseModel):
    attempt: int
    allocation: int
    phase: Phase
    start: float
    end: float


class SaveView(BaseModel):
    attempt: int
    update: int
    time: float


class Timeline(BaseModel):
    """Times are seconds since the epoch."""

    spans: list[SpanView]
    saves: list[SaveView]
    seconds: dict[Phase, float] = Field(description="In each phase, over all attempts.")
    allocated: float = Field(description="Seconds in all phases but `queued`.")
    goodput: float | None = Field(description="The share of the allocated time that trained updates which count.")
