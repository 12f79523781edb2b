"""Results as text for people: only the params that differ, and with groups, which setting wins."""

import json
from collections.abc import Sequence
from typing import Any

from orchestrator.cli.output.arms import cluster_of
from orchestrator.cli.output.text import number, print_table, printable
from orchestrator.errors import BadInputError, listed, suggest
from orchestrator.model.fields import format_count
from orchestrator.model.placeholders import leaves
from orchestrator.schemas.views import ArmResult, ResultGroup, Spread

_BOOKKEEPING = ("lr", "epoch", "stage", "grad_norm", "update_norm", "peak_memory_gb", "mfu", "runtime", "_per_second")


def print_results(results: Sequence[ArmResult], wanted: Sequence[str]) -> None:
    (keys, metrics), spread = _columns(results, wanted), any(each.cluster for each in results)
    rows = (
        (
            *(f"{each.campaign}/{each.name}", *[cluster_of(each)] * spread, each.state, each.update),
            *(_param(params.get(key)) for params in [leaves(each.params)] for key in keys),
            *(number(each.metrics.get(name)) for name in metrics),
        )
        for each in results
    )
    print_table(("ARM", *["CLUSTER"] * spread, "STATE", "UPDATE", *map(printable, (*keys, *metrics))), rows)


def print_groups(groups: Sequence[ResultGroup], wanted: Sequence[str]) -> None:
    keys, metrics = _columns(groups, wanted)
    rows = (
        (
            *(f"{each.campaign}/{each.name}", len(each.seeds), each.update),
            *(_param(params.get(key)) for params in [leaves(each.params)] for key in keys),
            *(_spread(each.metrics.get(name)) for name in metrics),
        )
        for each in groups
    )
    print_table(("SETTING", "SEEDS", "UPDATE", *map(printable, (*keys, *metrics))), rows)
    if groups and groups[0].wins_by:
        print(printable("\n" + " ".join(_verdict(groups, groups[0].wins_by))))


def _verdict(groups: Sequence[ResultGroup], metric: str) -> list[str]:
    first, *others = (
        each for each in groups if not each.failed and metric in each.metrics and each.metrics[metric].mean is not None
    )
    best, end = first.metrics[metric], "lowest" if first.wins_as == "min" else "highest"
    said = [f"{first.name} wins, with the {end} {metric}: {_spread(best)} over {format_count(best.count, 'seed')}."]
    if others:
        second = others[0].metrics[metric]
        gap, noise = abs((best.mean or 0.0) - (second.mean or 0.0)), max(best.std or 0.0, second.std or 0.0)
        close = ", which is within the spread over seeds" * (gap <= noise and noise > 0)
        said.append(f"Next is {others[0].name}, with {_spread(second)}{close}.")
    if failed := [each.name for each in groups if each.failed]:
        said.append(f"Left out, as a seed has failed: {listed(failed)}.")
    if unfinished := sum(len(each.arms) - each.completed for each in groups):
        said.append(f"Not complete: {format_count(unfinished, 'arm')}.")
    return said


def _columns(rows: Sequence[ArmResult | ResultGroup], wanted: Sequence[str]) -> tuple[list[str], list[str]]:
    params = [leaves(each.params) for each in rows]
    keys = dict.fromkeys(key for each in params for key in each)
    differing = [key for key in keys if any(each.get(key) != params[0].get(key) for each in params)]
    names = sorted({name for each in rows for name in each.metrics})
    if unknown := next((name for name in wanted if names and name not in names), None):
        raise BadInputError(f"--metric: no arm has the metric {unknown}. {suggest(unknown, names, 'metrics')}")
    shown = [name for name in names if name not in _BOOKKEEPING and not name.endswith(_BOOKKEEPING[-2:])]
    return differing, [*wanted] or shown or names


def _param(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _spread(spread: Spread | None) -> str:
    if spread is None or spread.mean is None:
        return "" if spread is None else "not finite"
    return f"{spread.mean:.5g}" + ("" if spread.std is None else f" ± {spread.std:.2g}")
