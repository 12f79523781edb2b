"""Puts the FastAPI application together, and runs it under uvicorn beside the reconciler."""

import gc
import logging
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import trainonce
from orchestrator.api import authentication
from orchestrator.api.authentication import SIGN_IN, Doorkeeper, Guard
from orchestrator.api.problems import ProblemDetails
from orchestrator.api.routes import arms, campaigns, events, installation, logs
from orchestrator.api.routing import handle
from orchestrator.api.served import Served
from orchestrator.api.traffic import CountTraffic, Traffic
from orchestrator.dashboard import pages
from orchestrator.errors import BadInputError, UnavailableError
from orchestrator.service.context import open_context
from orchestrator.service.service import Service
from orchestrator.service.settings import InstallationSettings
from orchestrator.service.tokens import OWNER
from trainonce.errors import TrainonceError

log = logging.getLogger(__name__)
PASS_INTERVAL = 2.0  # between looks at the arm directories; Slurm is asked far less often
_RESOURCES = (campaigns, arms, logs, events, installation)
ROUTERS = (
    *(resource.reads for resource in _RESOURCES),
    *(resource.writes for resource in _RESOURCES),
    installation.unlisted,
    authentication.router,
    pages.router,
)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """FastAPI would list a model for errors under application/json, which is not how they are sent."""
        document = super().openapi()
        schema = ProblemDetails.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"].update(schema.pop("$defs"), ProblemDetails=schema)
        return document


def create_app(service: Served, token: str, hosts: Iterable[str] = ()) -> FastAPI:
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
    app.add_middleware(CountTraffic, traffic=background.traffic)
    for router in ROUTERS:
        app.include_router(router)
    for kind in (TrainonceError, OSError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, handle)

    @app.get("/healthz", tags=["Looking"], operation_id="healthz")
    async def healthz() -> dict[str, str]:
        """Whether the service is up. It needs no token."""
        return {"status": "ok"}

    return app


class Background:
    """What runs beside the routes: the reconciler, and the sending of alerts, which must not hold it up."""

    def __init__(self, service: Served) -> None:
        self.reconciled_at = 0.0
        self.traffic = Traffic()
        self._service = service
        self._stop = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [
            threading.Thread(target=self._repeat, args=(step,), daemon=True) for step in (self._reconcile, self._alert)
        ]
        for thread in threads:
            thread.start()
        yield
        self._stop.set()
        for thread in threads:
            thread.join(3)  # a pass that is cut short loses nothing

    def _reconcile(self) -> None:
        self.traffic.begin_a_pass()
        self._service.reconcile(ask=False, make_way=self.traffic.make_way)
        self.reconciled_at = time.time()

    def _alert(self) -> None:
        for problem in self._service.alerts.deliver(patient=True):
            log.warning("%s", problem)

    def _repeat(self, step: Callable[[], None]) -> None:
        while True:
            try:
                step()
            except TrainonceError as error:
                log.warning("%s", error)
            except Exception:
                log.exception("A background pass failed.")
            if self._stop.wait(PASS_INTERVAL):
                return


def serve(
    settings: InstallationSettings,
    announce: Callable[[str], None],
    widen: Callable[[Service], AbstractContextManager[Served]] = nullcontext,
) -> None:
    """`widen` may join other installations to this host's own."""
    token = settings.token.get_secret_value() if settings.token else _stored_token(settings)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise UnavailableError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Try another --port."
        ) from None
    with listener, Service(open_context(settings, actor=OWNER)) as own, widen(own) as service:
        app = create_app(service, token, [settings.host, *settings.allowed_hosts.replace(",", " ").split()])
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        url = f"http://{f'[{host}]' if family == socket.AF_INET6 else host}:{listener.getsockname()[1]}"
        announce(f"Serving on {url}")
        code = service.tokens.issue("link", app.state.doorkeeper.owner)
        announce(f"Open the dashboard within an hour: {url}{SIGN_IN}?code={code}")
        where = "is TRAINONCE_TOKEN" if settings.token else f"is in {settings.token_file}"
        announce(f"The owner's token {where}. It, and that link, can run commands as this user.")
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10))
        app.state.closing = lambda: server.should_exit  # or event streams would hold up every restart
        gc.freeze()  # or each full collection would walk all that was imported, in the middle of a request
        sys.setswitchinterval(0.0005)  # or during a pass a request would wait 5 ms after each query
        server.run([listener])


def _stored_token(settings: InstallationSettings) -> str:
    """On a login node every user can reach loopback, so there is always a token."""
    path = settings.token_file
    if not path.exists():
        draft = settings.make_home() / f".token-{secrets.token_hex(8)}"
        draft.touch(0o600, exist_ok=False)
        draft.write_text(f"{secrets.token_urlsafe(32)}\n")
        try:
            os.link(draft, path)
        except FileExistsError:
            pass  # another service has just made one
        finally:
            draft.unlink()
    token = path.read_text().strip()
    if path.stat().st_mode & 0o077 or not token:
        raise BadInputError(f"{path} is empty, or other users may read it. Delete it, and a new token will be made.")
    return token
