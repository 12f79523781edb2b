"""Refuses other shapes and other numbers of ranks that are known not to work. The job refuses the rest."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import ConflictError, SpecError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import format_count
from orchestrator.model.placeholders import names_in, values_of
from orchestrator.model.secrets import strings_in
from orchestrator.service.submit.promises import Outlook, sources_in
from orchestrator.spec.ranks import fixed_counts, numbers_of_ranks
from orchestrator.spec.resolve import ResolvedArm


def require_workable_shapes(arm: ResolvedArm, code_folder: Path | None = None) -> None:
    """`code_folder` has the code of an arm that has not read its own again, if that is not its snapshot."""
    spec = arm.spec
    if not (spec.resources.alternatives or spec.changes_ranks):
        return
    found = list(_problems(spec, arm.code.folder if arm.code else code_folder or spec.code_folder, arm))
    if found and arm.tree and arm.tree.origin.line:
        raise SpecError(arm.tree.nearest(path).origin.problem(problem) for path, problem in found)
    if found:
        raise ConflictError("\n".join(f"{spec.full_name}: {problem}" for _, problem in found))


def _problems(spec: ArmSpec, folder: Path, arm: ResolvedArm) -> Iterator[tuple[list[str], str]]:
    """Each with the key that it is about."""
    shapes = [values_of(spec.in_shape(shape)) for shape in spec.resources.shapes]
    varying = {name for name in ("nodes", "ranks", "world_size") if len({each[name] for each in shapes}) > 1}
    for option, number, name in fixed_counts(spec) if varying or spec.changes_ranks else ():
        if other := next((each[name] for each in shapes if each[name] != number), None):
            problem = f"The command has {option}{number}, and a job would have {other}."
            yield ["command"], f"{problem} Write {option}{{{{{name}}}}} in its place."
    for key, section in {"checkpoints": spec.checkpoints.model_dump(), "links": spec.links}.items():
        named = {name for text in strings_in(section) for name in names_in(text)}
        for name in sorted(named & ({"nodes", "ranks", "world_size"} if spec.changes_ranks else varying)):
            yield [key], f"{key} holds {{{{{name}}}}}, so a job of another shape would look elsewhere. Leave it out."
    others = [ranks for ranks in numbers_of_ranks(spec) if ranks != spec.written_for]
    where = ["resources", "alternatives"] if spec.resources.world_size == spec.written_for else ["resources"]
    if others and not spec.trainer:
        source = sources_in(folder, spec.science.get("files", {}), arm.code.files if arm.code else None)
        if why := Outlook(spec, source).why_its_ranks_are_fixed():
            problem = f"It cannot go from {format_count(spec.written_for, 'rank')} to {others[0]}: {why}."
            yield where, f"{problem} Or keep nodes times ranks at {spec.written_for}."
