"""Serves the dashboard's one page at each of its addresses, and its files."""

import hashlib
import html
import re
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse

router = APIRouter(include_in_schema=False)
_HERE = Path(__file__).parent
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_MODULES = {
    "/": "overview.js",
    "/campaigns/{campaign}": "campaign.js",
    "/campaigns/{campaign}/arms/{arm}": "arm.js",
    "/differences": "differences.js",
    "/submit": "submit.js",
    "/docs": "docs.js",
}
_PAGE = re.compile(r"/(campaigns/[^/]+(/arms/[^/]+)?|differences|submit|docs)?")
_PLAIN_ADDRESS = re.compile(r'/[!"$-~]{0,8000}')
_TITLES = {404: "Not found", 422: "This address cannot be used", 503: "The service cannot answer just now"}


def _serve(path: str, module: str) -> None:
    async def page() -> Response:
        return HTMLResponse(_page(module))

    router.add_api_route(path, page)


for _path, _module in _MODULES.items():
    _serve(_path, _module)


@router.get("/static/{version}/{name}")
async def static(version: str, name: str) -> Response:
    if name not in _files():
        raise HTTPException(404, "There is no such file.")
    keep = {"Cache-Control": "private, max-age=31536000, immutable"} if version == _version() else {}
    return Response(_files()[name], headers=keep, media_type=_TYPES[Path(name).suffix])


def nearest_page(address: str) -> str | None:
    """The address of the page that is meant, with its query. It is always one of ours, so it is safe to lead there."""
    path, mark, query = address.partition("?")
    path = path.rstrip("/") or "/"
    path = "/" if path == "/campaigns" else re.sub(r"^(/campaigns/[^/]+)/arms$", r"\1", path)
    return path + mark + query if _PLAIN_ADDRESS.fullmatch(address) and _PAGE.fullmatch(path) else None


def sign_in_page(status: int, complaint: str = "", then: str = "/") -> Response:
    """`then` is the address to go on to."""
    action = f"/sign-in?{urlencode({'next': nearest_page(then) or '/'})}"
    return _alone(status, "Sign in to trainonce", _filled("sign-in.html", complaint=complaint, action=action))


def problem_page(status: int, detail: str) -> Response:
    content = re.sub(r"`([^`]+)`", r"<code>\1</code>", _filled("problem.html", detail=detail))
    return _alone(status, _TITLES.get(status, "That cannot be done"), content)


def _alone(status: int, title: str, content: str) -> Response:
    """Complete in itself, since every other file needs a token."""
    text = _filled("alone.html", title=title).replace("<!--content-->", content)
    return HTMLResponse(text.encode(errors="replace"), status)


def _filled(name: str, **values: str) -> str:
    return re.sub(r"\{\{(\w+)\}\}", lambda match: html.escape(values[match[1]]), _text(name))


@cache
def _text(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


@cache
def _page(module: str) -> str:
    """Names all the modules that it needs, so that the browser need not find them one after another."""
    needed = ["main.js", module]
    for name in needed:  # which grows
        needed += [each for each in re.findall(r'from "\./(.+)";', _files()[name].decode()) if each not in needed]
    links = "\n    ".join(f'<link rel="modulepreload" href="/static/{name}" />' for name in needed)
    text = _text("page.html").replace("<!--modules-->", links).replace("{{module}}", module)
    return text.replace("/static/", f"/static/{_version()}/")


@cache
def _files() -> dict[str, bytes]:
    """By name, so that no request is ever made into a path."""
    return {path.name: path.read_bytes() for path in sorted((_HERE / "static").iterdir()) if path.suffix in _TYPES}


@cache
def _version() -> str:
    return hashlib.sha256(b"".join(_files().values())).hexdigest()[:12]
