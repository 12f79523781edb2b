"""All that a use case may use. Each is a plain function that takes this first, so a test can replace any part."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.clock import Clock
from orchestrator.model.history import History
from orchestrator.schedulers.base import Scheduler, Schedulers
from orchestrator.schedulers.choose import scheduler_for
from orchestrator.schemas.views import ArmSummary
from orchestrator.service.alerts import Alerts
from orchestrator.service.settings import InstallationSettings
from orchestrator.store import queries
from orchestrator.store.database import Database
from orchestrator.store.sketches import SketchMemory

if TYPE_CHECKING:
    from orchestrator.schemas.transfers import Aspirant, Elsewhere

_QUIET = 1.0  # seconds


class Refreshes:
    """Keeps many readers of one service from each doing the reconciler's work, and waiting for each other to.

    A lone reader has the arms brought up to date first. Once two overlap, all get what the background pass has
    indexed, until there is a quiet moment.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._turn = threading.Lock()
        self._until = -float("inf")

    def unless_crowded(self, refresh: Callable[[], object]) -> None:
        if self._clock.monotonic() < self._until or not self._turn.acquire(blocking=False):
            self._until = self._clock.monotonic() + _QUIET
            return
        try:
            refresh()
        finally:
            self._turn.release()


@dataclass(frozen=True)
class Context:
    settings: InstallationSettings
    actor: str  # the name under which changes go on record
    database: Database
    clock: Clock
    schedulers: Schedulers
    alerts: Alerts
    refreshes: Refreshes
    sketches: SketchMemory
    make_way: Callable[[], None] = lambda: None  # a pass calls it between arms, outside any transaction
    ask_elsewhere: "Callable[[list[Aspirant]], Elsewhere] | None" = None  # for a caller that knows other clusters

    def scheduler_of(self, history: History) -> Scheduler:
        return self.schedulers(history.spec.scheduler, history.site)

    def arm_id(self, campaign: str, arm: str) -> int:
        with self.database.read() as session:
            return queries.get_arm(session, campaign, arm).id

    def summaries(self, arm_ids: Sequence[int]) -> dict[int, ArmSummary]:
        with self.database.read() as session:
            return queries.summaries(session, arm_ids, self.clock.now())


def open_context(
    settings: InstallationSettings, actor: str, *, clock: Clock | None = None, schedulers: Schedulers = scheduler_for
) -> Context:
    """Opens the database, which the caller closes."""
    clock, database = clock or Clock(), Database(settings.database())
    alerts = Alerts(database, clock, settings.alerts.get_secret_value().split())
    return Context(settings, actor, database, clock, schedulers, alerts, Refreshes(clock), SketchMemory())
