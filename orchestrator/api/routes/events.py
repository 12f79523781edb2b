"""The events: in pages, and as they happen, in a stream that resumes from the last one seen."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Header, Query, Request
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from orchestrator.api.routing import ARM, Paging, Using, in_query, new_routers
from orchestrator.errors import UnavailableError
from orchestrator.schemas.bodies import EventQuery
from orchestrator.schemas.views import EventView
from orchestrator.service.service import Service

reads, writes = new_routers()
MEDIA_TYPE = "text/event-stream"
KEEP_ALIVE = 15.0
_POLL = 0.5
Events = Annotated[EventQuery, in_query(EventQuery)]


@reads.get(f"{ARM}/events")
def events(campaign: str, arm: str, service: Using, paging: Paging, which: Events) -> list[EventView]:
    """What happened to the arm, in order."""
    return paging.items(service.events(campaign, arm, paging.cursor, paging.limit, which))


@reads.get("/events")
def all_events(service: Using, paging: Paging, which: Events) -> list[EventView]:
    """The events of all arms. An event's id is also a cursor."""
    return paging.items(service.all_events(paging.cursor, paging.limit, which))


@reads.get("/events/stream", response_class=StreamingResponse, responses={200: {"content": {MEDIA_TYPE: {}}}})
def stream_events(
    request: Request,
    service: Using,
    after: Annotated[int | None, Query(ge=0, lt=10**15, description="The last id seen; 0 for all events.")] = None,
    last_event_id: Annotated[int | None, Header(ge=0, lt=10**15, description="The same, and it wins.")] = None,
) -> StreamingResponse:
    """Each message has an event's id, and the event as JSON. With no id given, it starts with the next event."""
    start = after if last_event_id is None else last_event_id
    if start is None:
        start = max((event.id for event in service.all_events(which=EventQuery(tail=1)).items), default=0)
    return StreamingResponse(
        _follow(request, service, start), media_type=MEDIA_TYPE, headers={"X-Accel-Buffering": "no"}
    )


async def _follow(request: Request, service: Service, last: int) -> AsyncIterator[str]:
    yield f"retry: 2000\nid: {last}\n\n"  # so that a reader who has seen no event yet can resume too
    spoke = time.monotonic()
    while not request.app.state.closing():
        try:
            page = await run_in_threadpool(service.all_events, str(last))
            if await run_in_threadpool(request.app.state.doorkeeper.identify, request) is None:
                return  # revoked
        except UnavailableError:
            return
        if page.items or time.monotonic() - spoke > KEEP_ALIVE:
            yield "".join(f"id: {event.id}\ndata: {event.model_dump_json()}\n\n" for event in page.items) or ":\n\n"
            last, spoke = page.items[-1].id if page.items else last, time.monotonic()
        if not page.cursor:
            await asyncio.sleep(_POLL)
