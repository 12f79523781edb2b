"""The routes of an arm's logs."""

from typing import Annotated

from orchestrator.api.routing import ARM, Using, in_query, new_routers
from orchestrator.schemas.bodies import LogQuery
from orchestrator.schemas.views import LogPiece

reads, writes = new_routers()


@reads.get(f"{ARM}/logs")
def logs(campaign: str, arm: str, service: Using, query: Annotated[LogQuery, in_query(LogQuery)]) -> LogPiece:
    """The next piece of the arm's output, across allocations."""
    return service.logs(campaign, arm, query)
