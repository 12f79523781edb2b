"""Which arms a list shows: by state, tag and the values of their params, and without those that are archived."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, and_, null, select, true
from sqlalchemy.orm import Session

from orchestrator.model.conditions import Condition
from orchestrator.model.fields import composed
from orchestrator.model.placeholders import leaves
from orchestrator.schemas.filters import Selection
from orchestrator.store.queries import among, find_arms
from orchestrator.store.tables import ArmRow


def named(session: Session, names: Sequence[str], *, archived: bool) -> list[ArmRow]:
    """A name that means nothing but archived arms means those, even if they are not wanted otherwise."""
    arms: set[ArmRow] = set()
    for name in names:
        found = find_arms(session, name)
        arms.update([arm for arm in found if archived or not arm.archived] or found)
    return sorted(arms, key=lambda arm: arm.id)


def select_page(
    session: Session, names: Sequence[str], which: Selection, after: int, limit: int
) -> ColumnElement[bool]:
    """A condition that the first `limit` of those after that id meet. Later ones may meet it too."""
    if names or which.tag or which.where:
        return among(ArmRow.id, [each for each in select_ids(session, names, which) if each > after][:limit])
    in_state = ArmRow.state.in_(which.state) if which.state else true()
    return and_(ArmRow.id > after, in_state, true() if which.archived else ~ArmRow.archived)


def select_ids(session: Session, names: Sequence[str], which: Selection) -> list[int]:
    """In the order of submission."""
    ids = dict.fromkeys(arm.id for arm in named(session, names, archived=which.archived))
    if names and not (which.state or which.tag or which.where):
        return [*ids]
    query = select(
        ArmRow.id, ArmRow.tags if which.tag else null(), ArmRow.params if which.where else null(), ArmRow.state
    )
    rows = session.execute((query if names or which.archived else query.where(~ArmRow.archived)).order_by(ArmRow.id))
    arms = [row for row in rows if not names or row[0] in ids]
    params = {row[0]: leaves(row[2] or {}) for row in arms} if which.where else {}
    conditions = [Condition(text, {key for each in params.values() for key in each}) for text in which.where]
    return [
        arm_id
        for arm_id, tags, _, state in arms
        if (not which.state or state in which.state)
        and all(composed(tag) in (tags or ()) for tag in which.tag)
        and all(condition.holds(params[arm_id]) for condition in conditions)
    ]
