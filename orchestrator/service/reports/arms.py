"""Arms as they stand, and their events."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from sqlalchemy import select

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.model.past_shapes import most_logs
from orchestrator.model.records import Request, State
from orchestrator.model.secrets import Masker
from orchestrator.schemas.filters import EventQuery, Selection
from orchestrator.schemas.paging import PAGE, every
from orchestrator.schemas.views import ArmDetail, ArmSummary, Change, CheckpointView, EventView, Page
from orchestrator.service.context import Context
from orchestrator.service.reconciler import read_code, reconcile_active, refresh
from orchestrator.store import queries
from orchestrator.store.queries import get_arm
from orchestrator.store.selection import select_ids, select_page
from orchestrator.store.tables import ArmRow, CampaignRow
from trainonce.errors import TrainonceError
from trainonce.saving.seal import find_problems, seal_path

FOLLOW_INTERVAL = 0.5


def arms(
    context: Context,
    names: Sequence[str] = (),
    cursor: str | None = None,
    limit: int = PAGE,
    which: Selection | None = None,
) -> Page[ArmSummary]:
    (after,) = queries.parse_cursor(cursor, 1)
    if cursor is None:
        _refresh_active(context, names)
    with context.database.read() as session:
        wanted = select_page(session, names, which or Selection(), after, limit + 1)
        found = queries.summaries_where(session, wanted, limit + 1, context.clock.now())
    return Page(items=[*found.values()][:limit], cursor=str([*found][limit - 1]) if len(found) > limit else None)


def select_arms(context: Context, names: Sequence[str], which: Selection, *, fresh: bool = True) -> list[int]:
    if fresh:
        _refresh_active(context, names)
    with context.database.read() as session:
        return select_ids(session, names, which)


def _refresh_active(context: Context, names: Sequence[str] = ()) -> None:
    context.refreshes.unless_crowded(lambda: reconcile_active(context, names, ask=False))


def names_starting(context: Context, start: str) -> list[str]:
    """For a shell's completion: campaigns, full names, and once something is typed, short names."""
    with context.database.read() as session:
        rows = session.execute(select(CampaignRow.name, ArmRow.name, ArmRow.family).join(ArmRow)).all()
    known = {campaign for campaign, *_ in rows}
    for campaign, *names in rows if start else ():
        known.update(each for name in names if name for each in (name, f"{campaign}/{name}"))
    return sorted(name for name in known if name.startswith(start))[:PAGE]


def show(context: Context, campaign: str, arm: str) -> ArmDetail:
    refresh(context, campaign, arm)
    with context.database.read() as session:
        row = get_arm(session, campaign, arm)
        detail = queries.detail(session, row, context.clock.now())
        now, first = row.spec["resources"], row.record["spec"]["resources"]
        reshaped = row.spec.get("batch_ranks") or any(
            now.get(key) != first.get(key) for key in ("nodes", "alternatives")
        )
    if reshaped:  # an earlier job may have had more logs than any of today's shapes
        with suppress(OSError, TrainonceError):
            detail.logs = max(most_logs(each.history()) for each in ArmDirectory(Path(detail.directory)).attempts())
    detail.code = read_code(Path(detail.directory), detail.reason) if detail.state is State.FAILED else None
    # A running job may have pruned one just now, or saved one that this host does not see yet.
    if detail.state not in (State.RUNNING, State.STOPPING, State.HANDED_OFF):
        with suppress(OSError, TrainonceError):  # that is no verdict on them
            _look_at([each for each in detail.checkpoints if each.status == "valid"])
    return detail


def _look_at(checkpoints: list[CheckpointView]) -> None:
    """The journals do not know of a purge. Sizes are compared in the newest, and the others must have their seals."""
    for each in checkpoints:
        path = Path(each.path)
        if not path.exists():
            each.problems = ["it is gone, or cannot be seen from this host"]
        elif each is checkpoints[-1] or not seal_path(path).exists():
            each.problems = find_problems(path, each.update, quick=True)
        each.status = "invalid" if each.problems else "valid"


def describe_change(context: Context, arm_id: int, directory: ArmDirectory, request: Request | None) -> Change:
    """What a verb did, or would do, by that request."""
    now = context.summaries([arm_id])[arm_id]
    message = Masker(directory.history().specs)(request.reason) if request else f"Nothing to change: it is {now.state}."
    return Change(changed=request is not None, message=message, arm=now)


def events(
    context: Context,
    campaign: str,
    arm: str,
    cursor: str | None = None,
    limit: int = PAGE,
    which: EventQuery | None = None,
) -> Page[EventView]:
    if not (cursor or (which and which.tail)):
        refresh(context, campaign, arm)
    with context.database.read() as session:
        return queries.events(session, get_arm(session, campaign, arm), which or EventQuery(), cursor, limit)


def all_events(
    context: Context, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None
) -> Page[EventView]:
    with context.database.read() as session:
        return queries.events(session, None, which or EventQuery(), cursor, limit)


def follow_events(context: Context, after: int | None = None) -> Iterator[EventView]:
    """The events of all arms after that id, or from now on, for ever. It is its own reconciler."""
    last = newest_event(context) if after is None else after
    while True:
        _refresh_active(context)
        for event in every(partial(_events_after, context, last)):
            last = event.id
            yield event
        context.clock.sleep(FOLLOW_INTERVAL)


def newest_event(context: Context) -> int:
    return max((event.id for event in all_events(context, which=EventQuery(tail=1)).items), default=0)


def _events_after(context: Context, last: int, cursor: str | None) -> Page[EventView]:
    return all_events(context, cursor or str(last))
