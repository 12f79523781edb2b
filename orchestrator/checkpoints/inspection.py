"""Judging one checkpoint: recognise its layout, apply that layout's rules, read its bytes, and compare its seal."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from orchestrator.checkpoints.layouts import dcp, deepspeed, hf, loose_files, megatron, nanotron, orbax
from orchestrator.checkpoints.layouts.collector import collector_paused
from orchestrator.checkpoints.layouts.survey import GONE, Survey, likely_update, stated_update
from orchestrator.checkpoints.reading import FullReading
from trainonce.errors import DamagedRecordError
from trainonce.hashing import files_under
from trainonce.pieces import hash_pieces
from trainonce.saving.digests import SealedFile
from trainonce.saving.kept import scripts_part
from trainonce.saving.seal import SEAL_NAME, find_problems, read_seal, seal_path

UNKNOWN = "unknown"
_ACCELERATE = "accelerate"
_OF_ACCELERATE = {"optimizer.bin", "random_states_0.pkl"}  # `save_state` writes the second last
_LAYOUTS = (hf, deepspeed, megatron, dcp, orbax, nanotron)  # one that can hold another comes before it


@dataclass(frozen=True)
class Report:
    path: Path
    update: int | None
    layout: str
    status: str  # "valid", "invalid" or "unverified"
    problems: list[str]
    warnings: list[str]
    world_size: int | None


def inspect(
    path: Path,
    *,
    update: int | None = None,
    world_size: int | None = None,
    quick: bool = False,
    progress: Callable[[int], None] | None = None,
    named: bool = True,
    hashed: dict[Path, SealedFile] | None = None,
) -> Report:
    """Judge a checkpoint, a folder or one file, by its contents alone: a seal is not looked at.

    `update` and `world_size` are what the caller expects. `quick` reads only headers and directories. `progress`
    gets counts of bytes, from one thread at a time. A file that cannot be read raises OSError: that is no verdict.
    Unless it is `named` for its update, a number in its name means nothing. `hashed` is filled with what a seal would
    say of the files that were read in full and found whole.
    """
    with suppress(DamagedRecordError):  # its seal tells
        if (part := scripts_part(path)) != path:
            report = inspect(part, world_size=world_size, quick=quick, progress=progress, named=False, hashed=hashed)
            return replace(report, path=path, update=update or likely_update(path.name))
    name = os.path.basename(os.path.abspath(path))
    if inner := megatron.wrapped_iteration(path):
        update = stated_update(name) if update is None else update
        report = inspect(inner, update=update, world_size=world_size, quick=quick, progress=progress, hashed=hashed)
        problems = [*(f"{inner.name}: {each}" for each in report.problems), *megatron.tracker_problems(path, update)]
        return replace(report, path=path, problems=problems, status="invalid" if problems else report.status)
    is_folder = path.is_dir()
    survey = Survey(path if is_folder else path.parent, name, {}, update, world_size, quick)
    if update is None and named:
        survey.expected_update = stated_update(name)
    layout = UNKNOWN
    try:
        survey.files = list_files(path)
    except GONE:
        survey.problems.append("a file vanished while it was read" if path.exists() else f"{name} does not exist")
    else:
        if not survey.files:
            survey.problems.append("the folder is empty" if is_folder else f"{name} is not a regular file")
        else:
            with collector_paused():
                layout = _check_folder(survey) if is_folder else loose_files.check_single(survey, path.name) or UNKNOWN
    examined = sorted(survey.examined & survey.files.keys())  # a log of the user's own may go on growing
    if not quick:
        files = FullReading(survey, progress, hashing=hashed is not None and not survey.problems).run()
        if hashed is not None:
            hashed.update((survey.folder / name, file) for name, file in files.items())
    if not survey.problems:
        _notice_changes(survey, examined)

    status = "invalid" if survey.problems else "valid" if survey.judged and layout != UNKNOWN else "unverified"
    update = next((n for n in (survey.expected_update, survey.update) if n is not None), None)
    update = likely_update(name) if update is None and named else update
    problems, warnings = (list(dict.fromkeys(said)) for said in (survey.problems, survey.warnings))
    return Report(path, update, layout, status, problems, warnings, survey.world_size)


def list_files(path: Path) -> dict[str, int]:
    """The files of a checkpoint with their sizes, but for the seal and the drafts of one."""
    if path.is_dir():
        return {name: (path / name).stat().st_size for name in files_under(path) if SEAL_NAME not in name}
    size = path.stat().st_size
    return {path.name: size} if path.is_file() else {}


def _check_folder(survey: Survey) -> str:
    found = next((each for each in _LAYOUTS if each.recognises(survey)), None)
    layout: str = found.check(survey) if found else UNKNOWN
    if not (survey.quick and survey.problems):  # a save in progress is polled, and its verdict is already known
        loose_files.check_rest(survey, known_layout=found is not None)
    return _ACCELERATE if layout == UNKNOWN and survey.files.keys() >= _OF_ACCELERATE else layout


def _notice_changes(survey: Survey, names: list[str]) -> None:
    for name in names:
        with survey.reading(name):
            if (survey.folder / name).stat().st_size != survey.files[name]:
                survey.problems.append(f"{name} is still being written")


def judge(
    path: Path, *, world_size: int | None = None, quick: bool = False, progress: Callable[[int], None] | None = None
) -> Report:
    """As `inspect`, but a seal must hold too, and vouches for a layout that cannot be judged."""
    if not seal_path(path).exists():
        return inspect(path, world_size=world_size, quick=quick, progress=progress)
    try:
        seal = read_seal(path)
    except DamagedRecordError as error:
        update, problems = None, [str(error).rstrip(".")]
    else:
        # Resume goes by the number in `checkpoint-N`, so a renamed folder must not pass.
        named = stated_update(path.name) if path.name.startswith("checkpoint-") else None
        update = seal.update if named is None else named
        problems = find_problems(path, update, quick=quick, hasher=partial(hash_pieces, progress=progress))
    # The seal's hashes cover every byte, so the format's own checksums would only read them again.
    report = inspect(path, update=update, world_size=world_size, quick=True)
    if report.layout == "hf" and not problems and not any((path / name).exists() for name in (hf.STATE, hf.ARGUMENTS)):
        # Weights alone look like the start of a Trainer's save, but the seal says that they are all there is.
        report = replace(report, layout=UNKNOWN, problems=[p for p in report.problems if not p.startswith(hf.STATE)])
    problems = list(dict.fromkeys([*report.problems, *problems]))
    return replace(report, status="invalid" if problems else "valid", problems=problems)
