"""What the routes share: their service, paging, queries, and the response to an error."""

import json
import re
from collections.abc import Collection
from inspect import Parameter, Signature
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse

from orchestrator.api.problems import MEDIA_TYPE, ProblemDetails
from orchestrator.api.served import Served
from orchestrator.api.validation import explain
from orchestrator.dashboard.pages import nearest_page, problem_page
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.views import ItemT, Page

ModelT = TypeVar("ModelT", bound=BaseModel)
ARM = "/campaigns/{campaign}/arms/{arm}"
_PROBLEM: dict[str, Any] = {"content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}}


def new_routers() -> tuple[APIRouter, APIRouter]:
    """For the routes that only read, and for those that need a write token. The API's document lists them apart."""
    return _router("Looking"), _router("Acting")


def _router(tag: str) -> APIRouter:
    return APIRouter(
        prefix="/api/v1",
        tags=[tag],
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the OpenAPI document; `Guard` checks the token
        responses=dict.fromkeys((400, 401, 403, 404, 409, 413, 422, 424, 503), _PROBLEM),
        generate_unique_id_function=lambda route: route.name,
    )


async def _service(request: Request) -> Served:
    service: Served = request.app.state.service
    return service.acting_as(request.state.caller.name)


class _Paging:
    """A list is a plain array. If there is more, the Link header has the address of the next page."""

    def __init__(
        self,
        request: Request,
        response: Response,
        cursor: Annotated[str | None, Query(description="From the Link header of the page before.")] = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = PAGE,
    ) -> None:
        self.cursor = cursor
        self.limit = limit
        self._request = request
        self._response = response

    def items(self, page: Page[ItemT]) -> list[ItemT]:
        if page.cursor:
            kept = [pair for pair in self._request.query_params.multi_items() if pair[0] != "cursor"]
            query = urlencode([*kept, ("cursor", page.cursor)])
            self._response.headers["Link"] = f'<{quote(self._request.scope["path"])}?{query}>; rel="next"'
        return page.items


def in_query(model: type[ModelT], without: Collection[str] = ()) -> Any:
    """A dependency with the model's fields as query parameters. FastAPI's own way allows no others beside them."""

    async def read(**values: Any) -> ModelT:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            raise RequestValidationError(
                [{**each, "loc": ("query", *each["loc"])} for each in error.errors()]
            ) from None

    parameters = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=field.get_default(call_default_factory=True),
            annotation=Annotated[field.annotation, *field.metadata, Query(description=field.description)],
        )
        for name, field in model.model_fields.items()
        if name not in without
    ]
    vars(read)["__signature__"] = Signature(parameters)
    return Depends(read)


Using = Annotated[Served, Depends(_service)]
Names = Annotated[list[str] | None, Query(description="CAMPAIGN/ARM, a campaign, a short name or a job id.")]
Paging = Annotated[_Paging, Depends()]


def as_attachment(file: str) -> dict[str, str]:
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", file)
    return {"Content-Disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(file)}"}


def by_a_browser(request: HTTPConnection) -> bool:
    """Whether the answer is to be shown as a page. The dashboard's own requests accept anything."""
    return "text/html" in request.headers.get("accept", "")


def address_of(request: HTTPConnection) -> str:
    query = request.scope["query_string"].decode("latin-1")
    return quote(request.scope["path"], errors="replace") + (query and f"?{query}")


def problem(request: HTTPConnection, status: int, detail: str) -> Response:
    return _respond(request, ProblemDetails.of(status, detail))


def handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        if error.status_code == 404 and by_a_browser(request):
            page = nearest_page(address_of(request))
            return RedirectResponse(page) if page else problem(request, 404, "There is no page at this address.")
        response = problem(request, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        return _respond(request, explain(error.errors()))
    return _respond(request, ProblemDetails.from_error(error))


def _respond(request: HTTPConnection, details: ProblemDetails) -> Response:
    if by_a_browser(request):
        return problem_page(details.status, details.detail)
    # A message may quote input that is not valid Unicode.
    return Response(json.dumps(details.model_dump()), details.status, media_type=MEDIA_TYPE)
