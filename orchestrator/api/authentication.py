"""What every request passes before it reaches a route: its Host, its token or cookie, and where it comes from."""

import hmac
import ipaddress
import socket
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import parse_qs, urlsplit

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.api.routing import address_of, by_a_browser, problem
from orchestrator.dashboard.pages import nearest_page, sign_in_page
from orchestrator.errors import UnavailableError
from orchestrator.service.tokens import LIFETIME, OWNER, Caller, Tokens, digest

SIGN_IN = "/sign-in"
OPEN = ("/healthz", SIGN_IN)
MAX_REQUEST = 16 << 20
KEY_HEADER = "X-Trainonce-Key"
_HEADERS = {
    # Bars and curves have their sizes and colours in style attributes. No script may be inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
router = APIRouter(include_in_schema=False)
_LONGEST_FORM = 4096
Then = Annotated[str, Query(alias="next")]


class Doorkeeper:
    def __init__(self, tokens: Tokens, owner_token: str, hosts: Iterable[str]) -> None:
        self.tokens = tokens
        self.owner = Caller(OWNER, True, digest(owner_token))
        own = socket.gethostname()
        self._hosts = {name.lower().rstrip(".") for name in ("localhost", own, own.partition(".")[0], *hosts)}

    def knows(self, host: str) -> bool:
        """Another site can point a name of its own at us. It cannot do that with an address."""
        try:
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
            return name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def identify(self, request: HTTPConnection) -> Caller | None:
        if "authorization" in request.headers:
            scheme, _, secret = request.headers["authorization"].partition(" ")
            return self.tokens.identify(secret.strip(), self.owner) if scheme.lower() == "bearer" else None
        cookie = request.cookies.get(cookie_name(request))
        return self.tokens.redeem("cookie", cookie, self.owner) if cookie else None

    def revocation(self, secret: str) -> str:
        """Empty, unless this token or cookie has been revoked."""
        token = self.tokens.revoked(secret) if secret else None
        return f"The token {token.name} was revoked by {token.revoked_by}. Ask for a new one." if token else ""


def cookie_name(request: HTTPConnection) -> str:
    """Browsers share cookies between ports, and tunnels to two clusters differ in nothing else."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"trainonce-{port}" if port.isascii() and port.isdigit() else "trainonce"


def write_key(caller: Caller, cookie: str) -> str:
    """The page keeps it in storage that no other origin can read, not even another port of this host."""
    return hmac.new(caller.token_digest.encode(), cookie.encode(), "sha256").hexdigest()


def is_cross_site(request: HTTPConnection) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _limited(receive: Receive) -> Receive:
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > MAX_REQUEST:
            raise HTTPException(413, f"A request may have {MAX_REQUEST >> 20} MB. Submit the campaign in parts.")
        return message

    return counting


class Guard:
    def __init__(self, app: ASGIApp, doorkeeper: Doorkeeper) -> None:
        self._app = app
        self._doorkeeper = doorkeeper

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            refusal = await run_in_threadpool(self._check, HTTPConnection(scope))
            await (refusal or self._app)(scope, _limited(receive), send_with_headers)

    def _check(self, request: HTTPConnection) -> Response | None:
        path, reads = request.scope["path"], request.scope["method"] in ("GET", "HEAD")
        if not self._doorkeeper.knows(request.headers.get("host", "")):
            return problem(
                request, 400, "The service is not known by that host name. Add it to TRAINONCE_ALLOWED_HOSTS."
            )
        if not reads and is_cross_site(request):
            return problem(
                request, 403, "A page of another site may not change anything here. Use the dashboard's own."
            )
        if path in OPEN:
            return None
        try:
            request.state.caller = caller = self._doorkeeper.identify(request)
            if caller is None:
                return self._ask_for_a_token(request)
        except UnavailableError:
            return problem(
                request, 503, "The database cannot be used, so the token cannot be checked. See the service's log."
            )
        if reads or path == "/sign-out":
            return None
        if not caller.may_write:
            return problem(
                request,
                403,
                f"The token {caller.name} may only read. Make one with `trainonce token create NAME --write`.",
            )
        if "authorization" not in request.headers:
            expected = write_key(caller, request.cookies[cookie_name(request)])
            if not hmac.compare_digest(request.headers.get(KEY_HEADER, "").encode(), expected.encode()):
                return problem(request, 403, "This browser has lost its key to make changes. Sign out, and in again.")
        return None

    def _ask_for_a_token(self, request: HTTPConnection) -> Response:
        if by_a_browser(request):
            why = self._doorkeeper.revocation(request.cookies.get(cookie_name(request), ""))
            refusal = sign_in_page(401, why, address_of(request))
        else:
            refusal = problem(
                request, 401, "The token is missing, wrong or revoked. Set TRAINONCE_TOKEN to one of the service's."
            )
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return refusal


@router.get(SIGN_IN)
def follow_link(request: Request, code: str | None = None, then: Then = "/") -> Response:
    if code is None:
        return sign_in_page(200, "", then)
    door: Doorkeeper = request.app.state.doorkeeper
    if caller := door.tokens.redeem("link", code, door.owner):
        return _let_in(request, caller, then)
    return sign_in_page(401, "That link has expired. It lasts for an hour, or until you sign out.", then)


@router.post(SIGN_IN)
async def paste_token(request: Request, then: Then = "/") -> Response:
    form = b""
    async for piece in request.stream():
        if len(form := form + piece) > _LONGEST_FORM:
            return sign_in_page(413, "That is too long for a token.", then)
    door: Doorkeeper = request.app.state.doorkeeper
    token = parse_qs(form.decode(errors="replace")).get("token", [""])[0].strip()
    if caller := await run_in_threadpool(door.tokens.identify, token, door.owner):
        return await run_in_threadpool(_let_in, request, caller, then)
    why = await run_in_threadpool(door.revocation, token)
    return sign_in_page(401, why or "That token is wrong. Check that all of it was copied.", then)


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    request.app.state.doorkeeper.tokens.withdraw(request.cookies.get(cookie_name(request), ""))
    response = Response(status_code=204)
    response.delete_cookie(cookie_name(request))
    return response


def _let_in(request: Request, caller: Caller, then: str) -> Response:
    cookie = request.app.state.doorkeeper.tokens.issue("cookie", caller)
    response = RedirectResponse(f"{nearest_page(then) or '/'}#key={write_key(caller, cookie)}", 303)
    secure = request.url.scheme == "https"
    response.set_cookie(cookie_name(request), cookie, LIFETIME["cookie"], httponly=True, samesite="lax", secure=secure)
    return response
