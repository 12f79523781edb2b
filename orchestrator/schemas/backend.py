"""What the command line needs. `Service` does it on the database, and the API's client over HTTP."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from orchestrator.progress import Progress, unwatched
from orchestrator.schemas.bodies import (
    AdoptBody,
    AmendBody,
    ExportBody,
    HandoffBody,
    LogQuery,
    ReclaimBody,
    RehearseBody,
    ResealBody,
    RestartBody,
    SubmitBody,
    UpdateQuery,
)
from orchestrator.schemas.views import (
    Adopted,
    ArmDetail,
    ArmSummary,
    Change,
    EventView,
    Exported,
    HandedOff,
    InstallationView,
    ItemT,
    LogPiece,
    Page,
    Pass,
    Plan,
    Rehearsed,
    UpdateView,
)

PAGE = 1000


class Viewer(Protocol):
    def arms(self, names: Sequence[str] = (), cursor: str | None = None, limit: int = PAGE) -> Page[ArmSummary]: ...

    def show(self, campaign: str, arm: str) -> ArmDetail: ...


class Backend(Viewer, Protocol):
    def submit(self, body: SubmitBody) -> Plan: ...

    def rehearse(self, body: RehearseBody, progress: Progress = unwatched) -> list[Rehearsed]: ...

    def updates(
        self, campaign: str, arm: str, which: UpdateQuery, cursor: str | None = None, limit: int = PAGE
    ) -> Page[UpdateView]: ...

    def events(self, campaign: str, arm: str, cursor: str | None = None, limit: int = PAGE) -> Page[EventView]: ...

    def logs(self, campaign: str, arm: str, query: LogQuery) -> LogPiece: ...

    def cancel(self, campaign: str, arm: str, now: bool = False) -> Change: ...

    def resume(self, campaign: str, arm: str) -> Change: ...

    def amend(self, campaign: str, arm: str, body: AmendBody) -> Change: ...

    def restart(self, campaign: str, arm: str, body: RestartBody) -> Change: ...

    def reseal(self, campaign: str, arm: str, body: ResealBody) -> Change: ...

    def installation(self) -> InstallationView: ...

    def handoff(self, campaign: str, arm: str, body: HandoffBody, progress: Progress = unwatched) -> HandedOff: ...

    def adopt(self, body: AdoptBody, progress: Progress = unwatched) -> Adopted: ...

    def reclaim(self, campaign: str, arm: str, body: ReclaimBody) -> Change: ...

    def export(self, body: ExportBody) -> list[Exported]: ...

    def reindex(self, root: str) -> Pass: ...

    def tick(self, names: Sequence[str] = ()) -> Pass: ...


def every(fetch: Callable[[str | None], Page[ItemT]]) -> Iterator[ItemT]:
    """The items of all pages."""
    page = fetch(None)
    yield from page.items
    while page.cursor:
        page = fetch(page.cursor)
        yield from page.items
