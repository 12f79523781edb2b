"""The events: in pages, and as they happen, in a stream that resumes from the last one seen."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Header, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from starlette.concurrency import run_in_threadpool

from orchestrator.api.routing import ARM, Paging, Using, in_query, new_routers
from orchestrator.errors import UnavailableError
from orchestrator.schemas.filters import EventQuery
from orchestrator.schemas.views import EventView

reads, writes = new_routers()
_POLL = 0.5
_RETRY = 2000  # milliseconds before a browser reconnects
Events = Annotated[EventQuery, in_query(EventQuery)]


@reads.get(f"{ARM}/events")
def events(campaign: str, arm: str, service: Using, paging: Paging, which: Events) -> list[EventView]:
    """What happened to the arm, in order."""
    return paging.items(service.events(campaign, arm, paging.cursor, paging.limit, which))


@reads.get("/events")
def all_events(service: Using, paging: Paging, which: Events) -> list[EventView]:
    """The events of all arms. An event's id is also a cursor."""
    return paging.items(service.all_events(paging.cursor, paging.limit, which))


def _last_seen(
    service: Using,
    response: Response,
    after: Annotated[int | None, Query(ge=0, lt=10**15, description="The last id seen; 0 for all events.")] = None,
    last_event_id: Annotated[int | None, Header(ge=0, lt=10**15, description="The same, and it wins.")] = None,
) -> int:
    """A dependency, since that runs before the answer begins and can still fail with a status."""
    response.headers["Cache-Control"] = "no-store"
    given = after if last_event_id is None else last_event_id
    return service.newest_event() if given is None else given


@reads.get("/events/stream", response_class=EventSourceResponse)
async def stream_events(
    request: Request, service: Using, last: Annotated[int, Depends(_last_seen)]
) -> AsyncIterator[ServerSentEvent]:
    """Each message has an event's id, and the event as JSON. With no id given, it starts with the next event."""
    yield ServerSentEvent(id=str(last), retry=_RETRY)  # so that a reader who has seen no event yet can resume too
    while not request.app.state.closing():
        try:
            page = await run_in_threadpool(service.all_events, str(last))
            if await run_in_threadpool(request.app.state.doorkeeper.identify, request) is None:
                return  # revoked
        except UnavailableError:
            return
        for event in page.items:
            yield ServerSentEvent(id=str(last := event.id), data=event)
        if not page.cursor:
            await asyncio.sleep(_POLL)
