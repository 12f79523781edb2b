"""Puts the FastAPI application together."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import trainonce
from orchestrator.api import acting, looking, metrics, signing, stream
from orchestrator.api.background import Background
from orchestrator.api.guard import Doorkeeper, Guard
from orchestrator.api.problems import ProblemDetails
from orchestrator.api.responses import handle
from orchestrator.dashboard import pages
from orchestrator.service.service import Service
from trainonce.errors import TrainonceError


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """FastAPI would list a model for errors under application/json, which is not how they are sent."""
        document = super().openapi()
        schema = ProblemDetails.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"].update(schema.pop("$defs"), ProblemDetails=schema)
        return document


def create_app(service: Service, token: str, hosts: Iterable[str] = ()) -> FastAPI:
    """`token` is the owner's, and `hosts` are further names by which the service may be reached."""
    background = Background(service)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with background.running():
            yield

    # FastAPI's own documentation pages load from a CDN, so the dashboard has /docs.
    app = _App(
        title="trainonce",
        version=trainonce.__version__,
        lifespan=lifespan,
        openapi_url="/api/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service, app.state.background, app.state.closing = service, background, lambda: False
    app.state.doorkeeper = Doorkeeper(service.tokens, token, hosts)
    app.add_middleware(Guard, doorkeeper=app.state.doorkeeper)
    for part in (looking, stream, acting, metrics, signing, pages):
        app.include_router(part.router)
    for kind in (TrainonceError, OSError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, handle)

    @app.get("/healthz", tags=["Looking"], operation_id="healthz")
    async def healthz() -> dict[str, str]:
        """Whether the service is up. It needs no token."""
        return {"status": "ok"}

    return app
