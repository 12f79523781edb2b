"""The service over HTTP, with the same methods and errors as on the database."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Self
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, ValidationError

from orchestrator.api.problems import ProblemDetails
from orchestrator.errors import BadInputError, UnavailableError
from orchestrator.progress import Progress, unwatched
from orchestrator.schemas.bodies import (
    AdoptBody,
    AmendBody,
    BranchBody,
    CancelBody,
    CleanBody,
    DeleteBody,
    ExportBody,
    HandoffBody,
    LabelBody,
    MoveBody,
    ReclaimBody,
    RehearseBody,
    ReindexBody,
    RenameBody,
    ResealBody,
    RestartBody,
    RollbackBody,
    SubmitBody,
    TickBody,
)
from orchestrator.schemas.filters import CurveQuery, EventQuery, LogQuery, ResultQuery, Search, Selection, UpdateQuery
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.views import (
    Adopted,
    ArmDetail,
    ArmResult,
    ArmSummary,
    CampaignDetail,
    Change,
    ClusterView,
    Curve,
    Deleted,
    EventView,
    Exported,
    Freed,
    HandedOff,
    InstallationView,
    LogPiece,
    Moved,
    Overview,
    Page,
    Pass,
    Plan,
    Rehearsed,
    ResultGroup,
    Timeline,
    UpdateView,
    Usage,
    VerifiedCheckpoint,
)
from orchestrator.urls import is_loopback

_RECONNECT = 1.0
_SILENCE = 60.0  # the service speaks at least every 15 s


class Client:
    """Use it in a `with` block, or close it. `every` goes through all the pages of a method."""

    def __init__(self, url: str, token: str) -> None:
        self._url = url
        try:
            self._http = httpx2.Client(
                base_url=f"{url.rstrip('/')}/api/v1",
                headers={"Authorization": f"Bearer {token}"},
                timeout=httpx2.Timeout(None, connect=10),  # a submit hashes its inputs, however large
                trust_env=not is_loopback(url),
            )
        except (httpx2.InvalidURL, UnicodeEncodeError) as error:
            raise BadInputError(f"TRAINONCE_URL or TRAINONCE_TOKEN cannot be used: {error}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(self, body: SubmitBody) -> Plan:
        return Plan.model_validate(self._post("/campaigns", body))

    def rehearse(self, body: RehearseBody, progress: Progress = unwatched) -> list[Rehearsed]:
        progress("Rehearsing, in the service", 0, 0)
        return [Rehearsed.model_validate(each) for each in self._post("/rehearsals", body)]

    def arms(
        self, names: Sequence[str] = (), cursor: str | None = None, limit: int = PAGE, which: Selection | None = None
    ) -> Page[ArmSummary]:
        page = self._page("/arms", name=list(names), **_params(which or Selection()), cursor=cursor, limit=limit)
        return Page[ArmSummary].model_validate(page)

    def results(self, names: Sequence[str] = (), query: ResultQuery | None = None) -> list[ArmResult]:
        return [
            ArmResult.model_validate(each) for each in self._get("/results", query or ResultQuery(), name=list(names))
        ]

    def result_groups(self, names: Sequence[str] = (), query: ResultQuery | None = None) -> list[ResultGroup]:
        groups = self._get("/results/groups", query or ResultQuery(), name=list(names))
        return [ResultGroup.model_validate(each) for each in groups]

    def names(self, start: str = "") -> list[str]:
        return list(self._send("GET", "/names", params={"start": start}).json())

    def show(self, campaign: str, arm: str) -> ArmDetail:
        return ArmDetail.model_validate(self._send("GET", _path(campaign, arm)).json())

    def updates(
        self, campaign: str, arm: str, which: UpdateQuery, cursor: str | None = None, limit: int = PAGE
    ) -> Page[UpdateView]:
        page = self._page(f"{_path(campaign, arm)}/updates", **which.model_dump(), cursor=cursor, limit=limit)
        return Page[UpdateView].model_validate(page)

    def events(
        self, campaign: str, arm: str, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None
    ) -> Page[EventView]:
        page = self._page(
            f"{_path(campaign, arm)}/events", **_params(which or EventQuery()), cursor=cursor, limit=limit
        )
        return Page[EventView].model_validate(page)

    def stream_events(self, after: int | None = None) -> Iterator[EventView]:
        """The events of all arms after that id, or from now on. It outlasts restarts of the service."""
        reached = False
        while True:
            try:
                params = {} if after is None else {"after": after}
                # An event that was too large would be asked for again and again.
                with self._http.sse("/events/stream", params=params, timeout=_SILENCE, max_event_size=None) as source:
                    if source.response.is_client_error:
                        source.response.read()
                        raise self._error(source.response)
                    reached = True
                    for message in source:
                        after = int(message.id)
                        if message.data:
                            yield EventView.model_validate_json(message.data)
            except httpx2.HTTPError as error:
                if not reached:
                    raise self._unreachable(error) from None
            time.sleep(_RECONNECT)

    def logs(self, campaign: str, arm: str, query: LogQuery) -> LogPiece:
        return LogPiece.model_validate(self._get(f"{_path(campaign, arm)}/logs", query))

    def overview(self, search: Search) -> Overview:
        return Overview.model_validate(self._get("/overview", search))

    def campaign(self, campaign: str, search: Search) -> CampaignDetail:
        return CampaignDetail.model_validate(self._get(f"/campaigns/{quote(campaign, safe='')}", search))

    def curves(self, campaign: str, arm: str, query: CurveQuery) -> list[Curve]:
        return [Curve.model_validate(each) for each in self._get(f"{_path(campaign, arm)}/curves", query)]

    def timeline(self, campaign: str, arm: str) -> Timeline:
        return Timeline.model_validate(self._send("GET", f"{_path(campaign, arm)}/timeline").json())

    def verify(self, campaign: str, arm: str, quick: bool = False) -> list[VerifiedCheckpoint]:
        response = self._send("POST", f"{_path(campaign, arm)}/verify", params={"quick": quick})
        return [VerifiedCheckpoint.model_validate(each) for each in response.json()]

    def cancel(self, campaign: str, arm: str, now: bool = False) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/cancel", CancelBody(now=now)))

    def resume(self, campaign: str, arm: str) -> Change:
        return Change.model_validate(self._send("POST", f"{_path(campaign, arm)}/resume").json())

    def amend(self, campaign: str, arm: str, body: AmendBody) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/amend", body))

    def restart(self, campaign: str, arm: str, body: RestartBody) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/restart", body))

    def rollback(self, campaign: str, arm: str, body: RollbackBody) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/rollback", body))

    def branch(self, campaign: str, arm: str, body: BranchBody) -> Plan:
        return Plan.model_validate(self._post(f"{_path(campaign, arm)}/branches", body))

    def label(self, campaign: str, arm: str, body: LabelBody) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/labels", body))

    def rename(self, campaign: str, arm: str, body: RenameBody) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/rename", body))

    def delete(self, body: DeleteBody) -> list[Deleted]:
        return [Deleted.model_validate(each) for each in self._post("/deletions", body)]

    def disk_usage(self, names: Sequence[str] = ()) -> list[Usage]:
        return [Usage.model_validate(each) for each in self._send("GET", "/usage", params={"name": list(names)}).json()]

    def clean(self, body: CleanBody) -> list[Freed]:
        return [Freed.model_validate(each) for each in self._post("/cleanings", body)]

    def reseal(self, campaign: str, arm: str, body: ResealBody) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/reseal", body))

    def installation(self) -> InstallationView:
        return InstallationView.model_validate(self._send("GET", "/installation").json())

    def handoff(self, campaign: str, arm: str, body: HandoffBody, progress: Progress = unwatched) -> HandedOff:
        progress("Handing off, in the service", 0, 0)
        return HandedOff.model_validate(self._post(f"{_path(campaign, arm)}/handoff", body))

    def adopt(self, body: AdoptBody, progress: Progress = unwatched) -> Adopted:
        progress("Adopting, in the service", 0, 0)
        return Adopted.model_validate(self._post("/adoptions", body))

    def clusters(self) -> list[ClusterView]:
        return [ClusterView.model_validate(each) for each in self._send("GET", "/clusters").json()]

    def move(self, campaign: str, arm: str, body: MoveBody, progress: Progress = unwatched) -> Moved:
        progress("Moving, in the service", 0, 0)
        return Moved.model_validate(self._post(f"{_path(campaign, arm)}/move", body))

    def reclaim(self, campaign: str, arm: str, body: ReclaimBody) -> Change:
        return Change.model_validate(self._post(f"{_path(campaign, arm)}/reclaim", body))

    def export(self, body: ExportBody) -> list[Exported]:
        return [Exported.model_validate(each) for each in self._post("/exports", body)]

    def reindex(self, root: str) -> Pass:
        return Pass.model_validate(self._post("/reindex", ReindexBody(root=root)))

    def tick(self, names: Sequence[str] = ()) -> Pass:
        return Pass.model_validate(self._post("/tick", TickBody(names=list(names))))

    def _get(self, path: str, query: BaseModel, **more: Any) -> Any:
        return self._send("GET", path, params={**_params(query), **more}).json()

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
            raise self._unreachable(error) from None
        if response.is_success and response.headers.get("content-type", "").startswith("application/json"):
            return response
        raise self._error(response)

    def _unreachable(self, error: Exception) -> UnavailableError:
        return UnavailableError(
            f"The service at {self._url} cannot be reached: {error}. Start it with `trainonce serve`, "
            "or unset TRAINONCE_URL to work on the database."
        )

    def _error(self, response: httpx2.Response) -> Exception:
        try:
            return ProblemDetails.model_validate_json(response.content).to_error()
        except ValidationError:
            return UnavailableError(
                f"{self._url} answered {response.status_code}, and not as trainonce does. Check TRAINONCE_URL."
            )


def _params(query: BaseModel) -> dict[str, Any]:
    return query.model_dump(mode="json", exclude_none=True)


def _path(campaign: str, arm: str) -> str:
    return f"/campaigns/{quote(campaign, safe='')}/arms/{quote(arm, safe='')}"
