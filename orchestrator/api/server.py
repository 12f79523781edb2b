"""Running the service under uvicorn."""

import os
import secrets
import socket
from collections.abc import Callable
from contextlib import closing

import uvicorn

from orchestrator.api.app import create_app
from orchestrator.errors import BadInputError, UnavailableError
from orchestrator.service.service import Service
from orchestrator.service.settings import Settings


def serve(settings: Settings, announce: Callable[[str], None]) -> None:
    token = settings.token.get_secret_value() if settings.token else _stored_token(settings)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise UnavailableError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Try another --port."
        ) from None
    with listener, closing(Service(settings, actor="api")) as service:
        host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
        announce(f"Serving on http://{host}:{listener.getsockname()[1]}")
        announce("The token is TRAINONCE_TOKEN." if settings.token else f"The token is in {settings.token_file}")
        config = uvicorn.Config(create_app(service, token), log_level="warning", timeout_graceful_shutdown=10)
        uvicorn.Server(config).run([listener])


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
