"""What differs between two arms: their settings and their code."""

from orchestrator.schemas.differences import ArmDifferences
from orchestrator.service.context import Context


def differences(context: Context, left: str, right: str, *, with_code: bool) -> ArmDifferences:
    raise NotImplementedError
