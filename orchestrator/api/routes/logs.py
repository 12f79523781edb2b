"""The routes of an arm's logs."""

from collections.abc import Iterator
from typing import Annotated

from fastapi.responses import StreamingResponse

from orchestrator.api.routing import ARM, Using, as_attachment, in_query, new_routers
from orchestrator.schemas.filters import LogQuery
from orchestrator.schemas.views import LogPiece

reads, writes = new_routers()
_PLACES = ("cursor", "before", "tail")


@reads.get(f"{ARM}/logs")
def logs(campaign: str, arm: str, service: Using, query: Annotated[LogQuery, in_query(LogQuery)]) -> LogPiece:
    """The next piece of the arm's output, across allocations, or with `before` the one before.

    With `search` and `tail`, it has the last lines that match, and its `start` leads to earlier ones.
    """
    return service.logs(campaign, arm, query)


@reads.get(f"{ARM}/logs.txt", response_class=StreamingResponse, responses={200: {"content": {"text/plain": {}}}})
def logs_txt(
    campaign: str, arm: str, service: Using, query: Annotated[LogQuery, in_query(LogQuery, without=_PLACES)]
) -> StreamingResponse:
    """All of the output so far as a file, with a line that names each allocation."""
    # Asked first, so that an error still has a status, and so that a job that never stops printing is not followed.
    end = _place(service.logs(campaign, arm, query.model_copy(update={"tail": 0, "search": ""})))

    def text() -> Iterator[str]:
        shown, open_line = None, ""
        while True:
            piece = service.logs(campaign, arm, query)
            if piece.text:
                if piece.allocation != shown:
                    yield f"{open_line}--- allocation {piece.allocation}, job {piece.job_id} ---\n"
                yield piece.text
                shown, open_line = piece.allocation, "" if piece.text.endswith("\n") else "\n"
            if not piece.more or _place(piece) >= end:
                return
            query.cursor = piece.cursor

    return StreamingResponse(text(), headers=as_attachment(f"{campaign}-{arm}.log"), media_type="text/plain")


def _place(piece: LogPiece) -> list[int]:
    return [*map(int, piece.cursor.split(":"))]
