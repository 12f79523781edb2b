"""The tables. Times are seconds since the epoch, because SQLite keeps no time zones."""

from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    event,
    false,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from orchestrator.model.records import Outcome, State

# SQLite counts rows by itself only in a column declared INTEGER, which has 64 bits there.
_Whole = BigInteger().with_variant(Integer(), "sqlite")


def _one_of(column: str, words: list[str]) -> CheckConstraint:
    return CheckConstraint(f"{column} IN ({', '.join(map(repr, words))})", name=column)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )
    type_annotation_map: ClassVar = {int: _Whole, str: Text, float: Double, dict[str, Any]: JSON, list[str]: JSON}


class InstallationRow(Base):
    """One row: the name by which bundles and receipts know this database."""

    __tablename__ = "installation"

    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str]


class PollRow(Base):
    """When a Slurm queue was last asked with no special cause, by any process."""

    __tablename__ = "polls"

    queue: Mapped[str] = mapped_column(primary_key=True)
    asked_at: Mapped[float]


class CampaignRow(Base):
    __tablename__ = "campaigns"

    id: Mapped[str] = mapped_column(primary_key=True)  # a UUID
    name: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[float]


class ArmRow(Base):
    __tablename__ = "arms"
    __table_args__ = (UniqueConstraint("campaign_id", "name"), _one_of("state", [state.value for state in State]))

    id: Mapped[int] = mapped_column(primary_key=True)
    campaign_id: Mapped[str] = mapped_column(ForeignKey("campaigns.id"))
    name: Mapped[str] = mapped_column(index=True)
    directory: Mapped[str] = mapped_column(unique=True)
    digest: Mapped[str] = mapped_column(index=True)
    record: Mapped[dict[str, Any]] = mapped_column(deferred=True)  # arm.json
    spec: Mapped[dict[str, Any]] = mapped_column(deferred=True)  # with its amendments
    created_at: Mapped[float]

    state: Mapped[str]
    reason: Mapped[str]
    last_update: Mapped[int] = mapped_column(default=0)
    until: Mapped[int | None]
    metrics: Mapped[dict[str, Any]] = mapped_column(default=dict)
    seconds_per_update: Mapped[float | None]
    after_state: Mapped[str | None]  # of its `after` command, once it is complete
    after_reason: Mapped[str | None]

    # So that a list of arms can be searched, sorted and summed without opening any.
    params: Mapped[dict[str, Any]] = mapped_column(deferred=True, default=dict)  # with the seed; secrets masked
    loss: Mapped[float | None]  # null unless it is finite
    next_step: Mapped[str | None]  # for one that needs a person
    setback: Mapped[str | None]  # a failure that it is recovering from
    heard_at: Mapped[float | None]  # when its running job last gave news
    silent_at: Mapped[float | None]  # when more is overdue
    updated_at: Mapped[float | None]  # when its newest update was trained
    changed_at: Mapped[float] = mapped_column(default=0.0)
    gpus: Mapped[int] = mapped_column(default=0)  # that it holds now
    gpu_seconds: Mapped[float] = mapped_column(default=0.0)  # up to changed_at

    # See forecasts.py.
    scheduler_start: Mapped[float | None]  # of its waiting job, by the scheduler's estimate
    forecast_from: Mapped[float | None]  # its job's start by its own waits, or when it last trained
    forecast_seconds: Mapped[float | None]  # from that, or from the scheduler's start, to its last update
    dropped_shapes: Mapped[dict[str, Any]] = mapped_column(deferred=True, default=dict, server_default="{}")  # and why

    family: Mapped[str | None]  # of an arm of a grid: its name in the file
    tags: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    note: Mapped[str | None]
    archived: Mapped[bool] = mapped_column(default=False, server_default=false())
    evaluations: Mapped[dict[str, Any]] = mapped_column(default=dict, server_default="{}")  # how many in each state
    # What `results` needs. Null while it trains, and until someone has asked.
    results: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True), deferred=True)

    bound: Mapped[bool] = mapped_column(default=False)  # its directory has been made, and is never made again
    active: Mapped[bool] = mapped_column(default=True, index=True)  # the reconciler must look at it
    rest: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True), deferred=True)  # see unchanged.py
    asked_at: Mapped[float] = mapped_column(default=0.0)  # when its scheduler was last asked about it
    requests_read: Mapped[int] = mapped_column(default=0)
    version: Mapped[int] = mapped_column(default=0)  # rises with every change, for conditional updates

    campaign: Mapped[CampaignRow] = relationship(lazy="joined", innerjoin=True)
    attempts: Mapped[list["AttemptRow"]] = relationship(order_by="AttemptRow.number")

    @property
    def full_name(self) -> str:
        return f"{self.campaign.name}/{self.name}"


