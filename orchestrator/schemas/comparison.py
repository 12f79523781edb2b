"""A campaign's arms side by side: what is asked, and the answer."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.model.records import State
from orchestrator.schemas.filters import Number
from orchestrator.schemas.views import ArmSummary, CampaignSummary, Spread

SETTING = "-seed"
MOST_CURVES = 24
_Text = Annotated[str, Field(max_length=500)]
Value = int | float | bool | Literal["NaN", "Infinity", "-Infinity"] | None


class ComparisonQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    search: _Text = Field(default="", description="As for the overview.")
    state: State | Literal["attention"] | None = None
    archived: bool = Field(default=False, description="Also archived arms.")
    filter: list[_Text] = Field(
        default_factory=list,
        max_length=100,
        description="COLUMN:TEXT, such as `last:<2.5`, `params.optimizer:lion` or `group.arms:3`.",
    )
    metric: list[_Text] = Field(
        default_factory=list, max_length=6, description="The first ranks the arms. By default, as `results --group`."
    )
    wins: Literal["min", "max"] | None = Field(default=None, description="By default, as for `results --sort`.")
    group: list[_Text] = Field(
        default_factory=list, max_length=6, description=f"Params to group by, or `{SETTING}` for all but the seed."
    )
    sort: _Text = Field(
        default="last", description="A column: name, state, update, last, best, left, gpu_hours or params.NAME."
    )
    reverse: bool = False
    limit: int = Field(default=50, ge=1, le=1000, description="For each list.")
    draw: list[_Text] = Field(
        default_factory=list, max_length=MOST_CURVES, description="The arms or groups to draw. By default, the first."
    )
    first: Number = Field(default=1, description="The first update of the groups' curves.")
    last: Number | None = None
    against: _Text | None = Field(default=None, description="The param of `finals`. By default, the first.")


class RankedArm(ArmSummary):
    params: dict[str, str] = Field(description="Those that differ within the campaign, as text.")
    last: Value = Field(description="Of the first metric.")
    best: float | None
    best_at: int | None


class RankedGroup(BaseModel):
    name: str
    arms: int
    completed: int
    failed: int = Field(description="A group with one cannot win. Of a setting, also those that are left out.")
    left_out: int = Field(description="Its arms that are archived, or hidden by the search or a filter.")
    update: int = Field(description="Of the arm that is least far.")
    last: Spread | None = Field(description="Of the first metric, over the arms that have it.")
    best: Spread | None


class Band(BaseModel):
    """A group's curve, as columns. Each arm counts once, with its mean over a stretch of updates."""

    stride: int
    updates: list[int] = Field(default_factory=list)
    means: list[float | None] = Field(default_factory=list, description="Null where a value is not finite.")
    lows: list[float | None] = Field(default_factory=list)
    highs: list[float | None] = Field(default_factory=list)
    arms: list[int] = Field(default_factory=list)
    sizes: list[int] = Field(default_factory=list, description="The most updates that an arm's mean is of.")
    origin: int | None = Field(default=None, description="Of branches: the update of their parents' last point.")
    evaluated: list[int] = Field(default_factory=list, description="The updates whose evaluations have completed.")


class Drawn(BaseModel):
    """An arm or a group. The seeds of one setting share a colour."""

    name: str
    colour: int
    dash: int
    version: str = Field(description="It changes with its curves.")
    bands: dict[str, Band] = Field(description="Of a group, by metric.")


class Final(BaseModel):
    arm: str
    group: str = Field(description="Its group, or its setting.")
    x: str
    y: float | None = Field(description="Null if it is not finite.")


class Outlay(BaseModel):
    max_gpu_hours: float = Field(description="The sum of the budgets.")
    budgeted: int = Field(description="How many arms have one.")
    budget_used: float = Field(description="The GPU hours of those.")
    checkpoints: int = Field(description="Bytes, as the journals have them.")


class CampaignComparison(BaseModel):
    summary: CampaignSummary
    outlay: Outlay
    params: list[str] = Field(description="The names of those that differ between its arms.")
    shared: dict[str, str] = Field(description="The params that all its arms have alike, as text.")
    metric_names: list[str]
    metrics: list[str] = Field(description="Those asked for that some arm has, or else the default.")
    wins: Literal["min", "max"]
    group: list[str]
    leaders: list[RankedGroup] = Field(description="The best two groups or settings, by their mean last value.")
    out_of_the_running: list[str] = Field(description="Those with an arm that has failed or is not finite.")
    groups: list[RankedGroup]
    arms: list[RankedArm]
    matching: dict[str, int] = Field(description="The full length of `groups` and `arms`, and how many have a curve.")
    drawn: list[Drawn]
    against: str | None
    finals: list[Final] = Field(description="Each arm's last value of the first metric, against that param.")
