"""The figures that monitoring asks for."""

from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from orchestrator.schemas.views import ArmSummary
from orchestrator.service.overview import gpu_seconds
from orchestrator.service.queries import summary
from orchestrator.store.models import Allocation, Arm, Campaign


@dataclass(frozen=True)
class Statistics:
    states: dict[str, int]
    needing_attention: int
    outcomes: dict[str, int]
    gpu_seconds: dict[str, float]  # by campaign
    running: list[ArmSummary]


def gather(session: Session, now: float) -> Statistics:
    outcomes = select(Allocation.outcome, func.count()).group_by(Allocation.outcome)
    used = select(Campaign.name, func.sum(gpu_seconds(now))).join(Arm).group_by(Campaign.name)
    return Statistics(
        states=dict(session.execute(select(Arm.state, func.count()).group_by(Arm.state)).all()),
        needing_attention=session.scalars(select(func.count(Arm.next_step))).one(),
        outcomes={outcome: count for outcome, count in session.execute(outcomes) if outcome},
        gpu_seconds=dict(session.execute(used).all()),
        running=[summary(arm, now) for arm in session.scalars(select(Arm).where(Arm.state == "running"))],
    )