class RecordRow(Base):
    """One of an arm's requests, or a record of one of its allocations."""

    __tablename__ = "records"

    arm_id: Mapped[int] = mapped_column(ForeignKey("arms.id"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)  # its path in the arm's folder
    content: Mapped[dict[str, Any]]


class IdentityRow(Base):
    """Whose a pair of science and code is. An arm that was allowed as a duplicate has no row."""

    __tablename__ = "identities"

    digest: Mapped[str] = mapped_column(primary_key=True)
    code_digest: Mapped[str] = mapped_column(primary_key=True)
    arm_id: Mapped[int] = mapped_column(ForeignKey("arms.id"))

    arm: Mapped[ArmRow] = relationship()


class AttemptRow(Base):
    __tablename__ = "attempts"
    __table_args__ = (
        UniqueConstraint("arm_id", "number"),
        Index("ix_attempts_one_live", "arm_id", unique=True, sqlite_where=text("live")),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    arm_id: Mapped[int] = mapped_column(ForeignKey("arms.id"))
    number: Mapped[int]
    live: Mapped[bool] = mapped_column(default=True)
    contract: Mapped[dict[str, Any]] = mapped_column(default=dict)
    total: Mapped[int | None]  # the script's own number of updates
    metric_names: Mapped[list[str]] = mapped_column(default=list)
    adoptions: Mapped[int] = mapped_column(default=0)  # that its checkpoints have been brought up to date with

    allocations: Mapped[list["AllocationRow"]] = relationship(order_by="AllocationRow.number")
    checkpoints: Mapped[list["CheckpointRow"]] = relationship(
        order_by="[CheckpointRow.number, CheckpointRow.id]", cascade="all, delete-orphan"
    )
    evaluations: Mapped[list["EvaluationRow"]] = relationship(order_by="EvaluationRow.number")


@event.listens_for(AttemptRow.__table__, "before_create")
def _one_live_on_postgresql(table: Table, *_: object, **__: object) -> None:
    """Said only now, since the mere option would have every command import that dialect."""
    (index,) = table.indexes
    index.dialect_kwargs["postgresql_where"] = text("live")


class AllocationRow(Base):
    __tablename__ = "allocations"
    __table_args__ = (
        UniqueConstraint("attempt_id", "number"),
        _one_of("outcome", [outcome.value for outcome in Outcome]),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    attempt_id: Mapped[int] = mapped_column(ForeignKey("attempts.id"))
    number: Mapped[int]
    token: Mapped[str] = mapped_column(unique=True)
    purpose: Mapped[str] = mapped_column(default="train")
    job_id: Mapped[str | None] = mapped_column(index=True)
    nodes: Mapped[str | None]
    gpus: Mapped[int] = mapped_column(default=0)  # on all nodes
    outcome: Mapped[str | None]
    reason: Mapped[str | None]
    failed_rank: Mapped[int | None]
    failed_node: Mapped[str | None]
    log: Mapped[list[str]] = mapped_column(default=list)
    scheduler_state: Mapped[str | None]
    scheduler_reason: Mapped[str | None]
    time_limit: Mapped[float | None]  # of its job, as the scheduler last gave it
    shape: Mapped[int | None]  # among those that the arm has now
    differs: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))  # from the arm's own shape
    in_place: Mapped[bool] = mapped_column(default=False, server_default=false())
    stood_aside: Mapped[bool] = mapped_column(default=False, server_default=false())
    queued_at: Mapped[float]
    eligible_at: Mapped[float | None]  # when it began to wait for nodes
    started_at: Mapped[float | None]
    training_at: Mapped[float | None]
    ended_at: Mapped[float | None]

    resumed_from: Mapped[int | None]  # 0 for a fresh start; null if it never launched its command
    first_update: Mapped[int | None]
    last_update: Mapped[int | None]
    first_update_at: Mapped[float | None]
    last_update_at: Mapped[float | None]
    longest_pause: Mapped[float] = mapped_column(default=0.0, server_default="0")  # between two updates
    counts_until: Mapped[int | None]  # its updates beyond this were not saved, or were trained again
    saves: Mapped[list[list[float]]] = mapped_column(JSON, deferred=True, default=list)  # update, end, seconds
    journal_offset: Mapped[int] = mapped_column(default=0)

    heartbeat: Mapped[int | None]
    heartbeat_at: Mapped[float | None]  # when that count was first seen
    suspected_at: Mapped[float | None]

    @property
    def pace(self) -> float | None:
        """Seconds for each update."""
        updates = (self.last_update or 0) - (self.first_update or 0)
        return ((self.last_update_at or 0.0) - (self.first_update_at or 0.0)) / updates if updates else None


class CheckpointRow(Base):
    __tablename__ = "checkpoints"
    __table_args__ = (UniqueConstraint("attempt_id", "path"), _one_of("status", ["valid", "invalid", "unverified"]))

    id: Mapped[int] = mapped_column(primary_key=True)
    attempt_id: Mapped[int] = mapped_column(ForeignKey("attempts.id"))
    number: Mapped[int]  # of its update
    path: Mapped[str]
    status: Mapped[str]
    size: Mapped[int | None]
    problems: Mapped[list[str]] = mapped_column(default=list)


class EvaluationRow(Base):
    __tablename__ = "evaluations"

    attempt_id: Mapped[int] = mapped_column(ForeignKey("attempts.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    of_update: Mapped[int]
    state: Mapped[str]
    reason: Mapped[str]
    job_id: Mapped[str | None] = mapped_column(index=True)
    metrics: Mapped[dict[str, Any]] = mapped_column(default=dict)
    counts: Mapped[bool] = mapped_column(default=True)  # its checkpoint has been neither set aside nor replaced
    merged_into: Mapped[int | None]  # the allocation whose update has its metrics too


class UpdateRow(Base):
    __tablename__ = "updates"
    __table_args__: ClassVar = {"sqlite_with_rowid": False}  # type: ignore[misc]

    allocation_id: Mapped[int] = mapped_column(ForeignKey("allocations.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    time: Mapped[float]
    metrics: Mapped[dict[str, Any]]  # NaN and infinities as words


class BucketRow(Base):
    """The extremes and sums of each metric over a range of an allocation's updates."""

    __tablename__ = "buckets"

    allocation_id: Mapped[int] = mapped_column(ForeignKey("allocations.id"), primary_key=True)
    width: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)  # it starts at update number * width
    stats: Mapped[dict[str, Any]]


class SketchRow(Base):
    """One metric of an arm that has stopped. See sketches.py."""

    __tablename__ = "sketches"

    id: Mapped[int] = mapped_column(primary_key=True)  # a metric's name may be too long for an index
    arm_id: Mapped[int] = mapped_column(ForeignKey("arms.id"), index=True)
    metric: Mapped[str]
    figures: Mapped[list[Any]] = mapped_column(JSON)
    outline: Mapped[list[Any]] = mapped_column(JSON)


class EventRow(Base):
    """Writers take turns, so events are committed in the order of their ids, and a reader's cursor skips none."""

    __tablename__ = "events"
    __table_args__: ClassVar = {"sqlite_autoincrement": True}  # type: ignore[misc]  # or a deleted arm's ids come again

    id: Mapped[int] = mapped_column(primary_key=True)
    arm_id: Mapped[int] = mapped_column(ForeignKey("arms.id"), index=True)
    time: Mapped[float]
    kind: Mapped[str]
    message: Mapped[str]
    attempt: Mapped[int | None]
    allocation: Mapped[int | None]
    by: Mapped[str | None]
    alert: Mapped[str | None] = mapped_column(index=True)  # what kind of alert it is, if it is one


class AlertTargetRow(Base):
    """A place in the events, which are the outbox: those after it have yet to be sent there."""

    __tablename__ = "alert_targets"

    digest: Mapped[str] = mapped_column(primary_key=True)  # of its URL, which is a secret
    since: Mapped[float]
    sent_until: Mapped[int]
    failures: Mapped[int] = mapped_column(default=0)
    retry_at: Mapped[float] = mapped_column(default=0.0)
    claimed_until: Mapped[float] = mapped_column(default=0.0)


class TokenRow(Base):
    __tablename__ = "tokens"
    __table_args__ = (_one_of("scope", ["read", "write"]),)

    name: Mapped[str] = mapped_column(primary_key=True)  # never used again, since events name it
    digest: Mapped[str] = mapped_column(unique=True)
    scope: Mapped[str]
    created_at: Mapped[float]
    created_by: Mapped[str]
    revoked_at: Mapped[float | None]
    revoked_by: Mapped[str | None]


class SignInRow(Base):
    """A browser's cookie, or the code of a printed link. It lasts no longer than its token."""

    __tablename__ = "sign_ins"

    digest: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    token_digest: Mapped[str]
    expires_at: Mapped[float]
