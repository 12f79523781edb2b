"""What the command line needs. `Service` does it on the database, and the API's client over HTTP."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from orchestrator.service.bodies import AmendBody, ExportBody, LogQuery, RestartBody, SubmitBody, UpdateQuery
from orchestrator.service.views import (
    ArmDetail,
    ArmSummary,
    Change,
    EventView,
    Exported,
    ItemT,
    LogPiece,
    Page,
    Pass,
    Plan,
    UpdateView,
)

PAGE = 1000


class Backend(Protocol):
    def submit(self, body: SubmitBody) -> Plan: ...

    def arms(self, names: Sequence[str] = (), cursor: str | None = None, limit: int = PAGE) -> Page[ArmSummary]: ...

    def show(self, campaign: str, arm: str) -> ArmDetail: ...

    def updates(
        self, campaign: str, arm: str, which: UpdateQuery, cursor: str | None = None, limit: int = PAGE
    ) -> Page[UpdateView]: ...

    def events(self, campaign: str, arm: str, cursor: str | None = None, limit: int = PAGE) -> Page[EventView]: ...

    def logs(self, campaign: str, arm: str, query: LogQuery) -> LogPiece: ...

    def cancel(self, campaign: str, arm: str, now: bool = False) -> Change: ...

    def resume(self, campaign: str, arm: str) -> Change: ...

    def amend(self, campaign: str, arm: str, body: AmendBody) -> Change: ...

    def restart(self, campaign: str, arm: str, body: RestartBody) -> Change: ...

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
