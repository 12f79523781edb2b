"""Plain text, tables and JSON. What scripts and other people wrote must not be obeyed by the terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import BaseModel


_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# A control character, and after an escape the rest of its sequence. `re` finds a leading class fastest.
_SEQUENCE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f](?:(?<=\x1b)(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?))?"
)
_HARMLESS = b"\t\n\r" + bytes({*range(0x20, 0x100)} - {0x7F, 0xC2})  # in UTF-8, U+0080 to U+009F begin with C2
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_COLOURS = {"completed": "green", "running": "cyan", "failed": "red", "invalid": "red", "stopping": "yellow"}
_MOST_TO_WRAP = 500  # rows; Rich takes a millisecond for each


def printable(text: str) -> str:
    return text if text.isprintable() else _CONTROL.sub("?", text)


def log_text(text: str, *, colours: bool) -> str:
    """Progress bars keep their carriage returns. Nothing else may move the cursor, or set the clipboard."""
    if not text.encode(errors="replace").translate(None, _HARMLESS):  # as most of a log is; this is ten times as fast
        return text
    return _SEQUENCE.sub(lambda match: match[0] if colours and _COLOUR.fullmatch(match[0]) else "", text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """On a terminal the last column wraps. Elsewhere nothing does, so that lines can be searched.

    Every cell passes as plain text: Rich's markup would eat `[rank0]`.
    """
    rows = list(rows)
    if not sys.stdout.isatty() or len(rows) > _MOST_TO_WRAP:
        print("\n".join(aligned(headings, rows)))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, no_wrap=heading != headings[-1], overflow="fold")
    for row in map(_cells, rows):
        table.add_row(*(Text(cell, style=_COLOURS.get(cell, "")) for cell in row))
    Console().print(table)


def aligned(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    columns = [_cells(column) for column in zip(headings, *rows, strict=True)]
    line = "  ".join([*(f"%-{max(map(len, column))}s" for column in columns[:-1]), "%s"])
    return [(line % row).rstrip() for row in zip(*columns, strict=True)]


def _cells(values: Iterable[object]) -> list[str]:
    plain = [cell if type(cell) is str else "" if cell is None else str(cell) for cell in values]
    return plain if "".join(plain).isprintable() else [*map(printable, plain)]


def print_json(value: "BaseModel | Sequence[BaseModel]") -> None:
    items = value if isinstance(value, Sequence) else [value]
    plain = [item.model_dump(mode="json") for item in items]
    print(json.dumps(plain if isinstance(value, Sequence) else plain[0], indent=2))


def when(moment: datetime) -> str:
    """In local time, to the minute, with the day unless that is today."""
    local = moment.astimezone()
    today = local.date() == datetime.now(local.tzinfo).date()
    return local.time().isoformat("minutes") if today else f"{local:%Y-%m-%d %H:%M}"


def number(value: object) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
