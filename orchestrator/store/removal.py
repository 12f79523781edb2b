"""Takes an arm out of the database, with all that refers to it."""

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from orchestrator.store import tables


def remove_arm(session: Session, arm_id: int) -> None:
    attempts = select(tables.AttemptRow.id).where(tables.AttemptRow.arm_id == arm_id)
    allocations = select(tables.AllocationRow.id).where(tables.AllocationRow.attempt_id.in_(attempts))
    has_an_arm = exists().where(tables.ArmRow.campaign_id == tables.CampaignRow.id)
    statements = (
        *(delete(each).where(each.allocation_id.in_(allocations)) for each in (tables.UpdateRow, tables.BucketRow)),
        *(
            delete(each).where(each.attempt_id.in_(attempts))
            for each in (tables.AllocationRow, tables.CheckpointRow, tables.EvaluationRow)
        ),
        *(
            delete(each).where(each.arm_id == arm_id)
            for each in (tables.AttemptRow, tables.EventRow, tables.RecordRow, tables.IdentityRow, tables.SketchRow)
        ),
        delete(tables.ArmRow).where(tables.ArmRow.id == arm_id),
        delete(tables.CampaignRow).where(~has_an_arm),
    )
    for statement in statements:
        session.execute(statement.execution_options(synchronize_session=False))
