"""A branch that no campaign file names: a recorded arm's settings, from one of its checkpoints on."""

from orchestrator.schemas.bodies import BranchBody
from orchestrator.schemas.views import Plan
from orchestrator.service.context import Context


def branch(context: Context, campaign: str, arm: str, body: BranchBody) -> Plan:
    raise NotImplementedError
