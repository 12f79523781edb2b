"""The FastAPI application: the token, errors, and the reconciler that runs beside the routes."""

import hmac
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import trainonce
from orchestrator.api.problems import MEDIA_TYPE, ProblemDetails
from orchestrator.api.routes import router
from orchestrator.service.service import Service
from trainonce.errors import TrainonceError

log = logging.getLogger(__name__)
PASS_INTERVAL = 2.0  # between looks at the arm directories; Slurm is asked far less often


def create_app(service: Service, token: str) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=_reconcile, args=(service, stop), name="reconciler", daemon=True)
        thread.start()
        yield
        stop.set()
        thread.join(5)  # a pass that is cut short loses nothing

    # FastAPI's documentation pages load from a CDN, which a cluster may not reach.
    app = FastAPI(
        title="trainonce",
        version=trainonce.__version__,
        lifespan=lifespan,
        openapi_url="/api/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
    )
    app.state.service = service
    app.include_router(router)
    for kind in (TrainonceError, OSError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _handle)

    @app.get("/healthz")
    def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.middleware("http")
    async def require_token(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        authorized = scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode())
        if authorized or request.scope["path"] == "/healthz":
            return await call_next(request)
        response = _respond(
            ProblemDetails.of(401, "The token is missing or wrong. Set TRAINONCE_TOKEN to the service's.")
        )
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    return app


def _reconcile(service: Service, stop: threading.Event) -> None:
    while True:
        try:
            service.tick(ask=False)
        except TrainonceError as error:
            log.warning("%s", error)
        except Exception:
            log.exception("A pass of the reconciler failed.")
        if stop.wait(PASS_INTERVAL):
            return


def _handle(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = _respond(ProblemDetails.of(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        if any(detail["type"] == "json_invalid" or tuple(detail["loc"]) == ("body",) for detail in error.errors()):
            return _respond(ProblemDetails.of(422, "The body must be a JSON object, sent as application/json."))
        causes = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
        return _respond(ProblemDetails.of(422, "; ".join(causes)))
    return _respond(ProblemDetails.from_error(error))


def _respond(details: ProblemDetails) -> Response:
    return Response(details.model_dump_json(), details.status, media_type=MEDIA_TYPE)
