"""Finding arms by the names that people type."""

import re
from collections.abc import Sequence

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from orchestrator.errors import BadInputError, NotFoundError
from orchestrator.model.fields import composed
from orchestrator.spec.parsing.nodes import suggest
from orchestrator.store.models import Allocation, Arm, Attempt, Campaign


def get_arm(session: Session, campaign: str, name: str) -> Arm:
    arms = _where(session, f"{campaign}{name}", Campaign.name == composed(campaign), Arm.name == composed(name))
    if not arms:
        raise _not_found(session, f"{campaign}/{name}")
    return arms[0]


def find_arms(session: Session, word: str) -> Sequence[Arm]:
    """By CAMPAIGN/ARM, campaign, short name or job id. A name without its seed means all its seeds."""
    campaign, _, name = composed(word).rpartition("/")
    within = [Campaign.name == campaign] if campaign else []
    if not campaign or not name:
        whole = _where(session, word, Campaign.name == (campaign or name))
        if whole:
            return whole
    arms = _where(session, word, *within, Arm.name == name)
    if not arms:
        seeded = _where(session, word, *within, Arm.name.startswith(f"{name}-s", autoescape=True))
        arms = [arm for arm in seeded if re.fullmatch(rf"{re.escape(name)}-s[0-9]+", arm.name)]
    if len({arm.campaign_id for arm in arms}) > 1:
        raise BadInputError(f"{word} could be {' or '.join(arm.full_name for arm in arms)}. Give the full name.")
    if arms:
        return arms
    # Ids are reused, so the newest job with this one.
    owner = select(Attempt.arm_id).join(Allocation).where(Allocation.job_id == word)
    arms = _where(session, word, Arm.id == owner.order_by(Allocation.queued_at.desc()).limit(1).scalar_subquery())
    if not arms:
        raise _not_found(session, word)
    return arms


def storable(text: str) -> bool:
    """No name has these characters, and the drivers raise on them."""
    return re.search("[\0\ud800-\udfff]", text) is None


def _where(session: Session, typed: str, *conditions: ColumnElement[bool]) -> Sequence[Arm]:
    if not storable(typed):
        return []
    return session.scalars(select(Arm).join(Campaign).where(*conditions).order_by(Arm.id)).all()


def _not_found(session: Session, word: str) -> NotFoundError:
    rows = session.execute(select(Campaign.name, Arm.name).join(Arm).order_by(Arm.id.desc()).limit(1000))
    names = {f"{campaign}/{name}" if "/" in word else part for campaign, name in rows for part in (campaign, name)}
    hint = suggest(word, names, "names") if names else "Nothing has been submitted yet."
    return NotFoundError(f"No arm, campaign or job is called {word!r}. {hint}")
