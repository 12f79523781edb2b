"""The `Backend` that works straight on the database. It only names the function that does each thing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from orchestrator.errors import BadInputError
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
    MoveBody,
    ReclaimBody,
    RehearseBody,
    RenameBody,
    ResealBody,
    RestartBody,
    RollbackBody,
    SubmitBody,
)
from orchestrator.schemas.comparison import CampaignComparison, ComparisonQuery
from orchestrator.schemas.differences import ArmDifferences
from orchestrator.schemas.filters import CurveQuery, EventQuery, LogQuery, Search, UpdateQuery
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.shares import Statistics
from orchestrator.schemas.views import (
    Adopted,
    CampaignDetail,
    Change,
    ClusterView,
    Curve,
    Deleted,
    EventView,
    Exported,
    Freed,
    HandedOff,
    InstallationView,
    LogPiece,
    Moved,
    Overview,
    Page,
    Pass,
    Plan,
    Rehearsed,
    Timeline,
    UpdateView,
    Usage,
    VerifiedCheckpoint,
)
from orchestrator.service import artifacts, control, housekeeping, moves, reconciler, reindex, rollback
from orchestrator.service.context import Context
from orchestrator.service.reports import arms, comparison, curves, differences, logs, overview, timeline
from orchestrator.service.reports.viewer import LocalViewer
from orchestrator.service.submit import branching, rehearsal, submission
from orchestrator.service.tokens import Tokens


class Service(LocalViewer):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.alerts = context.alerts
        self.tokens = Tokens(context.database, context.clock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._context.database.close()

    def submit(self, body: SubmitBody) -> Plan:
        return submission.submit(self._context, body)

    def rehearse(self, body: RehearseBody, progress: Progress = unwatched) -> list[Rehearsed]:
        return rehearsal.rehearse(self._context, body, progress)

    def events(
        self, campaign: str, arm: str, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None
    ) -> Page[EventView]:
        return arms.events(self._context, campaign, arm, cursor, limit, which)

    def stream_events(self, after: int | None = None) -> Iterator[EventView]:
        return arms.follow_events(self._context, after)

    def updates(
        self, campaign: str, arm: str, which: UpdateQuery, cursor: str | None = None, limit: int = PAGE
    ) -> Page[UpdateView]:
        return curves.updates(self._context, campaign, arm, which, cursor, limit)

    def curves(self, campaign: str, arm: str, query: CurveQuery) -> list[Curve]:
        return curves.curves(self._context, campaign, arm, query)

    def logs(self, campaign: str, arm: str, query: LogQuery) -> LogPiece:
        return logs.logs(self._context, campaign, arm, query)

    def timeline(self, campaign: str, arm: str) -> Timeline:
        return timeline.timeline(self._context, campaign, arm)

    def overview(self, search: Search) -> Overview:
        return overview.overview(self._context, search)

    def campaign(self, campaign: str, search: Search) -> CampaignDetail:
        return overview.campaign(self._context, campaign, search)

    def cancel(self, campaign: str, arm: str, now: bool = False) -> Change:
        return control.cancel(self._context, campaign, arm, now)

    def resume(self, campaign: str, arm: str) -> Change:
        return control.resume(self._context, campaign, arm)

    def amend(self, campaign: str, arm: str, body: AmendBody) -> Change:
        return control.amend(self._context, campaign, arm, body)

    def restart(self, campaign: str, arm: str, body: RestartBody) -> Change:
        return control.restart(self._context, campaign, arm, body)

    def rollback(self, campaign: str, arm: str, body: RollbackBody) -> Change:
        return rollback.rollback(self._context, campaign, arm, body)

    def branch(self, campaign: str, arm: str, body: BranchBody) -> Plan:
        return branching.branch(self._context, campaign, arm, body)

    def label(self, campaign: str, arm: str, body: LabelBody) -> Change:
        return housekeeping.label(self._context, campaign, arm, body)

    def rename(self, campaign: str, arm: str, body: RenameBody) -> Change:
        return housekeeping.rename(self._context, campaign, arm, body)

    def delete(self, body: DeleteBody) -> list[Deleted]:
        return housekeeping.delete(self._context, body)

    def disk_usage(self, names: Sequence[str] = ()) -> list[Usage]:
        return housekeeping.disk_usage(self._context, names)

    def clean(self, body: CleanBody) -> list[Freed]:
        return housekeeping.clean(self._context, body)

    def verify(self, campaign: str, arm: str, quick: bool = False) -> list[VerifiedCheckpoint]:
        return artifacts.verify(self._context, campaign, arm, quick)

    def reseal(self, campaign: str, arm: str, body: ResealBody) -> Change:
        return artifacts.reseal(self._context, campaign, arm, body)

    def export(self, body: ExportBody) -> list[Exported]:
        return artifacts.export(self._context, body)

    def installation(self) -> InstallationView:
        return moves.installation(self._context)

    def handoff(self, campaign: str, arm: str, body: HandoffBody, progress: Progress = unwatched) -> HandedOff:
        return moves.handoff(self._context, campaign, arm, body, progress)

    def adopt(self, body: AdoptBody, progress: Progress = unwatched) -> Adopted:
        return moves.adopt(self._context, body, progress)

    def reclaim(self, campaign: str, arm: str, body: ReclaimBody) -> Change:
        return moves.reclaim(self._context, campaign, arm, body)

    def reindex(self, root: str) -> Pass:
        return reindex.reindex(self._context, root)

    def tick(self, names: Sequence[str] = ()) -> Pass:
        return reconciler.tick(self._context, names)

    # The rest is for the API's server alone.

    def acting_as(self, actor: str) -> "Service":
        """The same service, whose actions go on record under another name."""
        return Service(replace(self._context, actor=actor))

    def reconcile(self, *, ask: bool, make_way: Callable[[], None] = lambda: None) -> None:
        reconciler.reconcile_active(replace(self._context, make_way=make_way), ask=ask)

    def all_events(
        self, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None
    ) -> Page[EventView]:
        return arms.all_events(self._context, cursor, limit, which)

    def newest_event(self) -> int:
        return arms.newest_event(self._context)

    def metric_names(self, campaign: str, arm: str, which: UpdateQuery) -> list[str]:
        return curves.metric_names(self._context, campaign, arm, which)

    def compare(self, campaign: str, query: ComparisonQuery) -> CampaignComparison:
        return comparison.compare(self._context, campaign, query)

    def differences(self, left: str, right: str, *, with_code: bool) -> ArmDifferences:
        return differences.differences(self._context, left, right, with_code=with_code)

    def clusters(self) -> list[ClusterView]:
        return []

    def move(self, campaign: str, arm: str, body: MoveBody) -> Moved:
        raise BadInputError(
            "The service reaches no cluster over SSH, so it has nowhere to move an arm to. On its host, run "
            "`trainonce cluster add NAME --ssh HOST`, and start it again. Or use `handoff` and `adopt`."
        )

    def statistics(self) -> Statistics:
        return overview.statistics(self._context)
