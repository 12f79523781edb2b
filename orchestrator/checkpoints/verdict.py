"""What a checkpoint's contents and its seal say together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.checkpoints.discovery import is_sealed
from orchestrator.checkpoints.inspection import UNKNOWN, Report, inspect
from orchestrator.checkpoints.layouts import hf
from orchestrator.checkpoints.layouts.names import stated_update
from trainonce.errors import DamagedRecordError
from trainonce.hashing import hash_files
from trainonce.saving.seal import find_problems, read_seal


def judge(
    path: Path, *, world_size: int | None = None, quick: bool = False, progress: Callable[[int], None] | None = None
) -> Report:
    """As `inspect`, but a seal must hold too, and vouches for a layout that cannot be judged."""
    if not is_sealed(path):
        return inspect(path, world_size=world_size, quick=quick, progress=progress)
    try:
        seal = read_seal(path)
    except DamagedRecordError as error:
        update, problems = None, [str(error).rstrip(".")]
    else:
        # Resume goes by the number in `checkpoint-N`, so a renamed folder must not pass.
        named = stated_update(path.name) if path.name.startswith("checkpoint-") else None
        update = seal.update if named is None else named
        problems = find_problems(path, update, quick=quick, hasher=partial(hash_files, progress=progress))
    # The seal's hashes cover every byte, so the format's own checksums would only read them again.
    report = inspect(path, update=update, world_size=world_size, quick=True)
    if report.layout == "hf" and not problems and not any((path / name).exists() for name in (hf.STATE, hf.ARGUMENTS)):
        # Weights alone look like the start of a Trainer's save, but the seal says that they are all there is.
        report = replace(report, layout=UNKNOWN, problems=[p for p in report.problems if not p.startswith(hf.STATE)])
    problems = list(dict.fromkeys([*report.problems, *problems]))
    return replace(report, status="invalid" if problems else "valid", problems=problems)
