"""Resolves a recorded arm again, with today's code: from its recorded settings, or from its campaign file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import ConflictError, SpecError
from orchestrator.model.arm import ArmSpec, CampaignFile, Input, Settings
from orchestrator.model.fields import composed
from orchestrator.spec.arms import Draft, as_tree, expand, make_draft
from orchestrator.spec.documents import parse_overrides, read_document
from orchestrator.spec.layers import Clusters, stack, with_includes
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.resolve import ResolvedArm, Resolver, not_code
from orchestrator.spec.science import as_written_here
from trainonce.hashing import hash_json

_FIXED = ("campaign", "root", "cluster", "scheduler", "seeds", "arms", "include")


def respecify(spec: ArmSpec, assignments: Sequence[str], folder: Path, home: Path) -> ResolvedArm:
    """Relative paths in `assignments` start from `folder`."""
    changes = parse_overrides(list(assignments), folder)
    for key in _FIXED:
        if key in changes.value:
            raise ConflictError(f"{key} of {spec.full_name} cannot change at a restart. Submit a new arm instead.")
    return resolve_again(spec, changes, home)


def resolve_again(spec: ArmSpec, changes: Node, home: Path, digests: Mapping[Input, str] | None = None) -> ResolvedArm:
    recorded = {key: value for key, value in spec.stored().items() if key in Settings.model_fields}
    if spec.trainer:
        recorded["trainer"] = spec.trainer_as_written
        del recorded["launch"]
    tree = stack(as_tree(spec, recorded, Origin(spec.full_name, None, changes.origin.folder, literal=True)), changes)
    draft = make_draft(spec.name, spec.name, tree)
    arm = _resolver(spec, [draft], not_code([], home), digests).resolve(draft)
    unchanged = {"source": spec.source, "from_cluster": spec.from_cluster}
    return ResolvedArm(carry_over(spec, arm.spec.model_copy(update=unchanged)), arm.code)


def as_its_file_has_it(spec: ArmSpec, source: CampaignFile, home: Path) -> ResolvedArm | None:
    """None if the file has no such arm any more. Inputs that are where they were are not read again."""
    path = Path(source.file)
    files, clusters = [path], Clusters.load(home, path.parent)
    layers = [with_includes(read_document(path), files), parse_overrides(source.set, Path(source.set_dir))]
    for index, layer in enumerate(layers):  # a file may hold thousands of other arms
        if arms := layer.get("arms"):
            others = (name for name in arms.mapping("arms") if not spec.name.startswith(composed(name)))
            layers[index] = replace(layer, value={**layer.value, "arms": arms.without(*others)})
    if not layers[0].nearest(["arms"]).value:
        return None
    drafts, problems = expand(layers[0], layers[1], clusters)
    if problems:
        raise SpecError(problems)
    resolver = _resolver(spec, drafts, not_code([*files, *clusters.files], home), known_digests(spec))
    mine = (each for each in drafts if (each.settings.campaign, each.name) == (spec.campaign, spec.name))
    return next(map(resolver.resolve, mine), None)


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
            "rewritten": rewritten,
            "kept_digest": kept_digest,
        }
    )
