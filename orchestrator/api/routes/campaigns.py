"""The routes that take a campaign, or many arms at once."""

from typing import Annotated

from fastapi import Request, Response

from orchestrator.api.routing import Names, Using, in_query, new_routers
from orchestrator.schemas.bodies import CleanBody, DeleteBody, RehearseBody, SubmitBody
from orchestrator.schemas.comparison import CampaignComparison, ComparisonQuery
from orchestrator.schemas.differences import ArmDifferences
from orchestrator.schemas.filters import ResultQuery, Search
from orchestrator.schemas.spreadsheets import results_as_csv
from orchestrator.schemas.views import (
    ArmResult,
    CampaignDetail,
    Deleted,
    Freed,
    Overview,
    Plan,
    Rehearsed,
    ResultGroup,
    Usage,
)

reads, writes = new_routers()
Searching = Annotated[Search, in_query(Search)]
Comparing = Annotated[ResultQuery, in_query(ResultQuery)]


@reads.get("/overview")
def overview(service: Using, search: Searching) -> Overview:
    """The arms that need attention, the campaigns, and the first arms, searched and sorted."""
    return service.overview(search)


@reads.get("/campaigns/{campaign}")
def campaign(campaign: str, service: Using, search: Searching) -> CampaignDetail:
    """A campaign's arms, with the params that differ between them."""
    return service.campaign(campaign, search)


@reads.get("/campaigns/{campaign}/comparison")
def comparison(
    campaign: str, service: Using, query: Annotated[ComparisonQuery, in_query(ComparisonQuery)]
) -> CampaignComparison:
    """A campaign's arms and groups, ranked by a metric, with the groups' curves."""
    return service.compare(campaign, query)


@reads.get("/differences")
def differences(left: str, right: str, service: Using, request: Request) -> ArmDifferences:
    """What differs between two arms, each as CAMPAIGN/ARM. Only a write token is shown the text of the code."""
    return service.differences(left, right, with_code=request.state.caller.may_write)


@reads.get("/results")
def results(service: Using, query: Comparing, name: Names = None) -> list[ArmResult]:
    """One row for each arm, with each metric's last value."""
    return service.results(name or (), query)


@reads.get("/results.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def results_csv(service: Using, query: Comparing, name: Names = None) -> Response:
    """The same as a file, with a column for each param and metric."""
    table = "".join(results_as_csv(service.results(name or (), query)))
    return Response(table, headers={"Content-Disposition": 'attachment; filename="results.csv"'}, media_type="text/csv")


@reads.get("/results/groups")
def result_groups(service: Using, query: Comparing, name: Names = None) -> list[ResultGroup]:
    """One row for each setting, with the mean and spread over its seeds, best first."""
    return service.result_groups(name or (), query)


@reads.get("/usage")
def disk_usage(service: Using, name: Names = None) -> list[Usage]:
    """The space that each arm takes, by kind."""
    return service.disk_usage(name or ())


@reads.get("/names")
def names(service: Using, start: str = "") -> list[str]:
    """The names of campaigns and arms that start so."""
    return service.names(start)


@writes.post("/deletions")
def delete_arms(body: DeleteBody, service: Using) -> list[Deleted]:
    """Remove arms that have no job, with their files and records. If one cannot go, none does."""
    return service.delete(body)


@writes.post("/cleanings")
def clean(body: CleanBody, service: Using) -> list[Freed]:
    """Free the space that nothing needs."""
    return service.clean(body)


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
