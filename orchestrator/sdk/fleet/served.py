"""What `serve` shows and controls on a machine with clusters over SSH. Tokens and alerts stay this machine's own."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from copy import copy
from functools import partial
from typing import Any

from orchestrator.api.served import Served
from orchestrator.schemas.comparison import CampaignComparison, ComparisonQuery
from orchestrator.schemas.differences import ArmDifferences
from orchestrator.schemas.filters import EventQuery, UpdateQuery
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.shares import Statistics
from orchestrator.schemas.views import ClusterView, EventView, Page
from orchestrator.sdk.fleet import comparison, overview
from orchestrator.sdk.fleet.attendant import Attendant
from orchestrator.sdk.fleet.backend import Fleet
from orchestrator.sdk.fleet.events import EventLog
from orchestrator.sdk.ssh.wire import ACTOR
from orchestrator.service.service import Service
from trainonce.errors import TrainonceError

log = logging.getLogger(__name__)
_SHORTEST_TICK = 2.0  # seconds


@contextmanager
def serving(fleet: Fleet, own: Service) -> Iterator[Served]:
    """It logs in first, which is the one time that ssh may ask for a password or a code."""
    roster, events, stop = fleet.roster, EventLog(fleet.roster), threading.Event()
    interval = max(_SHORTEST_TICK, roster.settings.seconds_between_polls)
    attendants = {member: Attendant(member, fleet.surveyor, events, interval) for member in roster.chosen}
    with fleet:
        roster.side_by_side(attendants, lambda member: attendants[member].visit())
        for member in roster.remotes.values():
            assert member.remote is not None
            member.remote.host.prompts, member.attended = False, member in attendants
        for each in attendants.values():
            threading.Thread(target=each.attend, args=(stop,), daemon=True).start()
        threading.Thread(target=_tick, args=(fleet, interval, stop), daemon=True).start()  # a cut move loses nothing
        try:
            yield ServedFleet(fleet, own, events, [*attendants.values()])
        finally:
            stop.set()


def _tick(fleet: Fleet, interval: float, stop: threading.Event) -> None:
    """A problem that lasts is logged once. The attendants log outages."""
    told = set[str]()
    while not stop.wait(interval):
        try:
            done = fleet.tick()
            moves, problems = done.moves, done.problems
        except TrainonceError as error:
            moves, problems = [], [str(error)]
        except Exception:
            log.exception("A pass over the clusters failed.")
            continue
        told.update(str(member.outage) for member in fleet.roster.remotes.values())
        for line in (*moves, *(each for each in problems if each not in told)):
            log.warning("%s", line)
        told = set(problems)


class ServedFleet:
    def __init__(self, fleet: Fleet, own: Service, events: EventLog, attendants: Sequence[Attendant]) -> None:
        self.alerts, self.tokens, self.reconcile = own.alerts, own.tokens, own.reconcile
        self._fleet, self._events, self._attendants = fleet, events, attendants
        self._actor: str | None = None

    def __getattr__(self, method: str) -> Any:
        """The methods of a `Fleet`."""
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._as_the_actor, getattr(self._fleet, method))

    def acting_as(self, actor: str) -> "ServedFleet":
        """For one request, whose actions go on record under that name on every cluster."""
        self._want_news()
        acting = copy(self)
        acting._actor = actor
        return acting

    def all_events(
        self, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None
    ) -> Page[EventView]:
        self._want_news()  # a stream is one request
        return self._events.page(cursor, limit, which)

    def newest_event(self) -> int:
        return self._events.newest()

    def metric_names(self, campaign: str, arm: str, which: UpdateQuery) -> list[str]:
        return self._fleet.at(campaign, arm, lambda station: station.metric_names(campaign, arm, which))

    def compare(self, campaign: str, query: ComparisonQuery) -> CampaignComparison:
        return comparison.compare(self._fleet.roster, self._fleet.surveyor, campaign, query)

    def differences(self, left: str, right: str, *, with_code: bool) -> ArmDifferences:
        return comparison.differences(self._fleet.surveyor, left, right, with_code=with_code)

    def clusters(self) -> list[ClusterView]:
        return [each.view() for each in self._attendants if each.member.remote]

    def statistics(self) -> Statistics:
        return overview.statistics(self._fleet.roster, self._fleet.surveyor)

    def _want_news(self) -> None:
        for each in self._attendants:
            each.want_news()

    def _as_the_actor(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        context = copy_context()
        context.run(ACTOR.set, self._actor)
        return context.run(method, *arguments, **options)
