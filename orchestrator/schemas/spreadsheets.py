"""Updates and results as CSV, in which users' text stays text."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from orchestrator.model.placeholders import leaves
from orchestrator.schemas.views import ArmResult, NamedUpdate, ResultGroup, UpdateView

_PIECE = 1 << 16


def updates_as_csv(metrics: Sequence[str], updates: Iterable[UpdateView], *, with_arm: bool = False) -> Iterator[str]:
    rows = (([_text(each.arm)] if isinstance(each, NamedUpdate) else [], each) for each in updates)
    return _updates(["arm"] * with_arm, metrics, rows)


def attempts_as_csv(metrics: Sequence[str], attempts: Iterable[Iterable[UpdateView]]) -> Iterator[str]:
    return _updates(["attempt"], metrics, (([n], each) for n, updates in enumerate(attempts, 1) for each in updates))


def _updates(
    leading: list[str], metrics: Sequence[str], updates: Iterable[tuple[Sequence[object], UpdateView]]
) -> Iterator[str]:
    fixed = [*leading, "update", "allocation", "time", "counts"]
    rows = (
        [
            *(*first, each.update, each.allocation, each.time.isoformat(), str(each.counts).lower()),
            *map(each.metrics.get, metrics),
        ]
        for first, each in updates
    )
    return _table([*fixed, *_headings("metrics", metrics, fixed)], rows)


def results_as_csv(results: Sequence[ArmResult]) -> Iterator[str]:
    fixed = ["campaign", "name", *["cluster"] * any(each.cluster for each in results), "state", "seed", "update"]
    fixed += ["as_of"] * any(each.as_of for each in results)
    return _compared(results, fixed, [each.metrics for each in results])


def groups_as_csv(groups: Sequence[ResultGroup]) -> Iterator[str]:
    spreads = [
        {f"{name}.{part}": value for name, spread in each.metrics.items() for part, value in spread} for each in groups
    ]
    return _compared(groups, ["campaign", "name", "seeds", "completed", "update"], spreads)


def _compared(
    rows: Sequence[ArmResult | ResultGroup], fixed: list[str], metrics: list[dict[str, Any]]
) -> Iterator[str]:
    params = [leaves(each.params) for each in rows]
    keys, names = ([*dict.fromkeys(name for each in table for name in each)] for table in (params, metrics))
    cells = (
        [
            *(_cell(getattr(row, name)) for name in fixed),
            *(_cell(own.get(key)) for key in keys),
            *map(values.get, names),
        ]
        for row, own, values in zip(rows, params, metrics, strict=True)
    )
    return _table([*fixed, *_headings("params", keys, [*fixed, *names]), *_headings("metrics", names, fixed)], cells)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(headings)
    for row in rows:
        writer.writerow(row)
        if buffer.tell() > _PIECE:
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


def _headings(kind: str, names: Sequence[str], taken: Sequence[str]) -> list[str]:
    return [f"{kind}.{name}" if name in taken else _text(name) for name in names]


def _cell(value: Any) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    return _text(value) if isinstance(value, str) else json.dumps(value) if isinstance(value, list | bool) else value


def _text(text: str) -> str:
    """A spreadsheet would run what looks like a formula."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
