"""Judging one checkpoint: recognise its layout, apply that layout's rules, then read its bytes."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from orchestrator.checkpoints.layouts import dcp, deepspeed, hf, loose, megatron, nanotron, orbax, single
from orchestrator.checkpoints.layouts.names import likely_update, stated_update
from orchestrator.checkpoints.layouts.spans import Scan, Span
from orchestrator.checkpoints.layouts.survey import GONE, Survey
from trainonce.hashing import files_under, usable_cores
from trainonce.saving.seal import SEAL_NAME

UNKNOWN = "unknown"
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
) -> Report:
    """Judge a checkpoint, a folder or one file, by its contents alone: a seal is not looked at.

    `update` and `world_size` are what the caller expects. `quick` reads only headers and directories. `progress`
    gets counts of bytes, from one thread at a time. A file that cannot be read raises OSError: that is no verdict.
    """
    name = os.path.basename(os.path.abspath(path))
    if inner := megatron.wrapped_iteration(path):
        update = stated_update(name) if update is None else update
        report = inspect(inner, update=update, world_size=world_size, quick=quick, progress=progress)
        problems = [*(f"{inner.name}: {each}" for each in report.problems), *megatron.tracker_problems(path, update)]
        return replace(report, path=path, problems=problems, status="invalid" if problems else report.status)
    is_folder = path.is_dir()
    survey = Survey(path if is_folder else path.parent, name, {}, update, world_size, quick)
    if update is None:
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
            layout = _check_folder(survey) if is_folder else single.check(survey, path.name) or UNKNOWN
    examined = sorted(survey.examined & survey.files.keys())  # a log of the user's own may go on growing
    if not quick:
        _read_everything(survey, progress)
    if not survey.problems:
        _notice_changes(survey, examined)

    status = "invalid" if survey.problems else "valid" if survey.judged and layout != UNKNOWN else "unverified"
    update = next((n for n in (survey.expected_update, survey.update) if n is not None), likely_update(name))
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
        loose.check(survey, known_layout=found is not None)
    return layout


def _read_everything(survey: Survey, progress: Callable[[int], None] | None) -> None:
    lock = threading.Lock()

    def advance(size: int) -> None:
        if progress:
            with lock:
                progress(size)

    covered: Counter[str] = Counter()
    for name, scan in survey.scans:
        covered[name] += scan.size
    for name, size in survey.files.items():
        if name in covered or name in survey.examined:
            advance(max(0, size - covered[name]))  # headers and directories, which have been read
        else:
            survey.scan(name, [Scan(size, partial(_read, survey.span(name)))])

    pool = ThreadPoolExecutor(usable_cores())
    try:
        damaged = set()
        for name, outcome in [(name, pool.submit(scan.run, advance)) for name, scan in survey.scans]:
            if name in damaged:  # one cause for each file is enough
                continue
            before = len(survey.problems)
            with survey.reading(name):
                if warning := outcome.result():
                    survey.warnings.append(f"{name} {warning}")
            if len(survey.problems) > before:
                damaged.add(name)
    finally:
        pool.shutdown(cancel_futures=True)


def _read(span: Span, progress: Callable[[int], None]) -> None:
    for _ in span.blocks(progress):
        pass


def _notice_changes(survey: Survey, names: list[str]) -> None:
    for name in names:
        with survey.reading(name):
            if (survey.folder / name).stat().st_size != survey.files[name]:
                survey.problems.append(f"{name} is still being written")
