"""Signing a browser in, from a printed link or with a pasted token, and out again."""

import re
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.responses import RedirectResponse

from orchestrator.api.guard import SIGN_IN, Doorkeeper, cookie_name, write_key
from orchestrator.dashboard.pages import sign_in_page
from orchestrator.service.tokens import LIFETIME, Caller

router = APIRouter(include_in_schema=False)
_LONGEST_FORM = 4096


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
