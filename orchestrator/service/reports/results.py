"""One row for each arm with each metric's last value, and the same for each setting over its seeds."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from sqlalchemy import select, update

from orchestrator.errors import BadInputError, suggest
from orchestrator.model.arm import ArmSpec
from orchestrator.schemas.filters import ResultQuery
from orchestrator.schemas.paging import PAGE
from orchestrator.schemas.views import ArmResult, ResultGroup, ResultRow, Spread
from orchestrator.service.context import Context
from orchestrator.store.results import results_of, without_seed
from orchestrator.store.tables import ArmRow, CampaignRow


class _Seeded(Protocol):
    name: str
    seed: int


SeededT = TypeVar("SeededT", bound=_Seeded)
RowT = TypeVar("RowT", ArmResult, ResultGroup)
USUAL_METRICS = ("eval_loss", "val_loss", "loss")
_HIGHER_IS_BETTER = re.compile(
    r"(?<![a-z])(acc(uracy)?|f1|auc|auroc|m?ap|m?iou|dice|bleu|rouge[a-z]*|score|reward|return|precision|recall|em"
    r"|exact_match|pass|psnr|ssim|r2|top)(?![a-z])",
    re.IGNORECASE,
)


def results(rows: Sequence[ResultRow], query: ResultQuery) -> list[ArmResult]:
    found = [result for result, _ in rows]
    bests = (facts["best"] for _, facts in rows)
    if query.sort is None:
        return found
    ranked = _sorted(found, query.sort, lowest_wins(query.sort, bests) != query.reverse, _last)
    return sorted(ranked, key=lambda arm: arm.state == "failed")


def groups(rows: Sequence[ResultRow], query: ResultQuery) -> list[ResultGroup]:
    """Best first: by `sort`, by the metric of `checkpoints.best`, or by a loss."""
    members = defaultdict(list)
    for result, facts in rows:
        members[result.campaign, facts["setting"]].append(result)
    found = [_group(arms) for alike in members.values() for arms in with_each_seed_once(alike)]
    namesakes = Counter((each.campaign, each.name) for each in found)
    for each in found:  # a rollback or an edit has made some seeds another experiment
        each.name = each.name if namesakes[each.campaign, each.name] == 1 else ", ".join(each.arms)
    wanted = [*(facts["best"]["metric"] for _, facts in rows if facts["best"]), *USUAL_METRICS]
    metric = query.sort or next((name for name in wanted if any(name in each.metrics for each in found)), None)
    if metric is None:
        return found
    lowest = lowest_wins(metric, (facts["best"] for _, facts in rows)) != query.reverse
    # What an arm reported after its last save does not count, so one that has diverged still has a finite value.
    ranked = _sorted(found, metric, lowest, lambda group, name: group.metrics[name].mean)
    ranked.sort(key=lambda group: group.failed > 0)
    if ranked and not ranked[0].failed and metric in ranked[0].metrics and ranked[0].metrics[metric].mean is not None:
        ranked[0].wins_by, ranked[0].wins_as = metric, "min" if lowest else "max"
    return ranked


def result_rows(context: Context, ids: Sequence[int]) -> list[ResultRow]:
    rows, computed = [], []
    columns = ArmRow.id, CampaignRow.name, ArmRow.name, ArmRow.state, ArmRow.params, ArmRow.last_update, ArmRow.results
    with context.database.read() as session:
        for start in range(0, len(ids), PAGE):
            page = (
                select(*columns).join(CampaignRow).where(ArmRow.id.in_(ids[start : start + PAGE])).order_by(ArmRow.id)
            )
            for arm_id, campaign, name, state, params, last, known in session.connection().execute(page).all():
                facts = known
                if facts is None:
                    arm = session.get_one(ArmRow, arm_id)
                    facts = results_of(session, arm, ArmSpec.model_validate(arm.spec))
                    computed += [] if arm.active else [(arm_id, arm.version, facts)]
                seed = params.pop("seed", 0)
                params |= facts.get("hidden", {})
                said = {"seed": seed, "params": params, "update": last, "metrics": facts["metrics"]}
                rows.append((ArmResult(campaign=campaign, name=name, state=state, **said), facts))
    if computed:  # of arms that ended under an earlier release
        with context.database.write() as session:
            for arm_id, version, facts in computed:
                session.execute(
                    update(ArmRow).where(ArmRow.id == arm_id, ArmRow.version == version).values(results=facts)
                )
    return rows


def lowest_wins(metric: str, bests: Iterable[dict[str, str] | None]) -> bool:
    """`bests` are the arms' `checkpoints.best`."""
    modes = (best["mode"] for best in bests if best and best["metric"] == metric)
    higher = _HIGHER_IS_BETTER.search(metric) and not re.search("loss|err", metric, re.IGNORECASE)
    return bool(next(modes, "max" if higher else "min") == "min")


def _last(result: ArmResult, metric: str) -> Any:
    return result.metrics[metric]


def _sorted(rows: list[RowT], metric: str, lowest: bool, value_of: Callable[[RowT, str], Any]) -> list[RowT]:
    """Those with no finite value come last."""
    known = {name for each in rows for name in each.metrics}
    if known and metric not in known:
        raise BadInputError(f"--sort: no arm has the metric {metric}. {suggest(metric, known, 'metrics')}")

    def key(row: RowT) -> float:
        value = value_of(row, metric) if metric in row.metrics else None
        return (value if lowest else -value) if isinstance(value, int | float) else math.inf

    return sorted(rows, key=key)


def with_each_seed_once(arms: list[SeededT]) -> list[list[SeededT]]:
    """Arms with one seed differ in something else, such as their code or their `--from`. Then the names decide."""
    if len({each.seed for each in arms}) == len(arms):
        return [arms]
    by_name = defaultdict(list)
    for each in arms:
        by_name[without_seed(each.name)].append(each)
    return [*by_name.values()]


def _group(arms: list[ArmResult]) -> ResultGroup:
    names = dict.fromkeys(without_seed(each.name) for each in arms)
    metrics = sorted({name for each in arms for name in each.metrics})
    return ResultGroup(
        campaign=arms[0].campaign,
        name=", ".join(names),
        params=arms[0].params,
        arms=[each.name for each in arms],
        seeds=[each.seed for each in arms],
        completed=sum(each.state == "completed" for each in arms),
        failed=sum(each.state == "failed" for each in arms),
        update=min(each.update for each in arms),
        metrics={name: spread([each.metrics[name] for each in arms if name in each.metrics]) for name in metrics},
    )


def spread(values: list[Any]) -> Spread:
    """A seed that has diverged leaves no mean: without it the setting would look better than it is."""
    if not all(isinstance(each, int | float) and abs(each) < 1e150 for each in values):
        return Spread(count=len(values), mean=None, std=None, min=None, max=None)
    mean = statistics.fmean(values) if len(set(values)) > 1 else values[0]  # or rounding would show as a spread
    std = math.sqrt(math.fsum((each - mean) ** 2 for each in values) / (len(values) - 1)) if values[1:] else None
    return Spread(count=len(values), mean=mean, std=std, min=min(values), max=max(values))
