"""New specs for a recorded arm.

An amendment stays within the attempt: freely where the experiment stays the same, and else on record. A restart
resolves the arm again with today's code, from its recorded settings or from its campaign file. So does a branch
that no file names.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import BadInputError, ConflictError, SpecError, suggest
from orchestrator.model.arm import ArmSpec, Branch, CampaignFile, Input, Settings
from orchestrator.model.fields import composed
from orchestrator.model.trainer import FREE
from orchestrator.spec.arms import Draft, as_tree, expand, make_draft, spellings_in
from orchestrator.spec.identity.science import as_written_here, beginning_at, compare
from orchestrator.spec.moved import as_moved, has_moved, paths_here, with_the_science_of_its_file
from orchestrator.spec.parsing.documents import parse_overrides, read_document
from orchestrator.spec.parsing.layers import Clusters, stack, with_includes
from orchestrator.spec.parsing.nodes import Node, Origin, merge
from orchestrator.spec.parsing.validation import check_gpus, check_placeholders, check_shell_lines, make_paths_absolute
from orchestrator.spec.ranks import keeping_the_batch, require_the_same_ranks
from orchestrator.spec.resolve import ResolvedArm, Resolver, not_code
from orchestrator.spec.trainer_section import check_supply, count_epochs, validate_with_epochs
from trainonce.hashing import hash_json
from trainonce.stages import batch_for

AMENDABLE = (
    *("resources", "until", "checkpoints", "stop", "policy", "setup", "exports", "wrap", "gate"),
    *("watch", "hook", "resume_args", "links", "after", "evaluate", "tags", "note"),
)
ACCEPTABLE = ("code", "command", "env", "inputs", "params", "render")
TURNED = "turned"
_MAY_HOLD_SECRETS = ("command", "env", "params")  # a new secret is a setting, and any other change to them is science


def amend(spec: ArmSpec, assignments: Sequence[str], folder: Path, *, turning: bool = False) -> ArmSpec:
    """Relative paths in `assignments` start from `folder`."""
    if turning and any(each.startswith("trainer") and each.split("=")[0][8:] not in FREE for each in assignments):
        raise ConflictError(f"trainer is part of what {spec.full_name} is. Say why it changes, with --accept REASON.")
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
    require_the_same_ranks(spec, amended)
    amended = count_epochs(keeping_the_batch(spec, amended), tree)
    if changes.get("until") or amended.target != spec.target:
        check_supply(amended, tree)
    return amended


def accept(
    spec: ArmSpec, assignments: Sequence[str], folder: Path, home: Path, *, turning: bool = False
) -> ResolvedArm:
    """With today's code and `render` files. Inputs are read again if they are named, or if nothing is.

    At a rollback it is `turning`, and the built-in trainer may get another schedule or other data.
    """
    changes = _parse(
        spec, assignments, folder, (*AMENDABLE, *ACCEPTABLE, *(["trainer"] * bool(turning and spec.trainer)))
    )
    named = changes.value["inputs"].mapping("inputs") if changes.get("inputs") else {}
    again = {source for name, source in spec.all_inputs().items() if name in named or not changes.value}
    unread = {source: digest for source, digest in known_digests(spec).items() if source not in again}
    arm = resolve_again(spec, changes, home, unread).going_on_from(spec).counted()
    if not turning and spec.science.get("trainer") != arm.spec.science.get("trainer"):
        raise ConflictError(
            f"That would change the trainer of {spec.full_name}. `rollback --accept REASON` can change its schedule "
            "and data. Otherwise restart it, or submit a new arm."
        )
    return ResolvedArm(in_place_of(spec, arm.spec), arm.code)


def skipping(spec: ArmSpec, first: int, last: int) -> ArmSpec:
    """Without the batches that those updates had, or would have. Nothing else changes, and nothing is read again."""
    if spec.trainer is None or spec.trainer_as_written is None:
        raise BadInputError(f"--skip is for the built-in trainer, and {spec.full_name} runs a script of its own.")
    index = max(number for number, stage in enumerate(spec.trainer.data) if stage.start <= first)
    stage, following = spec.trainer.data[index], spec.trainer.data[index + 1 :]
    if following and last >= following[0].start:
        raise BadInputError(f"--skip must lie within one stage of data, and another starts at {following[0].start}.")
    skip = [[*pair] for pair in (*stage.skip, (batch_for(first, stage.skip), batch_for(last, stage.skip)))]
    stored = copy.deepcopy(spec.stored())
    for stages in (stored["trainer"]["data"], stored["trainer_as_written"].setdefault("data", [{}])):
        stages[index] = {
            **(stages[index] if isinstance(stages[index], dict) else {"path": stages[index]}),
            "skip": skip,
        }
    tree = Node.wrap(stored, Origin("--skip", None, Path()))
    new = ArmSpec.model_validate(stored)
    check_supply(new, tree)
    science = {**new.science, "trainer": new.trainer and new.trainer.science()}
    return in_place_of(spec, new.model_copy(update={"science": science, "kept_digest": None}))


def in_place_of(old: ArmSpec, new: ArmSpec) -> ArmSpec:
    """The new one, as it goes on from the old one's checkpoints."""
    if TURNED in old.science and TURNED not in new.science:
        new = new.model_copy(update={"science": {**new.science, TURNED: old.science[TURNED]}})
    accepted = [digest for digest in dict.fromkeys([*old.accepted, old.digest]) if digest != new.digest]
    return new.model_copy(update={"accepted": accepted, "start_from": old.start_from, "first_name": old.first_name})


