"""The checks that come before any command runs. None of them changes a checkpoint."""

from orchestrator.spec.inputs import digest_input
from orchestrator.spec.models import ArmSpec
from trainonce.checkpoints import Choice
from trainonce.errors import ContractError


def check_inputs(spec: ArmSpec) -> list[str]:
    """The inputs that differ from what was submitted. One that cannot be read raises OSError."""
    return [
        f"The input {name} ({source.path}) has changed since the arm was submitted: "
        f"its digest was {recorded[:12]} and is now {found[:12]}."
        for name, source in spec.all_inputs().items()
        if (found := digest_input(source)) != (recorded := spec.science["inputs"][name])
    ]


def refuse_to_start_over(choice: Choice, sealed_before: int | None) -> None:
    if choice.seal is not None:
        return
    if choice.rejected:
        raise ContractError(
            f"No checkpoint is valid, and the attempt will not start from zero: {choice.describe_rejected()}. "
            "Restore one, then resume."
        )
    if sealed_before is not None:
        raise ContractError(
            f"Update {sealed_before} was saved, yet no checkpoint is there now, and the attempt will not start "
            "from zero. Restore one, then resume."
        )
