"""The use cases that change nothing."""

from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import select

from orchestrator.checkpoints.inspection import judge
from orchestrator.checkpoints.shape import shape_of
from orchestrator.model.records import State
from orchestrator.schemas.backend import PAGE
from orchestrator.schemas.bodies import CurveQuery, EventQuery, LogQuery, Search, UpdateQuery
from orchestrator.schemas.views import (
    ArmDetail,
    ArmSummary,
    CampaignDetail,
    Curve,
    EventView,
    LogPiece,
    Overview,
    Page,
    Timeline,
    UpdateView,
    VerifiedCheckpoint,
)
from orchestrator.service.core import Core
from orchestrator.service.reconciler import read_code
from orchestrator.service.reports import curves, overview
from orchestrator.service.reports.logs import read_logs
from orchestrator.service.reports.overview import Statistics
from orchestrator.service.reports.timeline import timeline
from orchestrator.store import queries
from orchestrator.store.queries import get_arm
from orchestrator.store.tables import ArmRow


class Looking(Core):
    def arms(self, names: Sequence[str] = (), cursor: str | None = None, limit: int = PAGE) -> Page[ArmSummary]:
        (after,) = queries.parse_cursor(cursor, 1)
        if names:
            ids = [arm_id for arm_id in self._find(names) if arm_id > after]
        else:
            with self._database.read() as session:
                ids = [
                    *session.scalars(select(ArmRow.id).where(ArmRow.id > after).order_by(ArmRow.id).limit(limit + 1))
                ]
        if cursor is None:
            self._crowd.unless_crowded(lambda: self.reconcile(names, ask=False))
        return Page(items=[*self._summaries(ids[:limit]).values()], cursor=str(ids[limit - 1]) if ids[limit:] else None)

    def show(self, campaign: str, arm: str) -> ArmDetail:
        self._refresh(campaign, arm)
        with self._database.read() as session:
            detail = queries.detail(session, get_arm(session, campaign, arm), self._clock.now())
        detail.code = read_code(Path(detail.directory)) if detail.state is State.FAILED else None
        return detail

    def updates(
        self, campaign: str, arm: str, which: UpdateQuery, cursor: str | None = None, limit: int = PAGE
    ) -> Page[UpdateView]:
        if not cursor:
            self._refresh(campaign, arm)
        with self._database.read() as session:
            return curves.updates(session, get_arm(session, campaign, arm), which, cursor, limit)

    def events(
        self, campaign: str, arm: str, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None
    ) -> Page[EventView]:
        if not (cursor or (which and which.tail)):
            self._refresh(campaign, arm)
        with self._database.read() as session:
            return queries.events(session, get_arm(session, campaign, arm), which or EventQuery(), cursor, limit)

    def all_events(
        self, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None
    ) -> Page[EventView]:
        with self._database.read() as session:
            return queries.events(session, None, which or EventQuery(), cursor, limit)

    def logs(self, campaign: str, arm: str, query: LogQuery) -> LogPiece:
        arm_id = self._id(campaign, arm)
        piece = read_logs(self._reconciler.open(arm_id), query)
        if not (piece.more or piece.ended):  # a follower must learn of a job that died without a word
            self._refresh(campaign, arm)
        return piece

    def overview(self, search: Search) -> Overview:
        with self._database.read() as session:
            return overview.overview(session, search, self._clock.now())

    def campaign(self, campaign: str, search: Search) -> CampaignDetail:
        with self._database.read() as session:
            return overview.campaign_detail(session, campaign, search, self._clock.now())

    def curves(self, campaign: str, arm: str, query: CurveQuery) -> list[Curve]:
        with self._database.read() as session:
            return curves.curves(session, queries.attempt_of(get_arm(session, campaign, arm), query.attempt), query)

    def metric_names(self, campaign: str, arm: str, which: UpdateQuery) -> list[str]:
        self._refresh(campaign, arm)
        with self._database.read() as session:
            return curves.names_in(queries.attempt_of(get_arm(session, campaign, arm), which.attempt), which)

    def timeline(self, campaign: str, arm: str) -> Timeline:
        with self._database.read() as session:
            return timeline(session, get_arm(session, campaign, arm), self._clock.now())

    def statistics(self) -> Statistics:
        with self._database.read() as session:
            return overview.gather(session, self._clock.now())

    def verify(self, campaign: str, arm: str, quick: bool = False) -> list[VerifiedCheckpoint]:
        directory = self._reconciler.open(self._id(campaign, arm)).attempts()[-1]
        found = shape_of(directory.history().spec).pattern.find(directory.paths.attempt(directory.attempt).output)
        reports = (judge(each.path, quick=quick) for each in reversed(found))
        return [VerifiedCheckpoint.model_validate({**vars(report), "path": str(report.path)}) for report in reports]

    def _refresh(self, campaign: str, arm: str) -> None:
        self._crowd.unless_crowded(lambda: self._reconciler.run([self._id(campaign, arm)]))
