"""Which arm of a campaign wins: its arms filtered, ranked and grouped, and which of them to draw in which colour."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from orchestrator.model.records import State
from orchestrator.schemas.comparison import (
    MOST_CURVES,
    SETTING,
    CampaignComparison,
    ComparisonQuery,
    Drawn,
    Final,
    Outlay,
    RankedArm,
    RankedGroup,
)
from orchestrator.schemas.filters import Search
from orchestrator.schemas.shares import Entrant, Lineup
from orchestrator.schemas.sketches import ArmVersion, Figures, Tracing
from orchestrator.schemas.views import ArmSummary
from orchestrator.service.context import Context
from orchestrator.service.reports import overview
from orchestrator.service.reports.bands import band_of
from orchestrator.service.reports.entrants import StoredEntrants
from orchestrator.service.reports.results import USUAL_METRICS, lowest_wins, spread, with_each_seed_once
from orchestrator.store.results import without_seed
from orchestrator.store.search import fold, passes, text_of

T = TypeVar("T")
COLOURS = 12
_ZOOMED_ARMS = 100  # more would take too long to read again for each zoom
_OF_GROUPS = "group."
_NOTHING = Figures(None, None, None, None, None)


Groups = dict[str, list[Entrant]]


class EntrantSource(Protocol):
    """A comparison calls each method at most once, since each may be a round trip to every cluster."""

    def lineup(self, campaign: str, search: Search) -> Lineup | None: ...

    def figures(self, arms: Sequence[ArmVersion], metric: str) -> dict[int, Figures]: ...

    def summaries(self, arms: Sequence[ArmVersion]) -> dict[int, ArmSummary]: ...

    def tracings(
        self, groups: Sequence[tuple[list[ArmVersion], str]], first: int, last: int | None
    ) -> list[Tracing]: ...


def compare(context: Context, campaign: str, query: ComparisonQuery) -> CampaignComparison:
    with context.database.read() as session:
        return compare_from(StoredEntrants(context, session), campaign, query)


def compare_from(source: EntrantSource, campaign: str, query: ComparisonQuery) -> CampaignComparison:
    lineup = source.lineup(campaign, Search(search=query.search, state=query.state, archived=query.archived))
    if lineup is None:
        raise overview.no_such_campaign(campaign)
    return _Contest(source, lineup, query).report()


class _Contest:
    def __init__(self, source: EntrantSource, lineup: Lineup, query: ComparisonQuery) -> None:
        self._source, self._lineup, self._query = source, lineup, query
        self._everyone = everyone = lineup.entrants
        _fill_in(everyone)
        self._params, self._shared = overview.split_params([arm.params for arm in everyone])
        self._names = names = sorted({name for arm in everyone for name in arm.metrics})
        bests = [arm.design.best for arm in everyone if arm.design.best]
        usual = [name for name in (*(best["metric"] for best in bests), *USUAL_METRICS, *names) if name in names]
        self._metrics = [name for name in dict.fromkeys(query.metric) if name in names] or usual[:1]
        self._lowest = query.wins == "min" if query.wins else all(lowest_wins(m, bests) for m in self._metrics[:1])
        by = [name for name in dict.fromkeys(query.group) if name in self._params]
        self._by = [SETTING] if SETTING in query.group else by
        self._families = _by_params(everyone, by) if by and SETTING not in query.group else _by_setting(everyone)

    def report(self) -> CampaignComparison:
        query, by = self._query, self._by
        arms = self._ranked(self._matching(), lambda arm: arm.cells)
        groups = _narrowed(self._families, arms)
        seeds = by in ([], [SETTING])
        views = {name: _group_view(name, each, self._families[name], seeds=seeds) for name, each in groups.items()}
        if by:
            cells = {name: _group_cells(views[name], members) for name, members in groups.items()}
            wanted = [each.removeprefix(_OF_GROUPS) for each in query.filter if each.startswith(_OF_GROUPS)]
            order = self._ranked([name for name in groups if _meets(cells[name], wanted)], cells.__getitem__)
            groups, views = {name: groups[name] for name in order}, {name: views[name] for name in order}
        means = {name: each.last.mean for name, each in views.items() if each.last and each.last.mean is not None}
        out = [name for name, each in views.items() if each.failed or (each.last and name not in means)]
        leaders = sorted(means.keys() - {*out}, key=lambda name: (means[name] * (1 if self._lowest else -1), name))
        candidates = groups if by else {arm.name: [arm] for arm in arms}
        metrics = set(self._metrics)
        drawable = [
            name
            for name, each in candidates.items()
            if any(arm.in_reach and metrics.intersection(arm.metrics) for arm in each)
        ]
        against = next((name for name in (query.against, *by, *self._params) if name in self._params), None)
        shown = self._source.summaries([arm.key for arm in arms[: query.limit]])
        return CampaignComparison(
            summary=self._lineup.summary,
            outlay=_outlay(self._lineup),
            params=self._params,
            shared={name: text_of(value) for name, value in self._shared.items()},
            metric_names=self._names,
            metrics=self._metrics,
            wins="min" if self._lowest else "max",
            group=by,
            leaders=[views[name] for name in leaders[:2]],
            out_of_the_running=out,
            groups=[*views.values()][: query.limit] if by else [],
            arms=[_arm_view(arm, dict(shown[arm.key.id]), self._params) for arm in arms if arm.key.id in shown],
            matching={"arms": len(arms), "groups": len(groups) if by else 0, "curves": len(drawable)},
            drawn=self._drawn(candidates, query.draw or _the_first(drawable)),
            against=against,
            finals=[*_finals(groups, against)] if against else [],
        )

    def _matching(self) -> list[Entrant]:
        arms, figures = [arm for arm in self._everyone if arm.matches], dict[int, Figures]()
        for metric in self._metrics[:1]:
            figures = self._source.figures([a.key for a in arms if metric in a.metrics], metric)
        for arm in arms:
            arm.cells["last"], low, low_at, high, high_at = figures.get(arm.key.id, _NOTHING)
            arm.cells["best"], arm.best_at = (low, low_at) if self._lowest else (high, high_at)
        filters = [each for each in self._query.filter if not each.startswith(_OF_GROUPS)]
        return [arm for arm in arms if _meets(arm.cells, filters)]

    def _ranked(self, rows: list[T], cells_of: Callable[[T], dict[str, Any]]) -> list[T]:
        """A metric's best values come first. Those that have failed or have no value come last either way."""
        column = self._query.sort
        of_the_metric = column in ("last", "best")

        def key(row: T) -> tuple[int, Any] | None:
            value = cells_of(row).get(column)
            if isinstance(value, int | float):
                return 0, value
            return None if value is None or of_the_metric else (1, fold(text_of(value)))

        keyed = [(key(row), row) for row in rows]
        known = [(place, row) for place, row in keyed if place]
        known.sort(key=lambda each: each[0], reverse=self._query.reverse != (of_the_metric and not self._lowest))
        known.sort(key=lambda each: of_the_metric and bool(cells_of(each[1])["failed"]))
        return [*(row for _, row in known), *(row for place, row in keyed if not place)]

    def _drawn(self, candidates: Groups, names: list[str]) -> list[Drawn]:
        """One that is named stays, though a search hides its row."""
        members = {**(self._families if self._by else {arm.name: [arm] for arm in self._everyone}), **candidates}
        names = [name for name in names if any(arm.in_reach for arm in members.get(name, ()))]
        drawn = _looks(names, self._families, grouped=bool(self._by))
        few = sum(len(members[each.name]) for each in drawn) <= _ZOOMED_ARMS
        first, last = (self._query.first, self._query.last) if few else (1, None)
        for each in drawn:
            arms = members[each.name]
            each.version = f"{arms[0].key.created_at}:{sum(arm.key.version for arm in arms)}"
        wanted = [(each, metric) for each in drawn for metric in self._metrics if self._by]
        having = [([arm.key for arm in members[each.name] if metric in arm.metrics], metric) for each, metric in wanted]
        for (each, metric), tracing in zip(wanted, self._source.tracings(having, first, last), strict=True):
            each.bands[metric] = band_of(tracing, first)
        return drawn


