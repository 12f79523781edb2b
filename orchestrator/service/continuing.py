"""`submit --from`: a first look at the checkpoints that an arm is to continue. Its first job reads every byte."""

import os
from pathlib import Path

from orchestrator.checkpoints.origin import candidates
from orchestrator.checkpoints.shape import Shape, shape_of
from orchestrator.errors import BadInputError, ConflictError, suggest
from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import fill, names_in, values_of
from orchestrator.spec.resolve import ResolvedArm
from trainonce.contract import WORLD_SIZE
from trainonce.saving.pattern import Found
from trainonce.saving.seal import find_problems, read_seal, seal_path


def starting_from(arm: ResolvedArm, source: str, folder: Path) -> ResolvedArm:
    if not source.strip():
        raise BadInputError("--from needs a folder. Is a variable not set?")
    values = values_of(arm.spec)
    for name in names_in(source):
        if name not in values:
            raise BadInputError(f"--from: {{{{{name}}}}} has no value here. {suggest(name, values, 'placeholders')}")
    path = os.path.abspath(folder / os.path.expanduser(fill(source, values)))
    return ResolvedArm(arm.spec.model_copy(update={"start_from": path}), arm.code)


def preview(spec: ArmSpec) -> list[str]:
    """Notes for the plan. Raises if there is nothing that this arm could continue."""
    if spec.start_from is None:
        return []
    source, shape, passed_over = Path(spec.start_from), shape_of(spec), []
    if not source.exists():
        raise BadInputError(
            f"--from: {source} does not exist. Nothing was recorded or queued. Name a folder of checkpoints."
        )
    for found in candidates(source, shape):
        problems, ranks = _judge(found, shape)
        if problems:
            passed_over.append(f"{found.name}: {', '.join(problems)}")
            continue
        _check_world_size(spec, found, ranks)
        fallback = [f"It falls back past {'; '.join(passed_over)}."] if passed_over else []
        return [f"It continues from update {found.update}, with a copy of {found.path}.", *fallback]
    why = "; ".join(passed_over) or f"nothing there is named like {shape.pattern.text}"
    raise BadInputError(
        f"--from: {source} has no valid checkpoint ({why}). Nothing was recorded or queued. "
        "See `trainonce verify`, or set checkpoints.path."
    )


def _judge(found: Found, shape: Shape) -> tuple[list[str], int | None]:
    if not seal_path(found.path).exists():
        report = shape.examine(found, quick=True)
        return [] if report.status == "valid" else report.problems, report.world_size
    problems = find_problems(found.path, found.update, quick=True)
    return problems, None if problems else read_seal(found.path).contract.get(WORLD_SIZE)


def _check_world_size(spec: ArmSpec, found: Found, ranks: int | None) -> None:
    resources = spec.resources
    known = spec.per_rank or resources.ranks or resources.gpus  # otherwise the command's own launcher decides
    if known and ranks and ranks != resources.world_size:
        raise ConflictError(
            f"{found.path} was saved with a world size of {ranks}, and {spec.full_name} has {resources.world_size}. "
            f"Make nodes times ranks {ranks}. Nothing was recorded or queued."
        )
