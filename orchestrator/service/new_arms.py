"""Makes the directories of arms that have only been recorded, many at a time.

Whoever does this may die at any point. The database hears of a directory only once that is durable, and until then the
next pass takes the arm up again.
"""

import os
from collections.abc import Mapping, Sequence

from sqlalchemy import select, update

from orchestrator.armdir.binding import bind_new
from orchestrator.model.records import ArmRecord
from orchestrator.service.context import Context
from orchestrator.service.roots import note_root
from orchestrator.store.index import index_held
from orchestrator.store.queries import among
from orchestrator.store.tables import ArmRow

BATCH = 250


def make_directories(context: Context, arm_ids: Sequence[int]) -> set[int]:
    """Return the arms that need nothing more. Any that is out of the ordinary is left for `open_arm`."""
    with context.database.read() as session:
        unbound = set(session.scalars(select(ArmRow.id).where(ArmRow.active, ~ArmRow.bound)))
    wanted, settled = [each for each in arm_ids if each in unbound], set[int]()
    for start in range(0, len(wanted), BATCH):
        context.make_way()
        arms = _ours(context, wanted[start : start + BATCH])
        ids = {record.spec.directory: arm_id for arm_id, record in arms.items()}
        if made := bind_new({folder: arms[arm_id] for folder, arm_id in ids.items()}):
            for campaign in {folder.parent for folder in made}:
                note_root(context.settings.home, campaign.parent)
            settled |= _note_made(context, {ids[folder]: arms[ids[folder]] for folder in made})
    return settled


def _ours(context: Context, arm_ids: Sequence[int]) -> dict[int, ArmRecord]:
    query = select(ArmRow.id, ArmRow.record).where(among(ArmRow.id, arm_ids), ~ArmRow.bound)
    with context.database.read() as session:
        rows = session.execute(query).all()
    return {arm_id: ArmRecord.model_validate(record) for arm_id, record in rows if record["site"]["uid"] == os.getuid()}


def _note_made(context: Context, arms: Mapping[int, ArmRecord]) -> set[int]:
    """A held arm has nothing to queue or to read, unless it has a parent to tell or someone has got to it meanwhile."""
    these = among(ArmRow.id, [*arms])
    with context.database.write() as session:
        untouched = session.scalars(select(ArmRow.id).where(these, ~ArmRow.bound, ArmRow.version == 0))
        held = {each: arms[each] for each in untouched if arms[each].held and not arms[each].spec.branch}
        session.connection().execute(update(ArmRow).where(these).values(bound=True))
        index_held(session, held)
    return {*held}
