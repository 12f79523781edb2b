"""This installation's part of a view of several. What an arm has left here when it moved on is no part of it.

`left_out` names further such copies, which only the caller can know of.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from orchestrator.model.records import State
from orchestrator.schemas.filters import EventQuery, Search
from orchestrator.schemas.shares import EventBatch, Likeness, Lineup, OverviewShare, Portion, Statistics
from orchestrator.schemas.sketches import ArmVersion, Figures, Tracing
from orchestrator.schemas.views import ArmSummary
from orchestrator.service.context import Context
from orchestrator.service.reconciler import reconcile_active
from orchestrator.service.reports import differences, overview
from orchestrator.service.reports.arms import all_events
from orchestrator.service.reports.entrants import StoredEntrants, trained_at
from orchestrator.store.queries import among, installation_name
from orchestrator.store.search import search_summaries
from orchestrator.store.tables import ArmRow, CampaignRow

FIRST_NEWS = 10_000  # events, for a caller that has had none yet


def overview_share(context: Context, search: Search, left_out: Sequence[str]) -> Portion[OverviewShare]:
    with context.database.read() as session:
        (within, leaving), now = _counting(session, left_out), context.clock.now()
        shown = overview.overview_of(session, search, now, within)
        found, listed = (
            [each.name for each in shown.campaigns],
            [*within, *([] if search.archived else [~ArmRow.archived])],
        )
        if search.search or search.state:
            shown.campaigns = overview.campaigns_of(session, listed, now)
        return Portion(share=OverviewShare(shown, found, trained_at(session, listed)), leaving=leaving)


def statistics_share(context: Context, left_out: Sequence[str]) -> Portion[Statistics]:
    with context.database.read() as session:
        within, leaving = _counting(session, left_out)
        return Portion(share=overview.statistics_of(session, context.clock.now(), within), leaving=leaving)


def lineup_share(context: Context, campaign: str, search: Search, left_out: Sequence[str]) -> Portion[Lineup | None]:
    with context.database.read() as session:
        within, leaving = _counting(session, left_out)
        own = [name for name in leaving if name.startswith(f"{campaign}/")]
        return Portion(share=StoredEntrants(context, session, within).lineup(campaign, search), leaving=own)


def figures(context: Context, arms: Sequence[ArmVersion], metric: str) -> dict[int, Figures]:
    with context.database.read() as session:
        return StoredEntrants(context, session).figures(arms, metric)


def summaries(context: Context, arms: Sequence[ArmVersion]) -> dict[int, ArmSummary]:
    return context.summaries([arm.id for arm in arms])


def tracings(
    context: Context, groups: Sequence[tuple[list[ArmVersion], str]], first: int, last: int | None
) -> list[Tracing]:
    with context.database.read() as session:
        return StoredEntrants(context, session).tracings(groups, first, last)


def news(context: Context, cursors: dict[str, int]) -> EventBatch:
    """`cursors` has the last id seen, by installation, since a rebuilt database numbers its events anew.

    It brings the arms up to date first, as no service may be running here.
    """
    context.refreshes.unless_crowded(lambda: reconcile_active(context, ask=False))
    name = installation_name(context.database)
    page = all_events(context, str(cursors[name]) if name in cursors else None, FIRST_NEWS, EventQuery(tail=FIRST_NEWS))
    return EventBatch(name, page.items, bool(page.cursor))


def likeness(context: Context, full_name: str) -> Likeness:
    return differences.likeness(context, full_name)


def matching(arms: Sequence[tuple[ArmSummary, dict[str, Any]]], search: Search) -> list[ArmSummary]:
    """Of arms that are in no database here, each with its params."""
    wanted = [
        (arm, params)
        for arm, params in arms
        if (search.archived or not arm.archived)
        and (bool(arm.next_step) if search.state == "attention" else search.state in (None, arm.state))
    ]
    return [wanted[place][0] for place in search_summaries(search.search, wanted)]


def _counting(session: Session, left_out: Sequence[str]) -> tuple[overview.Within, list[str]]:
    """The condition for the arms that count, and the names of those among them that have been handed off."""
    gone = ArmRow.state == State.HANDED_OFF.value
    query = select(ArmRow.id, CampaignRow.name + "/" + ArmRow.name).join(CampaignRow).where(gone, ~ArmRow.archived)
    leaving = {arm_id: name for arm_id, name in session.execute(query) if name not in left_out}
    return [~gone | among(ArmRow.id, [*leaving])], [*leaving.values()]
