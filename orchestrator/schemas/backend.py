"""All that can be asked of an installation. `Service` does it on the database, and the API's client over HTTP."""

from collections.abc import Iterator, Sequence
from typing import Protocol, Self

from orchestrator.progress import Progress, unwatched
from orchestrator.schemas.bodies import (
    AdoptBody,
    AmendBody,
    BranchBody,
    CleanBody,
    DeleteBody,
    ExportBody,
    HandoffBody,
    LabelBody,
    ReclaimBody,
    RehearseBody,
    RenameBody,
    ResealBody,
    RestartBody,
    RollbackBody,
    SubmitBody,
)
from orchestrator.schemas.filters import CurveQuery, EventQuery, LogQuery, ResultQuery, Search, Selection, UpdateQuery
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.views import (
    Adopted,
    ArmDetail,
    ArmResult,
    ArmSummary,
    CampaignDetail,
    Change,
    Curve,
    Deleted,
    EventView,
    Exported,
    Freed,
    HandedOff,
    InstallationView,
    LogPiece,
    Overview,
    Page,
    Pass,
    Plan,
    Rehearsed,
    ResultGroup,
    Timeline,
    UpdateView,
    Usage,
    VerifiedCheckpoint,
)


class Viewer(Protocol):
    def arms(
        self, names: Sequence[str] = (), cursor: str | None = None, limit: int = PAGE, which: Selection | None = None
    ) -> Page[ArmSummary]: ...

    def results(self, names: Sequence[str] = (), query: ResultQuery | None = None) -> list[ArmResult]: ...

    def result_groups(self, names: Sequence[str] = (), query: ResultQuery | None = None) -> list[ResultGroup]: ...

    def names(self, start: str = "") -> list[str]: ...

    def show(self, campaign: str, arm: str) -> ArmDetail: ...


class Backend(Viewer, Protocol):
    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None: ...

    def submit(self, body: SubmitBody) -> Plan: ...

    def rehearse(self, body: RehearseBody, progress: Progress = unwatched) -> list[Rehearsed]: ...

    def events(
        self, campaign: str, arm: str, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None
    ) -> Page[EventView]: ...

    def stream_events(self, after: int | None = None) -> Iterator[EventView]: ...

    def updates(
        self, campaign: str, arm: str, which: UpdateQuery, cursor: str | None = None, limit: int = PAGE
    ) -> Page[UpdateView]: ...

    def curves(self, campaign: str, arm: str, query: CurveQuery) -> list[Curve]: ...

    def logs(self, campaign: str, arm: str, query: LogQuery) -> LogPiece: ...

    def timeline(self, campaign: str, arm: str) -> Timeline: ...

    def overview(self, search: Search) -> Overview: ...

    def campaign(self, campaign: str, search: Search) -> CampaignDetail: ...

    def cancel(self, campaign: str, arm: str, now: bool = False) -> Change: ...

    def resume(self, campaign: str, arm: str) -> Change: ...

    def amend(self, campaign: str, arm: str, body: AmendBody) -> Change: ...

    def restart(self, campaign: str, arm: str, body: RestartBody) -> Change: ...

    def rollback(self, campaign: str, arm: str, body: RollbackBody) -> Change: ...

    def branch(self, campaign: str, arm: str, body: BranchBody) -> Plan: ...

    def label(self, campaign: str, arm: str, body: LabelBody) -> Change: ...

    def rename(self, campaign: str, arm: str, body: RenameBody) -> Change: ...

    def delete(self, body: DeleteBody) -> list[Deleted]: ...

    def disk_usage(self, names: Sequence[str] = ()) -> list[Usage]: ...

    def clean(self, body: CleanBody) -> list[Freed]: ...

    def verify(self, campaign: str, arm: str, quick: bool = False) -> list[VerifiedCheckpoint]: ...

    def reseal(self, campaign: str, arm: str, body: ResealBody) -> Change: ...

    def export(self, body: ExportBody) -> list[Exported]: ...

    def installation(self) -> InstallationView: ...

    def handoff(self, campaign: str, arm: str, body: HandoffBody, progress: Progress = unwatched) -> HandedOff: ...

    def adopt(self, body: AdoptBody, progress: Progress = unwatched) -> Adopted: ...

    def reclaim(self, campaign: str, arm: str, body: ReclaimBody) -> Change: ...

    def reindex(self, root: str) -> Pass: ...

    def tick(self, names: Sequence[str] = ()) -> Pass: ...
