"""The part of `Service` that only looks, without the import of all that acts."""

from collections.abc import Sequence

from orchestrator.schemas.filters import ResultQuery, Selection
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.views import ArmDetail, ArmResult, ArmSummary, Page, ResultGroup, ResultRow
from orchestrator.service.context import Context
from orchestrator.service.reports import arms, results


class LocalViewer:
    def __init__(self, context: Context) -> None:
        self._context = context

    def arms(
        self, names: Sequence[str] = (), cursor: str | None = None, limit: int = PAGE, which: Selection | None = None
    ) -> Page[ArmSummary]:
        return arms.arms(self._context, names, cursor, limit, which)

    def show(self, campaign: str, arm: str) -> ArmDetail:
        return arms.show(self._context, campaign, arm)

    def results(self, names: Sequence[str] = (), query: ResultQuery | None = None) -> list[ArmResult]:
        return results.results(self._rows(names, query), query or ResultQuery())

    def result_groups(self, names: Sequence[str] = (), query: ResultQuery | None = None) -> list[ResultGroup]:
        return results.groups(self._rows(names, query), query or ResultQuery())

    def names(self, start: str = "") -> list[str]:
        return arms.names_starting(self._context, start)

    def _rows(self, names: Sequence[str], query: ResultQuery | None) -> list[ResultRow]:
        return results.result_rows(self._context, arms.select_arms(self._context, names, query or ResultQuery()))
