"""Serves the dashboard's one page at each of its addresses, and its files."""

import hashlib
import html
from functools import cache
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse

router = APIRouter(include_in_schema=False)
_HERE = Path(__file__).parent
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@router.get("/")
@router.get("/campaigns/{campaign}")
@router.get("/campaigns/{campaign}/arms/{arm}")
@router.get("/differences")
@router.get("/submit")
@router.get("/docs")
async def page() -> Response:
    return HTMLResponse(_page())


@router.get("/static/{version}/{name}")
async def static(version: str, name: str) -> Response:
    if name not in _files():
        raise HTTPException(404, "There is no such file.")
    keep = {"Cache-Control": "private, max-age=31536000, immutable"} if version == _version() else {}
    return Response(_files()[name], headers=keep, media_type=_TYPES[Path(name).suffix])


def sign_in_page(status: int, complaint: str = "") -> Response:
    """Complete in itself, since every other file needs a token."""
    return HTMLResponse(_text("sign-in.html").replace("<!--complaint-->", html.escape(complaint)), status)


@cache
def _text(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


@cache
def _page() -> str:
    """Names all modules, so that the browser need not find them one after another."""
    links = (
        f'<link rel="modulepreload" href="/static/{name}" />'
        for name in _files()
        if name.endswith(".js") and name != "early.js"
    )
    return (
        _text("page.html").replace("<!--modules-->", "\n    ".join(links)).replace("/static/", f"/static/{_version()}/")
    )


@cache
def _files() -> dict[str, bytes]:
    """By name, so that no request is ever made into a path."""
    return {path.name: path.read_bytes() for path in sorted((_HERE / "static").iterdir()) if path.suffix in _TYPES}


@cache
def _version() -> str:
    return hashlib.sha256(b"".join(_files().values())).hexdigest()[:12]
