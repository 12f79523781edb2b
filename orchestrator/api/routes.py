"""The routes under /api/v1."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.security import HTTPBearer

from orchestrator.api.problems import MEDIA_TYPE, ProblemDetails
from orchestrator.service.backend import PAGE
from orchestrator.service.service import Service
from orchestrator.service.views import (
    AmendBody,
    ArmDetail,
    ArmSummary,
    CancelBody,
    Change,
    EventView,
    ExportBody,
    Exported,
    ExportOptions,
    ItemT,
    LogPiece,
    LogQuery,
    Page,
    Pass,
    Plan,
    ReindexBody,
    RestartBody,
    SubmitBody,
    TickBody,
    UpdateQuery,
    UpdateView,
)

ARM = "/campaigns/{campaign}/arms/{arm}"
_PROBLEM: dict[str, Any] = {"model": ProblemDetails, "content": {MEDIA_TYPE: {}}}
router = APIRouter(
    prefix="/api/v1",
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the OpenAPI document; the app checks the token
    responses=dict.fromkeys((401, 404, 409, 422, 503), _PROBLEM),
)


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


class _Paging:
    """A list is a plain array. If there is more, the Link header has the address of the next page."""

    def __init__(
        self,
        request: Request,
        response: Response,
        cursor: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = PAGE,
    ) -> None:
        self.cursor = cursor
        self.limit = limit
        self._request = request
        self._response = response

    def items(self, page: Page[ItemT]) -> list[ItemT]:
        if page.cursor:
            query = self._request.url.include_query_params(cursor=page.cursor).query
            self._response.headers["Link"] = f'<{self._request.scope["raw_path"].decode()}?{query}>; rel="next"'
        return page.items


Using = Annotated[Service, Depends(_service)]
Paging = Annotated[_Paging, Depends()]


@router.post("/campaigns", responses={201: {"model": Plan, "description": "At least one new arm was recorded."}})
def submit(body: SubmitBody, service: Using, response: Response) -> Plan:
    """Record and queue the arms of a campaign. Submitting the same arms again queues nothing."""
    plan = service.submit(body)
    if not plan.dry_run and any(arm.new for arm in plan.arms):
        response.status_code = 201
    return plan


@router.get("/arms")
def arms(service: Using, paging: Paging, name: Annotated[list[str] | None, Query()] = None) -> list[ArmSummary]:
    """All arms, or those that each `name` means: CAMPAIGN/ARM, a campaign, a short name or a job id."""
    return paging.items(service.arms(name or (), paging.cursor, paging.limit))


@router.get(ARM)
def show(campaign: str, arm: str, service: Using) -> ArmDetail:
    return service.show(campaign, arm)


@router.get(f"{ARM}/updates")
def updates(
    campaign: str,
    arm: str,
    service: Using,
    paging: Paging,
    redone: bool = False,
    attempt: Annotated[int | None, Query(ge=1)] = None,
) -> list[UpdateView]:
    """Each update once. With `redone`, also those that do not count."""
    return paging.items(
        service.updates(campaign, arm, UpdateQuery(redone=redone, attempt=attempt), paging.cursor, paging.limit)
    )


@router.get(f"{ARM}/events")
def events(campaign: str, arm: str, service: Using, paging: Paging) -> list[EventView]:
    return paging.items(service.events(campaign, arm, paging.cursor, paging.limit))


@router.get(f"{ARM}/logs")
def logs(campaign: str, arm: str, service: Using, query: Annotated[LogQuery, Query()]) -> LogPiece:
    """The next piece of the arm's output, across allocations."""
    return service.logs(campaign, arm, query)


@router.post(f"{ARM}/cancel")
def cancel(campaign: str, arm: str, service: Using, body: CancelBody | None = None) -> Change:
    return service.cancel(campaign, arm, now=body is not None and body.now)


@router.post(f"{ARM}/resume")
def resume(campaign: str, arm: str, service: Using) -> Change:
    return service.resume(campaign, arm)


@router.post(f"{ARM}/amend")
def amend(campaign: str, arm: str, body: AmendBody, service: Using) -> Change:
    return service.amend(campaign, arm, body)


@router.post(f"{ARM}/restart")
def restart(campaign: str, arm: str, service: Using, body: RestartBody | None = None) -> Change:
    """Begin a new attempt from zero, with today's code. The old one is stopped and kept."""
    return service.restart(campaign, arm, body or RestartBody())


@router.post(f"{ARM}/export")
def export(campaign: str, arm: str, body: ExportOptions, service: Using) -> Exported:
    """Write the arm's weights for serving, on the service's host."""
    name = f"{campaign}/{service.show(campaign, arm).name}"
    return service.export(ExportBody(**dict(body), names=[name]))[0]


@router.post("/exports")
def exports(body: ExportBody, service: Using) -> list[Exported]:
    """Export several arms. If their updates differ, that is a conflict unless `mixed` allows it."""
    return service.export(body)


@router.post("/reindex")
def reindex(body: ReindexBody, service: Using) -> Pass:
    """Take in every arm under a root that the database does not know."""
    return service.reindex(body.root)


@router.post("/tick")
def tick(service: Using, body: TickBody | None = None) -> Pass:
    """One pass of the reconciler, which asks the scheduler now."""
    return service.tick(body.names if body else ())
