"""Rebuilds the database's list of arms from their directories. The reconciler then indexes their histories."""

import os
import time
from contextlib import closing
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import BadInputError, ConflictError
from orchestrator.model.history import History
from orchestrator.model.records import ArmRecord
from orchestrator.schemas.views import Pass
from orchestrator.service.context import Context, open_context
from orchestrator.service.reconciler import reconcile
from orchestrator.service.roots import known_roots
from orchestrator.service.settings import InstallationSettings
from orchestrator.service.submit.admission import add_arms, claim_identity
from orchestrator.store.database import set_aside_if_damaged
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


def rebuild(settings: InstallationSettings, actor: str) -> tuple[Pass, Path | None]:
    """From all known roots. Also returns where a damaged database was put."""
    if settings.url:
        raise BadInputError("Name a root, or run this where the service's database is, without TRAINONCE_URL.")
    damaged = set_aside_if_damaged(settings.database(), time.strftime("damaged-%Y%m%d-%H%M%S"))
    done, roots = Pass(arms=[], problems=[]), known_roots(settings.home)
    context = open_context(settings, actor)
    with closing(context.database):
        for root in roots:
            try:
                part = reindex(context, root)
            except BadInputError:
                done.problems.append(f"No arm shows under {root}. If it has some, run this where it is mounted.")
            else:
                done.arms += part.arms
                done.problems += part.problems
    if not roots:
        done.problems.append("No root is known here. Run `trainonce reindex ROOT` for each that holds your arms.")
    return done, damaged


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
        .where(CampaignRow.name == record.spec.campaign, ArmRow.name == history.spec.name)
    )
    if arm is None:
        (arm_id,) = add_arms(session, _campaign(session, record), [(record, history.spec, message)])
        arm = session.get_one(ArmRow, arm_id)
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
