"""The service over HTTP, with the same methods and errors as on the database."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, ValidationError

from orchestrator.api.problems import ProblemDetails
from orchestrator.errors import BadInputError, UnavailableError
from orchestrator.service.backend import PAGE
from orchestrator.service.views import (
    AmendBody,
    ArmDetail,
    ArmSummary,
    CancelBody,
    Change,
    EventView,
    ExportBody,
    Exported,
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


def is_loopback(url: str) -> bool:
    try:
        return httpx2.URL(url).host in ("127.0.0.1", "localhost", "::1")
    except httpx2.InvalidURL:
        return False


class Client:
    def __init__(self, url: str, token: str) -> None:
        self._url = url
        try:
            self._http = httpx2.Client(
                base_url=f"{url.rstrip('/')}/api/v1",
                headers={"Authorization": f"Bearer {token}"},
                timeout=httpx2.Timeout(None, connect=10),  # a submit hashes its inputs, however large
                trust_env=not is_loopback(url),  # login nodes often set a proxy
            )
        except (httpx2.InvalidURL, UnicodeEncodeError) as error:
            raise BadInputError(f"TRAINONCE_URL or TRAINONCE_TOKEN cannot be used: {error}.") from None

    def submit(self, body: SubmitBody) -> Plan:
        return Plan.model_validate(self._post("/campaigns", body))

    def arms(self, names: Sequence[str] = (), cursor: str | None = None, limit: int = PAGE) -> Page[ArmSummary]:
        return Page[ArmSummary].model_validate(self._page("/arms", name=list(names), cursor=cursor, limit=limit))

    def show(self, campaign: str, arm: str) -> ArmDetail:
        return ArmDetail.model_validate(self._send("GET", _path(campaign, arm)).json())

    def updates(
        self, campaign: str, arm: str, which: UpdateQuery, cursor: str | None = None, limit: int = PAGE
    ) -> Page[UpdateView]:
        page = self._page(f"{_path(campaign, arm)}/updates", **which.model_dump(), cursor=cursor, limit=limit)
        return Page[UpdateView].model_validate(page)

    def events(self, campaign: str, arm: str, cursor: str | None = None, limit: int = PAGE) -> Page[EventView]:
        return Page[EventView].model_validate(self._page(f"{_path(campaign, arm)}/events", cursor=cursor, limit=limit))

    def logs(self, campaign: str, arm: str, query: LogQuery) -> LogPiece:
        response = self._send("GET", f"{_path(campaign, arm)}/logs", params=query.model_dump(exclude_none=True))
        return LogPiece.model_validate(response.json())

    def cancel(self, campaign: str, arm: str, now: bool = False) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/cancel", CancelBody(now=now)))

    def resume(self, campaign: str, arm: str) -> Change:
        return Change.model_validate(self._send("POST", f"{_path(campaign, arm)}/resume").json())

    def amend(self, campaign: str, arm: str, body: AmendBody) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/amend", body))

    def restart(self, campaign: str, arm: str, body: RestartBody) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/restart", body))

    def export(self, body: ExportBody) -> list[Exported]:
        return [Exported.model_validate(each) for each in self._post("/exports", body)]

    def reindex(self, root: str) -> Pass:
        return Pass.model_validate(self._post("/reindex", ReindexBody(root=root)))

    def tick(self, names: Sequence[str] = ()) -> Pass:
        return Pass.model_validate(self._post("/tick", TickBody(names=list(names))))

    def _post(self, path: str, body: BaseModel) -> Any:
        return self._send("POST", path, json=body.model_dump(mode="json")).json()

    def _page(self, path: str, **params: Any) -> dict[str, Any]:
        response = self._send("GET", path, params={name: value for name, value in params.items() if value is not None})
        following = response.links.get("next")
        return {
            "items": response.json(),
            "cursor": httpx2.URL(following["url"]).params["cursor"] if following else None,
        }

    def _send(self, method: str, path: str, **options: Any) -> httpx2.Response:
        try:
            response = self._http.request(method, path, **options)
        except httpx2.HTTPError as error:
            raise UnavailableError(
                f"The service at {self._url} cannot be reached: {error}. Start it with `trainonce serve`, "
                "or unset TRAINONCE_URL to work on the database."
            ) from None
        if response.is_success and response.headers.get("content-type", "").startswith("application/json"):
            return response
        try:
            raise ProblemDetails.model_validate_json(response.content).to_error()
        except ValidationError:
            raise UnavailableError(f"{self._url} answered {response.status_code}, and not as trainonce does.") from None


def _path(campaign: str, arm: str) -> str:
    return f"/campaigns/{quote(campaign, safe='')}/arms/{quote(arm, safe='')}"