def _fill_in(arms: list[Entrant]) -> None:
    """The trainer's settings that differ count as params too."""
    varied, _ = overview.split_params([arm.design.trainer for arm in arms if arm.design.trainer])
    for arm in arms:
        arm.params = {**{key: arm.design.trainer[key] for key in varied if key in arm.design.trainer}, **arm.params}
        arm.cells |= {f"params.{key}": value for key, value in arm.params.items()}
        arm.cells |= {"name": arm.name, "failed": arm.cells["state"] == State.FAILED}


def _meets(cells: dict[str, Any], filters: Sequence[str]) -> bool:
    for each in filters:  # a param's name may hold a colon too
        column = max((name for name in cells if each.startswith(f"{name}:")), key=len, default=each.partition(":")[0])
        if not passes(cells.get(column), each[len(column) + 1 :]):
            return False
    return True


def _by_setting(arms: list[Entrant]) -> Groups:
    alike = defaultdict(list)
    for arm in arms:
        alike[arm.design.setting].append(arm)
    found = [members for each in alike.values() for members in with_each_seed_once(each)]
    names = [_few(without_seed(arm.name) for arm in members) for members in found]
    namesakes = Counter(names)  # a rollback or an edit has made some seeds another experiment
    return {
        name if namesakes[name] == 1 else _few(arm.name for arm in members): members
        for name, members in zip(names, found, strict=True)
    }


