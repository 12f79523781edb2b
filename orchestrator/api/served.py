"""What the routes need of that which they serve: one installation's `Service`, or several installations as one."""

from collections.abc import Callable
from typing import Protocol

from orchestrator.schemas.backend import Backend
from orchestrator.schemas.bodies import MoveBody
from orchestrator.schemas.comparison import CampaignComparison, ComparisonQuery
from orchestrator.schemas.differences import ArmDifferences
from orchestrator.schemas.filters import EventQuery, UpdateQuery
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.shares import Statistics
from orchestrator.schemas.views import ClusterView, EventView, Moved, Page
from orchestrator.service.alerts import Alerts
from orchestrator.service.tokens import Tokens


class Served(Backend, Protocol):
    alerts: Alerts
    tokens: Tokens

    def acting_as(self, actor: str) -> "Served": ...

    def reconcile(self, *, ask: bool, make_way: Callable[[], None]) -> None: ...

    def all_events(
        self, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None
    ) -> Page[EventView]: ...

    def newest_event(self) -> int: ...

    def metric_names(self, campaign: str, arm: str, which: UpdateQuery) -> list[str]: ...

    def compare(self, campaign: str, query: ComparisonQuery) -> CampaignComparison: ...

    def differences(self, left: str, right: str, *, with_code: bool) -> ArmDifferences: ...

    def clusters(self) -> list[ClusterView]: ...

    def move(self, campaign: str, arm: str, body: MoveBody) -> Moved: ...

    def statistics(self) -> Statistics: ...
