"""Rebuilds the database's list of arms from their directories. The reconciler then indexes their histories."""

import os
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import BadInputError, ConflictError
from orchestrator.model.history import History
from orchestrator.model.records import ArmRecord
from orchestrator.schemas.views import Pass
from orchestrator.service.context import Context
from orchestrator.service.reconciler import reconcile
from orchestrator.service.submit.admission import add_arm, claim_identity
from orchestrator.store.tables import ArmRow, CampaignRow
from trainonce.errors import TrainonceError


def reindex(context: Context, root: str) -> Pass:
    if not (os.path.isabs(root) and os.path.isdir(root)):
        raise BadInputError(f"{root!r} is not a folder on this host. Name the one that holds CAMPAIGN/ARM.")
    folders = [record.parent for record in sorted(Path(root).resolve().glob("*/*/arm.json"))]
    if not folders:
        raise BadInputError(f"There is no arm under {root}. Name a root: the folder that holds CAMPAIGN/ARM/arm.json.")
    histories, ids, problems = [], [], []
    for folder in folders:
        try:
            histories.append(_read(folder))
        except (TrainonceError, OSError) as error:
            problems.append(str(error))
    # In the order of submission, so that a twin's original is again the one that owns the identity.
    for history in sorted(histories, key=lambda each: (each.arm.duplicate_reason is not None, each.arm.time)):
        try:
            with context.database.write() as session:
                ids.append(restore(session, history, "Submitted. A reindex has since found it in its directory."))
        except ConflictError as error:
            problems.append(str(error))
        except IntegrityError:
            problems.append(f"{history.spec.full_name} was recorded by someone else just now. Run this again.")
    problems += reconcile(context, ids, ask=True)
    return Pass(arms=[*context.summaries(ids).values()], problems=problems)


def _read(folder: Path) -> History:
    history = ArmDirectory(folder).attempts()[-1].history()
    if history.spec.directory != folder:
        raise ConflictError(f"{folder} was made as {history.spec.directory}, and its jobs look there. Move it back.")
    return history


def restore(session: Session, history: History, message: str) -> int:
    record = history.arm
    arm = session.scalar(
        select(ArmRow)
        .join(CampaignRow)
        .where(CampaignRow.name == record.spec.campaign, ArmRow.name == record.spec.name)
    )
    if arm is None:
        arm = add_arm(session, _campaign(session, record), record, history.spec, message)
        arm.bound = True
        for spec in history.specs:
            claim_identity(session, arm, spec)
    elif arm.record["id"] != record.id:
        raise ConflictError(
            f"{history.spec.directory} was left out: another arm is on record as {arm.full_name}. "
            "Use another TRAINONCE_HOME."
        )
    return arm.id


def _campaign(session: Session, record: ArmRecord) -> CampaignRow:
    known = session.scalar(select(CampaignRow).where(CampaignRow.name == record.spec.campaign))
    return known or CampaignRow(id=record.campaign_id, name=record.spec.campaign, created_at=record.time)
