"""Updates as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.schemas.views import UpdateView

_FIXED = ("update", "allocation", "time", "counts")
_PIECE = 1 << 16


def updates_as_csv(metrics: Sequence[str], updates: Iterable[UpdateView]) -> Iterator[str]:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow([*_FIXED, *map(_heading, metrics)])
    for each in updates:
        fixed = (each.update, each.allocation, each.time.isoformat(), str(each.counts).lower())
        writer.writerow([*fixed, *map(each.metrics.get, metrics)])
        if buffer.tell() > _PIECE:
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


def _heading(name: str) -> str:
    """A spreadsheet would run a name that looks like a formula."""
    name = "".join(character if character.isprintable() else " " for character in name)
    return (
        f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else f"metrics.{name}" if name in _FIXED else name
    )
