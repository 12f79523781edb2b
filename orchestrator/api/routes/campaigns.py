"""The routes that take a campaign, or sum campaigns up."""

from typing import Annotated

from fastapi import Response

from orchestrator.api.routing import Using, in_query, new_routers
from orchestrator.schemas.bodies import RehearseBody, Search, SubmitBody
from orchestrator.schemas.views import CampaignDetail, Overview, Plan, Rehearsed

reads, writes = new_routers()
Searching = Annotated[Search, in_query(Search)]


@reads.get("/overview")
def overview(service: Using, search: Searching) -> Overview:
    """The arms that need attention, the campaigns, and the first arms, searched and sorted."""
    return service.overview(search)


@reads.get("/campaigns/{campaign}")
def campaign(campaign: str, service: Using, search: Searching) -> CampaignDetail:
    """A campaign's arms, with the params that differ between them."""
    return service.campaign(campaign, search)


@writes.post("/campaigns", responses={201: {"model": Plan, "description": "At least one new arm was recorded."}})
def submit(body: SubmitBody, service: Using, response: Response) -> Plan:
    """Record and queue the arms of a campaign. Submitting the same arms again queues nothing."""
    plan = service.submit(body)
    if not plan.dry_run and any(arm.new for arm in plan.arms):
        response.status_code = 201
    return plan


@writes.post("/rehearsals")
def rehearse(body: RehearseBody, service: Using) -> list[Rehearsed]:
    """Train a few updates with and without a stop, in a scratch folder, and compare. It waits for the jobs."""
    return service.rehearse(body)
