"""Running the service under uvicorn."""

import gc
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import closing

import uvicorn

from orchestrator.api.app import create_app
from orchestrator.api.guard import SIGN_IN
from orchestrator.errors import BadInputError, UnavailableError
from orchestrator.service.service import Service
from orchestrator.service.settings import Settings
from orchestrator.service.tokens import OWNER


def serve(settings: Settings, announce: Callable[[str], None]) -> None:
    token = settings.token.get_secret_value() if settings.token else _stored_token(settings)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise UnavailableError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Try another --port."
        ) from None
    with listener, closing(Service(settings, actor=OWNER)) as service:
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
        server.run([listener])


def _stored_token(settings: Settings) -> str:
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