def turning_at(old: ArmSpec, new: ArmSpec, update: int) -> ArmSpec:
    """An arm that changes course is no twin of one that had its new settings from the start."""
    before = hash_json({key: value for key, value in old.science.items() if key != "seed"})
    science = {**new.science, TURNED: {"update": update, "science": before, "code": old.code_digest}}
    return in_place_of(old, new.model_copy(update={"science": science, "kept_digest": None}))


def with_settings_of(old: ArmSpec, new: ArmSpec) -> ArmSpec:
    """For two of the same science. The code stays, and so does the command line of an arm of edition 1."""
    keys = [*AMENDABLE, *_MAY_HOLD_SECRETS, "launch", "inputs", "render", "templates", "trainer", "trainer_as_written"]
    keys += ["from_cluster", "clusters", "source", "batch_ranks", *(["spellings"] if old.edition > 1 else [])]
    return old.model_copy(update={key: getattr(new, key) for key in keys})


def _part_of_it(key: str, spec: ArmSpec) -> ConflictError:
    how = "only with --accept REASON, which goes on record" if key in ACCEPTABLE else "by no amend"
    how += ", though `rollback --accept REASON` can change its schedule and data" * (key == "trainer")
    return ConflictError(
        f"{key} is part of what {spec.full_name} is, and can be changed {how}. "
        "To train something else, restart it, or submit it as a new arm."
    )


def _parse(spec: ArmSpec, assignments: Sequence[str], folder: Path, allowed: Sequence[str]) -> Node:
    changes = parse_overrides(list(assignments), folder)
    for key, node in changes.value.items():
        if key in ("from", "grid"):
            raise _part_of_it(key, spec)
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


_FIXED = ("campaign", "root", "cluster", "scheduler", "seeds", "arms", "include", "grid", "from")


def respecify(spec: ArmSpec, assignments: Sequence[str], folder: Path, home: Path) -> ResolvedArm:
    """Relative paths in `assignments` start from `folder`."""
    changes = parse_overrides(list(assignments), folder)
    for key in _FIXED:
        if key in changes.value:
            raise ConflictError(f"{key} of {spec.full_name} cannot change at a restart. Submit a new arm instead.")
    arm = resolve_again(spec, changes, home)
    if spec.branch or arm.spec.resources.world_size == spec.resources.world_size != spec.written_for:
        arm = arm.going_on_from(spec)
    arm = arm.counted()
    return replace(arm, spec=beginning_at(arm.spec, start_digest=None))


def branch_off(parent: ArmSpec, name: str, update: int, assignments: Sequence[str], home: Path) -> ResolvedArm:
    """A new arm with the parent's settings, and without its labels or its place in a file, a grid or a history."""
    folder = Path(parent.code or parent.root)
    changes = parse_overrides(list(assignments), folder)
    for key in _FIXED:
        if node := changes.value.get(key):
            raise node.origin.error(f"{key} cannot be set for this branch. Write it in a campaign file, with `from`.")
    own = {"name": name, "branch": Branch(named=parent.name, update=update), "tags": (), "note": None, "grid": {}}
    unset = dict.fromkeys(("first_name", "family", "source", "start_digest", "kept_digest"))
    arm = resolve_again(parent.model_copy(update={**own, **unset}), changes, home).going_on_from(parent).counted()
    return replace(arm, branch_line=Origin(arm.spec.full_name, None, folder))


