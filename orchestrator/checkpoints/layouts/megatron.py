"""Megatron's `iter_NNNNNNN`: the distributed format, or the legacy one with a folder for each rank."""

import itertools
import re
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.layouts import dcp
from orchestrator.checkpoints.layouts.pickles import count, dig
from orchestrator.checkpoints.layouts.survey import Survey, ranks

TRACKER = "latest_checkpointed_iteration.txt"
RANK_FILE = re.compile(r"mp_rank_(\d\d(?:_\d\d\d){0,2})/(model_optim_rng|distrib_optim)\.pt")


def wrapped_iteration(path: Path) -> Path | None:
    """Front ends such as ms-swift give each save a folder of its own, with one iteration and its tracker inside."""
    if not path.is_dir() or re.fullmatch(r"checkpoint-\d+", path.absolute().name) is None:
        return None
    inside = [each for each in path.glob("iter_*") if re.fullmatch(r"iter_\d{7}", each.name) and each.is_dir()]
    return inside[0] if len(inside) == 1 else None


def tracker_problems(root: Path, update: int | None) -> list[str]:
    lag = _tracker_lag(root, update) if (root / TRACKER).exists() else f"{TRACKER} is missing"
    return [lag] if lag else []


def recognises(survey: Survey) -> bool:
    if any(map(RANK_FILE.fullmatch, survey.files)):
        return True
    if re.fullmatch(r"iter_\d{7}", survey.name):
        return dcp.recognises(survey) or survey.files.keys() <= {"common.pt", "metadata.json"}
    return dcp.recognises(survey) and {"common.pt", "metadata.json"} <= survey.files.keys()


def check(survey: Survey) -> str:
    if any(map(RANK_FILE.fullmatch, survey.files)):
        _check_legacy(survey)
        return "megatron-legacy"
    keys = dcp.check_folder(survey, "")
    # The fsdp_dtensor format has no metadata.json. It keeps the iteration in a file of Bridge's, or in the DCP.
    dtensor = "common.pt" not in survey.files and ("train_state.pt" in survey.files or "iteration" in keys)
    if "metadata.json" in survey.files or not dtensor:
        survey.json("metadata.json")
    if "common.pt" in survey.files:
        survey.note_update("common.pt", count(dig(survey.tensors("common.pt"), "iteration")))
    if lag := _tracker_lag(survey.folder.absolute().parent, survey.expected_update):
        survey.warnings.append(lag)
    return "megatron"


def _check_legacy(survey: Survey) -> None:
    matches = [match for match in map(RANK_FILE.fullmatch, survey.files) if match]
    arguments = None
    for match in matches:
        saved = survey.tensors(match[0])
        arguments = arguments or dig(saved, "args")
        if (iteration := count(dig(saved, "iteration"))) is not None:
            if survey.expected_update is None:
                survey.expected_update = iteration
            survey.note_update(match[0], iteration)

    recorded = _recorded_grid(arguments)
    places = [[int(number) for number in match[1].split("_")] for match in matches]
    seen = [max(axis) + 1 for axis in zip(*places, strict=False)]
    # Names carry an expert rank only in some releases, so they decide how many of the axes count.
    sizes = [max(pair) for pair in zip(recorded, seen, strict=False)] if recorded else seen
    stems = ["model_optim_rng"]
    distributed = dig(arguments, "use_distributed_optimizer") is True and not dig(arguments, "no_save_optim")
    if any(match[2] == "distrib_optim" for match in matches) or (distributed and survey.update):
        stems.append("distrib_optim")
    folders = (
        f"mp_rank_{first:02d}" + "".join(f"_{number:03d}" for number in rest)
        for first, *rest in itertools.product(*map(range, sizes))
    )
    survey.require(f"{folder}/{stem}.pt" for folder in folders for stem in stems)
    if world_size := ranks(dig(arguments, "world_size")):
        survey.note_world_size(matches[0][0], world_size)
    if lag := _tracker_lag(
        survey.folder.absolute().parent, survey.expected_update
    ):  # with no recorded grid, only the tracker tells that the last ranks have saved
        (survey.warnings if recorded else survey.problems).append(lag)


def _recorded_grid(arguments: Any) -> list[int]:
    tensor, *others = (
        ranks(dig(arguments, f"{kind}_model_parallel_size")) for kind in ("tensor", "pipeline", "expert")
    )
    return [tensor, *(size for size in others if size and size > 1)] if tensor else []


def _tracker_lag(root: Path, update: int | None) -> str | None:
    try:
        with (root / TRACKER).open(errors="replace") as file:
            named = file.read(64).strip()
    except FileNotFoundError:
        return None
    if update is None or named == "release" or (named.isdecimal() and int(named) >= update):
        return None
    return f"{TRACKER} has not reached {update}: it " + (f"says {named!r}" if named else "is empty")
