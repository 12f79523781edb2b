"""The routes that only read."""

import re
from typing import Annotated
from urllib.parse import quote

from fastapi import Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from orchestrator.api.wiring import ARM, Paging, Using, in_query, new_router
from orchestrator.schemas.backend import every
from orchestrator.schemas.bodies import CurveQuery, EventQuery, LogQuery, Search, UpdateQuery
from orchestrator.schemas.reports import CampaignDetail, Curve, Overview, Timeline
from orchestrator.schemas.views import ArmDetail, ArmSummary, EventView, InstallationView, LogPiece, UpdateView
from orchestrator.service.csv_text import updates_as_csv

router = new_router("Looking")
Updates = Annotated[UpdateQuery, in_query(UpdateQuery)]
Events = Annotated[EventQuery, in_query(EventQuery)]
Searching = Annotated[Search, in_query(Search)]


class Me(BaseModel):
    name: str
    may_write: bool


@router.get("/me")
def me(request: Request) -> Me:
    """Whose token this is."""
    return Me.model_validate(request.state.caller, from_attributes=True)


@router.get("/overview")
def overview(service: Using, search: Searching) -> Overview:
    """The arms that need attention, the campaigns, and the first arms, searched and sorted."""
    return service.overview(search)


@router.get("/campaigns/{campaign}")
def campaign(campaign: str, service: Using, search: Searching) -> CampaignDetail:
    """A campaign's arms, with the params that differ between them."""
    return service.campaign(campaign, search)


@router.get("/arms")
def arms(service: Using, paging: Paging, name: Annotated[list[str] | None, Query()] = None) -> list[ArmSummary]:
    """All arms, or those that each `name` means: CAMPAIGN/ARM, a campaign, a short name or a job id."""
    return paging.items(service.arms(name or (), paging.cursor, paging.limit))


@router.get(ARM)
def show(campaign: str, arm: str, service: Using) -> ArmDetail:
    """An arm with its attempts, allocations and checkpoints."""
    return service.show(campaign, arm)


@router.get(f"{ARM}/updates")
def updates(campaign: str, arm: str, service: Using, paging: Paging, which: Updates) -> list[UpdateView]:
    """Each update once. With `points`, a sample of them, in one page."""
    return paging.items(service.updates(campaign, arm, which, paging.cursor, paging.limit))


@router.get(f"{ARM}/updates.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def updates_csv(campaign: str, arm: str, service: Using, which: Updates) -> StreamingResponse:
    """The same as a file, with a column for each metric."""
    names = service.metric_names(campaign, arm, which)
    rows = every(lambda cursor: service.updates(campaign, arm, which, cursor, 10_000))
    file = f"{campaign}-{arm}.csv"
    disposition = f"attachment; filename=\"{re.sub(r'[^A-Za-z0-9._-]', '_', file)}\"; filename*=UTF-8''{quote(file)}"
    return StreamingResponse(
        updates_as_csv(names, rows), headers={"Content-Disposition": disposition}, media_type="text/csv"
    )


@router.get(f"{ARM}/curves")
def curves(campaign: str, arm: str, service: Using, query: Annotated[CurveQuery, in_query(CurveQuery)]) -> list[Curve]:
    """Metrics for drawing: one curve across resumes, with the redone updates apart."""
    return service.curves(campaign, arm, query)


@router.get(f"{ARM}/timeline")
def timeline(campaign: str, arm: str, service: Using) -> Timeline:
    """What each allocation was doing when, and the goodput."""
    return service.timeline(campaign, arm)


@router.get(f"{ARM}/events")
def events(campaign: str, arm: str, service: Using, paging: Paging, which: Events) -> list[EventView]:
    """What happened to the arm, in order."""
    return paging.items(service.events(campaign, arm, paging.cursor, paging.limit, which))


@router.get("/events")
def all_events(service: Using, paging: Paging, which: Events) -> list[EventView]:
    """The events of all arms. An event's id is also a cursor."""
    return paging.items(service.all_events(paging.cursor, paging.limit, which))


@router.get(f"{ARM}/logs")
def logs(campaign: str, arm: str, service: Using, query: Annotated[LogQuery, in_query(LogQuery)]) -> LogPiece:
    """The next piece of the arm's output, across allocations."""
    return service.logs(campaign, arm, query)


@router.get("/installation")
def installation(service: Using) -> InstallationView:
    """The name to give as `to` when an arm is handed off to here."""
    return service.installation()