def resolve_again(spec: ArmSpec, changes: Node, home: Path, digests: Mapping[Input, str] | None = None) -> ResolvedArm:
    recorded = {key: value for key, value in spec.stored().items() if key in Settings.model_fields}
    if spec.trainer:
        recorded["trainer"] = spec.trainer_as_written
        del recorded["launch"]
    tree = stack(as_tree(spec, recorded, Origin(spec.full_name, None, changes.origin.folder, literal=True)), changes)
    draft = replace(make_draft(spec.name, spec.name, tree), grid=spec.grid, branch=spec.branch)
    arm = _resolver(spec, [draft], not_code([], home), digests).resolve(draft)
    kept = ("source", "from_cluster", "clusters", "family", "first_name", "start_digest")
    unchanged = {key: getattr(spec, key) for key in kept}
    new = carry_over(spec, as_moved(spec, beginning_at(arm.spec, **unchanged)))
    return replace(arm, spec=with_the_science_of_its_file(spec, new) if spec.moved else new)


def as_its_file_has_it(spec: ArmSpec, source: CampaignFile, home: Path) -> ResolvedArm | None:
    """None if the file has no such arm any more. Inputs that are where they were are not read again."""
    path = Path(source.file)
    files, clusters = [path], Clusters.load(home, path.parent)
    if not clusters.here and any(map(clusters.is_remote, clusters.known)):  # it may have been moved here
        clusters = Clusters.load(home, path.parent, here=spec.cluster)
    layers = [with_includes(read_document(path), files), parse_overrides(source.set, Path(source.set_dir))]
    for index, layer in enumerate(layers):  # a file may hold thousands of other arms
        if arms := layer.get("arms"):
            others = (name for name in arms.mapping("arms") if not spec.name.startswith(composed(name)))
            layers[index] = replace(layer, value={**layer.value, "arms": arms.without(*others)})
    if not (layers[0].nearest(["arms"]).value or (spec.family == "" and layers[0].get("grid"))):
        return None
    drafts, problems = expand(
        layers[0],
        layers[1],
        clusters,
        [spec.name],
        lambda draft: paths_here(spec, draft) if draft.name == spec.name else {},
    )
    if problems:
        raise SpecError(problems)
    resolver = _resolver(spec, drafts, not_code([*files, *clusters.files], home), known_digests(spec))
    mine = (each for each in drafts if (each.settings.campaign, each.name) == (spec.campaign, spec.name))
    if (arm := next(map(resolver.resolve, mine), None)) is None:
        return None
    old, new = spec.branch, arm.spec.branch
    names = (old.named, old.parent, old.parent.partition("/")[2]) if old else ()  # the parent may have been renamed
    branch = old if old and new and new.named in names and new.update == old.update else new
    arm = arm.going_on_from(spec).counted(checked=False)
    today = beginning_at(arm.spec, branch=branch, start_digest=spec.start_digest)
    return replace(arm, spec=carry_over(spec, as_moved(spec, today)) if has_moved(spec) else today)


def known_digests(spec: ArmSpec) -> dict[Input, str]:
    return {source: spec.input_digest(name) for name, source in spec.all_inputs().items()}


def _resolver(
    spec: ArmSpec, drafts: list[Draft], leave_out: set[Path], digests: Mapping[Input, str] | None
) -> Resolver:
    # Other arms' inputs were linked at submit, and would swell the snapshot now.
    linked = {Path(path) for path in spec.snapshot.links.values()} if spec.snapshot else set()
    left_out = {Path(spec.code or "", name) for name in spec.snapshot.left_out} if spec.snapshot else set()
    named = spec.snapshot.unversioned if spec.snapshot else ()
    return Resolver(drafts, leave_out={*leave_out, *left_out}, linked=linked, digests=digests, named=named)


def carry_over(old: ArmSpec, new: ArmSpec) -> ArmSpec:
    """What nobody has changed is still the science that it was, though an adoption has rewritten its paths."""
    science, found, written = dict(new.science), new.science.get("inputs", {}), as_written_here(old)
    for key in ("command", "params", "env", "render"):
        if key in old.science and hash_json(written.get(key)) == hash_json(new.science.get(key)):
            science[key] = old.science[key]
    if rewritten := {name: digest for name, digest in old.rewritten.items() if found.get(name) == digest}:
        science["inputs"] = {**found, **{name: old.science["inputs"][name] for name in rewritten}}
    kept_digest = old.kept_digest if hash_json(science) == hash_json(old.science) else None
    return new.model_copy(
        update={
            "science": science,
            "rewritten": {**new.rewritten, **rewritten},
            "kept_digest": kept_digest,
        }
    )