def _few(names: Iterable[str]) -> str:
    first, *others = dict.fromkeys(names)
    return ", ".join([first, *others]) if len(others) < 3 else f"{first} and {len(others)} more"


def _by_params(arms: list[Entrant], by: list[str]) -> Groups:
    groups = defaultdict(list)
    for arm in arms:
        parts = (f"{key}={text_of(arm.params[key])}" if key in arm.params else f"no {key}" for key in by)
        groups[", ".join(parts)].append(arm)
    return groups


def _narrowed(groups: Groups, arms: list[Entrant]) -> Groups:
    kept = {arm.key for arm in arms}
    narrowed = {name: [arm for arm in members if arm.key in kept] for name, members in groups.items()}
    return {name: members for name, members in narrowed.items() if members}


def _group_view(name: str, members: list[Entrant], family: list[Entrant], *, seeds: bool) -> RankedGroup:
    """Archiving a seed that has diverged does not make its setting a good one."""
    last, best = ([arm.cells[key] for arm in members if arm.cells[key] is not None] for key in ("last", "best"))
    return RankedGroup(
        name=name,
        arms=len(members),
        completed=sum(arm.cells["state"] == State.COMPLETED for arm in members),
        failed=sum(arm.cells["failed"] for arm in (family if seeds else members)),
        left_out=len(family) - len(members),
        update=min(arm.cells["update"] for arm in members),
        last=spread(last) if last else None,
        best=spread(best) if best else None,
    )


def _group_cells(view: RankedGroup, members: list[Entrant]) -> dict[str, Any]:
    """With any other column in which all its arms agree."""
    agreed = {key: value for key, value in members[0].cells.items() if all(a.cells.get(key) == value for a in members)}
    means = {"last": view.last and view.last.mean, "best": view.best and view.best.mean}
    return {**agreed, **dict(view), **means}


def _the_first(names: list[str]) -> list[str]:
    """All if they fit, and otherwise no more than have a colour each."""
    return names if len(names) <= MOST_CURVES else names[:COLOURS]


def _looks(chosen: list[str], families: Groups, *, grouped: bool) -> list[Drawn]:
    """A colour goes by the order of submission, so no filter moves it, unless another that is drawn has it too."""
    drawn, taken, wanted = [], set[int](), set(chosen)
    for place, (family, members) in enumerate(families.items()):
        names = [family] if grouped else [arm.name for arm in members]
        if not wanted.isdisjoint(names):
            free = (each % COLOURS for each in range(place, place + COLOURS) if each % COLOURS not in taken)
            again = len(taken) == COLOURS
            taken.add(colour := next(free, place % COLOURS))
            looks = enumerate(names, int(again))
            drawn += [Drawn(name=n, colour=colour, dash=dash, version="", bands={}) for dash, n in looks if n in wanted]
    return drawn


def _finals(groups: Groups, against: str) -> Iterable[Final]:
    for name, members in groups.items():
        for arm in (each for each in members if against in each.params and each.cells["last"] is not None):
            last = arm.cells["last"]
            finite = not isinstance(last, str) and math.fabs(last) < 1e300
            yield Final(arm=arm.name, group=name, x=text_of(arm.params[against]), y=last if finite else None)


def _arm_view(arm: Entrant, summary: dict[str, Any], params: list[str]) -> RankedArm:
    own = {name: text_of(arm.params[name]) for name in params if name in arm.params}
    return RankedArm(**summary, params=own, last=arm.cells["last"], best=arm.cells["best"], best_at=arm.best_at)


def _outlay(lineup: Lineup) -> Outlay:
    budgets = [(arm.design.budget, arm.cells["gpu_hours"]) for arm in lineup.entrants if arm.design.budget]
    return Outlay(
        max_gpu_hours=sum(budget for budget, _ in budgets),
        budgeted=len(budgets),
        budget_used=round(sum(used for _, used in budgets), 3),
        checkpoints=lineup.checkpoints,
    )
