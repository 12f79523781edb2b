"""Long lists come in pages."""

from collections.abc import Callable, Iterator

from orchestrator.schemas.views import ItemT, Page

PAGE = 1000


def every(fetch: Callable[[str | None], Page[ItemT]]) -> Iterator[ItemT]:
    """The items of all pages."""
    page = fetch(None)
    yield from page.items
    while page.cursor:
        page = fetch(page.cursor)
        yield from page.items
