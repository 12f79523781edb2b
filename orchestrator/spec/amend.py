"""Changing a recorded arm within its attempt: freely where the experiment stays the same, and else on record."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import BadInputError, ConflictError, SpecError
from orchestrator.model.arm import ArmSpec, Settings
from orchestrator.model.trainer import FREE
from orchestrator.spec.arms import as_tree, spellings_in
from orchestrator.spec.differences import compare
from orchestrator.spec.documents import parse_overrides
from orchestrator.spec.nodes import Node, Origin, merge, suggest
from orchestrator.spec.proofreading import check_gpus, check_placeholders, check_shell_lines
from orchestrator.spec.resolve import ResolvedArm
from orchestrator.spec.restart import known_digests, resolve_again
from orchestrator.spec.supply import check_supply, validate_with_epochs
from orchestrator.spec.validation import make_paths_absolute

AMENDABLE = (
    *("resources", "until", "checkpoints", "stop", "policy", "setup", "exports", "wrap", "gate"),
    *("watch", "hook", "resume_args", "links", "after"),
)
ACCEPTABLE = ("code", "command", "env", "inputs", "params", "render")
_MAY_HOLD_SECRETS = ("command", "env", "params")  # a new secret is a setting, and any other change to them is science


def amend(spec: ArmSpec, assignments: Sequence[str], folder: Path) -> ArmSpec:
    """Relative paths in `assignments` start from `folder`."""
    changes = _parse(spec, assignments, folder, (*AMENDABLE, *_MAY_HOLD_SECRETS))
    if not changes.value:
        raise BadInputError("Say what to change, such as --set resources.time=12h, or --accept REASON for new code.")
    tree = merge(as_tree(spec, spec.stored(), Origin("--set", None, folder)), make_paths_absolute(changes))
    if free := changes.get("trainer"):
        tree = merge(tree, Node({"trainer_as_written": free}, tree.origin))
    amended = validate_with_epochs(tree, ArmSpec).model_copy(update={"spellings": spellings_in(tree)})
    if science := compare(spec, amended).science:
        raise _part_of_it(next(iter(science)).partition(".")[0], spec)
    gpus = check_gpus(tree, amended.resources) if changes.get("resources") else ()
    if problems := [*check_placeholders(tree), *check_shell_lines(changes), *gpus]:
        raise SpecError(problems)
    check_world_size(spec, amended)
    if changes.get("until") or amended.target != spec.target:
        check_supply(amended, tree)
    return amended


def accept(spec: ArmSpec, assignments: Sequence[str], folder: Path, home: Path) -> ResolvedArm:
    """With today's code and `render` files. Inputs are read again if they are named, or if nothing is."""
    changes = _parse(spec, assignments, folder, (*AMENDABLE, *ACCEPTABLE))
    named = changes.value["inputs"].mapping("inputs") if changes.get("inputs") else {}
    again = {source for name, source in spec.all_inputs().items() if name in named or not changes.value}
    unread = {source: digest for source, digest in known_digests(spec).items() if source not in again}
    arm = resolve_again(spec, changes, home, unread)
    check_world_size(spec, arm.spec)
    if spec.science.get("trainer") != arm.spec.science.get("trainer"):
        raise ConflictError(f"That would change the trainer of {spec.full_name}. Restart it, or submit a new arm.")
    return ResolvedArm(in_place_of(spec, arm.spec), arm.code)


def in_place_of(old: ArmSpec, new: ArmSpec) -> ArmSpec:
    """The new one, as it goes on from the old one's checkpoints."""
    accepted = [digest for digest in dict.fromkeys([*old.accepted, old.digest]) if digest != new.digest]
    return new.model_copy(update={"accepted": accepted, "start_from": old.start_from})


def with_settings_of(old: ArmSpec, new: ArmSpec) -> ArmSpec:
    """For two of the same science. The code stays, and so does the command line of an arm of edition 1."""
    keys = [*AMENDABLE, *_MAY_HOLD_SECRETS, "launch", "inputs", "render", "templates", "trainer", "trainer_as_written"]
    keys += ["from_cluster", "source", *(["spellings"] if old.edition > 1 else [])]
    return old.model_copy(update={key: getattr(new, key) for key in keys})


def _part_of_it(key: str, spec: ArmSpec) -> ConflictError:
    how = "only with --accept REASON, which goes on record" if key in ACCEPTABLE else "by no amend"
    return ConflictError(
        f"{key} is part of what {spec.full_name} is, and can be changed {how}. "
        "To train something else, restart it, or submit it as a new arm."
    )


def _parse(spec: ArmSpec, assignments: Sequence[str], folder: Path, allowed: Sequence[str]) -> Node:
    changes = parse_overrides(list(assignments), folder)
    for key, node in changes.value.items():
        if key not in Settings.model_fields:
            raise node.origin.error(
                f"{key} is not a known key. {suggest(key, (*AMENDABLE, *ACCEPTABLE), 'keys to amend')}"
            )
        if key == "command" and spec.trainer:
            raise ConflictError(f"{spec.full_name} uses the built-in trainer. Restart it, or submit a new arm.")
        free = key == "trainer" and spec.trainer and node.mapping(key).keys() <= set(FREE)
        if key not in allowed and not free:
            raise _part_of_it(key, spec)
    return changes


def check_world_size(spec: ArmSpec, amended: ArmSpec) -> None:
    before, after = spec.resources.world_size, amended.resources.world_size
    if before != after:
        raise ConflictError(
            f"That would change the world size of {spec.full_name} from {before} to {after}, and its checkpoints "
            f"fit only {before} ranks. Keep nodes times ranks at {before}, or submit a new arm."
        )
