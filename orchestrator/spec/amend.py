"""Changing a recorded arm without changing the experiment."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import BadInputError, ConflictError, SpecError
from orchestrator.spec.documents import parse_overrides
from orchestrator.spec.models import ArmSpec, Settings
from orchestrator.spec.nodes import Node, Origin, merge, suggest
from orchestrator.spec.resolve import check_placeholders
from orchestrator.spec.validation import validate

AMENDABLE = ("resources", "until", "checkpoints", "stop", "policy", "setup", "gate")


def amend(spec: ArmSpec, assignments: Sequence[str]) -> ArmSpec:
    changes = parse_overrides(list(assignments), Path(spec.root))
    if not changes.value:
        raise BadInputError("Say what to change, such as --set resources.time=12h.")
    for key, node in changes.value.items():
        if key not in AMENDABLE and key not in Settings.model_fields:
            raise node.origin.error(f"{key} is not a known key. {suggest(key, AMENDABLE, 'keys to amend')}")
        if key not in AMENDABLE:
            raise ConflictError(
                f"{key} of {spec.full_name} cannot be amended; only {', '.join(AMENDABLE)} can. "
                "To train something else, restart it, or submit it as a new arm."
            )
    tree = merge(Node.wrap(spec.stored(), Origin("--set", None, Path(spec.root))), changes)
    amended = validate(tree, ArmSpec)
    if problems := list(check_placeholders(amended, tree)):
        raise SpecError(problems)
    before, after = spec.resources.world_size, amended.resources.world_size
    if before != after:
        raise ConflictError(
            f"That would change the world size of {spec.full_name} from {before} to {after}, and its checkpoints "
            f"fit only {before} ranks. Keep nodes times ranks at {before}, or submit a new arm."
        )
    return amended
