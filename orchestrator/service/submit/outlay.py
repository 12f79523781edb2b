"""What the plan says of a whole campaign: what varies, and the GPU-hours and the space that it asks for."""

import math
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from sqlalchemy import select

from orchestrator.armdir.folders import nearest_existing
from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import format_count, format_size
from orchestrator.model.placeholders import names_in, param_values, text_of
from orchestrator.model.secrets import strings_in
from orchestrator.service.context import Context
from orchestrator.store.tables import ArmRow, AttemptRow, CampaignRow, CheckpointRow
from trainonce.saving.retention import NEWEST_KEPT

_OFTEN_SWEPT = re.compile(
    r"(?i)(.*[_.-])?(lr|learning_rate|wd|weight_decay|dropout|batch(_size)?|bs|seed|momentum|temperature|warmup\w*"
    r"|optimizer|model(_name)?|rank|alpha)"
)


def what_varies(specs: Sequence[ArmSpec]) -> dict[str, list[str]]:
    """The values of each key of their grids, and their seeds."""
    values: dict[str, dict[str, None]] = {}
    for spec in specs:
        for key, typed in {**spec.grid, "seed": str(spec.seed)}.items():
            values.setdefault(key.removeprefix("params."), {})[typed] = None
    return {key: [*typed] for key, typed in values.items() if len(typed) > 1}


def gpu_hours_of_one_job_each(specs: Sequence[ArmSpec]) -> float | None:
    """In its largest shape. None if one has no time limit."""
    hours = sum(
        max(
            (each.gpus * each.nodes * (each.time or math.inf) / 3600 for each in spec.resources.shapes if each.gpus),
            default=0.0,
        )
        for spec in specs
    )
    return round(hours, 3) if math.isfinite(hours) else None


def space_of(context: Context, specs: Sequence[ArmSpec]) -> int | None:
    """By the campaign's newest checkpoint. None until it has one."""
    newest = (
        select(CheckpointRow.size)
        .join(AttemptRow)
        .join(ArmRow)
        .join(CampaignRow)
        .where(CampaignRow.name == specs[0].campaign, CheckpointRow.status == "valid", CheckpointRow.size > 0)
    )
    with context.database.read() as session:
        size = session.scalar(newest.order_by(CheckpointRow.id.desc()).limit(1))
    origins = {(each.branch.parent, each.branch.update) for each in specs if each.branch and each.branch.update}
    return size and size * (len(origins) + sum(map(_checkpoints_kept, specs)))


def notes_on(specs: Sequence[ArmSpec], space: int | None) -> list[str]:
    if not space:
        return []
    free = shutil.disk_usage(nearest_existing(Path(specs[0].root))).free
    said = f"The checkpoints kept of {format_count(len(specs), 'arm')} will take about {format_size(space)}"
    return [f"{said}. ONLY {format_size(free)} ARE FREE." if space > free else f"{said}."]


def _is_used(name: str, spec: ArmSpec) -> bool:
    texts = strings_in([spec.command, spec.params, spec.env, spec.templates, spec.trainer_as_written, spec.wrap])
    return any(f"{name}.".startswith(f"{each}.") or each.startswith(f"{name}.") for each in names_in(" ".join(texts)))


def arm_notes(spec: ArmSpec, *, saves_on_request: bool) -> Iterator[str]:
    values = param_values(spec.params, spec.spellings)
    for name, value in values.items():
        items, key = getattr(value, "value", None), name.removeprefix("params.")
        if isinstance(items, list) and items[1:] and name not in spec.grid and _looks_swept(key, items):
            key = name if "." in key else key
            listing = text_of(name, values)
            sweep = f"seeds: {listing}" if key == "seed" else f"grid: {{{key}: {listing}}}"
            yield f"{name} is one value, a list. For an arm with each of its items, write `{sweep}`."
    if spec.name.endswith(f"-s{spec.seed}") and not (spec.trainer or _is_used("seed", spec)):
        yield "Nothing passes the seed to the script, so EVERY SEED TRAINS THE SAME RUN. Add `{{seed}}` to the command."
    for name in (name for name in spec.grid if name.startswith("params.") and not _is_used(name, spec)):
        yield f"Nothing uses {{{{{name}}}}}, so EVERY VALUE OF IT TRAINS THE SAME RUN. Is the grid's key misspelt?"
    if "params.seed" in spec.grid:
        yield (
            "The grid's seed is only a param. For seeds that `{{seed}}` gives and that `results --group` puts "
            "together, write `seeds`."
        )
    if spec.policy.max_gpu_hours and not any(
        each.gpus for each in (*spec.resources.shapes, spec.resources_of(spec.evaluate))
    ):
        yield "policy.max_gpu_hours will never be reached, as resources.gpus is 0."
    if spec.branch and not saves_on_request:
        yield (
            "A script that saves by itself must save the very update that a branch begins at. Its own resume decides "
            "whether the branch's rate and schedule take effect."
        )


def _looks_swept(key: str, items: list[object]) -> bool:
    scalars = all(isinstance(each, int | float | str) for each in items) and len(set(map(str, items))) == len(items)
    return scalars and _OFTEN_SWEPT.fullmatch(key) is not None


def _checkpoints_kept(spec: ArmSpec) -> int:
    policy, length = spec.checkpoints, (spec.target or 0) - (spec.branch.update or 0 if spec.branch else 0)
    if policy.keep == "all":
        steps = (each for each in (policy.every, spec.evaluate and spec.evaluate.every) if isinstance(each, int))
        return max([NEWEST_KEPT, *(-(-length // step) for step in steps)]) + len(policy.pin)
    return (NEWEST_KEPT if policy.keep == "auto" else policy.keep) + len(policy.pin) + bool(policy.best)
