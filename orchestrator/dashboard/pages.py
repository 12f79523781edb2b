"""Serves the dashboard's one page at each of its addresses, and its files."""

import html
import importlib.util
from functools import cache
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

router = APIRouter(include_in_schema=False)
_HERE = Path(__file__).parent
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@router.get("/")
@router.get("/campaigns/{campaign}")
@router.get("/campaigns/{campaign}/arms/{arm}")
@router.get("/submit")
@router.get("/docs")
async def page() -> Response:
    return HTMLResponse(_text("page.html"))


@router.get("/static/{name}")
def static(name: str, request: Request) -> Response:
    path = _files().get(name)
    if path is None:
        raise HTTPException(404, "There is no such file.")
    headers = {"Cache-Control": "private, no-cache"}
    response = FileResponse(path, headers=headers, media_type=_TYPES[path.suffix], stat_result=path.stat())
    if request.headers.get("if-none-match") == response.headers["etag"]:
        return Response(status_code=304, headers={**headers, "ETag": response.headers["etag"]})
    return response


def sign_in_page(status: int, complaint: str = "") -> Response:
    """Complete in itself, since every other file needs a token."""
    return HTMLResponse(_text("sign-in.html").replace("<!--complaint-->", html.escape(complaint)), status)


@cache
def _text(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


@cache
def _files() -> dict[str, Path]:
    """By name, so that no request is ever made into a path."""
    files = {path.name: path for path in (_HERE / "static").iterdir() if path.suffix in _TYPES}
    plotly = importlib.util.find_spec("plotly")
    if plotly and plotly.origin:
        files["plotly.min.js"] = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    return files
