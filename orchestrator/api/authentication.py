"""What every request passes before it reaches a route: its Host, its token or cookie, and where it comes from."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable
from urllib.parse import parse_qs, urlsplit

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.api.routing import problem
from orchestrator.dashboard.pages import sign_in_page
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
            return problem(400, "The service is not known by that host name. Add it to TRAINONCE_ALLOWED_HOSTS.")
        if not reads and is_cross_site(request):
            return problem(403, "A page of another site may not change anything here. Use the dashboard's own.")
        if path in OPEN:
            return None
        try:
            request.state.caller = caller = self._doorkeeper.identify(request)
        except UnavailableError:
            return problem(503, "The database cannot be used, so the token cannot be checked. See the service's log.")
        if caller is None:
            by_a_browser = reads and "text/html" in request.headers.get("accept", "")
            refusal = (
                sign_in_page(401)
                if by_a_browser
                else problem(
                    401, "The token is missing, wrong or revoked. Set TRAINONCE_TOKEN to one of the service's."
                )
            )
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        if reads or path == "/sign-out":
            return None
        if not caller.may_write:
            return problem(
                403, f"The token {caller.name} may only read. Make one with `trainonce token create NAME --write`."
            )
        if "authorization" not in request.headers:
            expected = write_key(caller, request.cookies[cookie_name(request)])
            if not hmac.compare_digest(request.headers.get(KEY_HEADER, "").encode(), expected.encode()):
                return problem(403, "This browser has lost its key to make changes. Sign out, and in again.")
        return None


@router.get(SIGN_IN)
def follow_link(request: Request, code: str | None = None) -> Response:
    if code is None:
        return sign_in_page(200)
    door: Doorkeeper = request.app.state.doorkeeper
    caller = door.tokens.redeem("link", code, door.owner)
    return _let_in(request, caller) if caller else sign_in_page(401, "That link has expired.")


@router.post(SIGN_IN)
async def paste_token(request: Request) -> Response:
    form = b""
    async for piece in request.stream():
        if len(form := form + piece) > _LONGEST_FORM:
            return sign_in_page(413, "That is too long for a token.")
    door: Doorkeeper = request.app.state.doorkeeper
    token = parse_qs(form.decode(errors="replace")).get("token", [""])[0].strip()
    caller = await run_in_threadpool(door.tokens.identify, token, door.owner)
    return (
        await run_in_threadpool(_let_in, request, caller)
        if caller
        else sign_in_page(401, "That token is wrong or revoked.")
    )


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    request.app.state.doorkeeper.tokens.withdraw(request.cookies.get(cookie_name(request), ""))
    response = Response(status_code=204)
    response.delete_cookie(cookie_name(request))
    return response


def _let_in(request: Request, caller: Caller) -> Response:
    cookie = request.app.state.doorkeeper.tokens.issue("cookie", caller)
    response = RedirectResponse(f"{_page_asked_for(request)}#key={write_key(caller, cookie)}", 303)
    secure = request.url.scheme == "https"
    response.set_cookie(cookie_name(request), cookie, LIFETIME["cookie"], httponly=True, samesite="lax", secure=secure)
    return response


def _page_asked_for(request: Request) -> str:
    """The form is shown in place of that page. Only its path is taken, so this never leads to another site."""
    page = re.fullmatch(r"https?://[^/]+(/(?:campaigns/|submit|docs|\?)[^#]*)", request.headers.get("referer", ""))
    return page[1] if page and request.method == "POST" else "/"
