"""The queries that the API takes: which arms, updates, events or lines are wanted."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.model.records import State

Number = Annotated[int, Field(ge=1, le=10**15)]


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)  # a command uses one or two of them


class Selection(_Query):
    state: list[State] = Field(default_factory=list, max_length=100, description="Only arms in one of these states.")
    tag: list[str] = Field(default_factory=list, max_length=100, description="Only arms with all of these tags.")
    where: list[Annotated[str, Field(max_length=500)]] = Field(
        default_factory=list, max_length=100, description="Only arms whose params meet all these, such as `lr=3e-4`."
    )
    archived: bool = Field(default=False, description="Also archived arms.")


class ResultQuery(Selection):
    sort: str | None = Field(default=None, max_length=500, description="A metric, whose best values come first.")
    reverse: bool = Field(default=False, description="Take the other end of that metric for the best.")


class Window(_Query):
    attempt: Number | None = Field(default=None, description="By default, the newest.")
    first: Number = Field(default=1, description="The first update.")
    last: Number | None = None
    metric: list[str] = Field(default_factory=list, max_length=100, description="Only these; by default, all.")


class UpdateQuery(Window):
    redone: bool = Field(default=False, description="Also those that do not count.")
    points: int | None = Field(
        default=None,
        ge=2,
        le=10_000,
        description="Downsample to about this many for each metric, with its spikes kept.",
    )


class CurveQuery(Window):
    points: int = Field(default=1000, ge=2, le=10_000)
    margins: bool = Field(default=False, description="Also the nearest point on each side, so that a line crosses it.")


class EventQuery(_Query):
    kind: list[str] = Field(default_factory=list, max_length=100, description="Only these kinds.")
    tail: int | None = Field(
        default=None, ge=1, le=10_000, description="Without a cursor: start this many from the end."
    )


class Search(_Query):
    search: str = Field(
        default="",
        max_length=500,
        description="Words of a name, tag, note, param, state or reason, a job id, or such as `lr=3e-4`.",
    )
    state: State | Literal["attention"] | None = None
    sort: Literal["activity", "name", "progress", "loss", "left", "gpu_hours"] = "activity"
    reverse: bool = False
    archived: bool = Field(default=False, description="Also archived arms.")
    limit: int = Field(default=50, ge=1, le=1000, description="For each list.")


class LogQuery(_Query):
    cursor: str | None = Field(default=None, pattern=r"^([0-9]{1,9}:){2}[0-9]{1,15}$")
    tail: int | None = Field(
        default=None, ge=0, le=10**9, description="Without a cursor: start this many lines from the end."
    )
    before: str | None = Field(
        default=None,
        pattern=r"^([0-9]{1,9}:){2}[0-9]{1,15}$",
        description="A piece's `start`: the `tail` lines before it.",
    )
    search: str = Field(default="", max_length=500, description="Only the lines that hold this, in any case.")
    rank: int = Field(default=0, ge=0, le=10**6, description="The node, or with `launch: rank` the rank.")
    attempt: Number | None = Field(default=None, description="By default, the newest.")
    allocation: Number | None = None
    evaluation: Number | None = Field(default=None, description="The update whose evaluation's log is wanted.")
    supervisor: bool = False
    gate: bool = Field(default=False, description="The gate's report, of the node `rank`.")
