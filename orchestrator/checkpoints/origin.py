"""Taking in the checkpoint that an arm begins from: a branch's origin, or with `--from` one from elsewhere."""

import hashlib
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.checkpoints.discovery import find_checkpoints
from orchestrator.checkpoints.inspection import inspect
from orchestrator.checkpoints.layouts import hf
from orchestrator.checkpoints.pointers import pointers_in
from trainonce.contract import SCIENCE
from trainonce.errors import ContractError
from trainonce.saving.checkpoints import Checkpoints, Choice, Judge, choose
from trainonce.saving.kept import SaveNote, read_note
from trainonce.saving.pattern import Found, kept_place
from trainonce.saving.seal import SEAL_NAME, Seal, contents, find_problems, member, read_seal, seal_path
from trainonce.storage import sync

_SMALL, _LARGE = 4096, 1 << 20
_BLOCK, _BLOCKS = 1 << 16, 32


def candidates(source: Path, shape: Judge) -> list[Found]:
    """Newest first. `source` is laid out like the output folder, or else holds checkpoints, or is one."""
    found = shape.pattern.find(source)
    if found or not source.exists():
        return found
    for path in find_checkpoints(source):
        sealed = seal_path(path).exists()
        if update := read_seal(path).update if sealed else inspect(path, quick=True).update:
            found.append(Found(update, path, path.name))
    return sorted(found, key=lambda each: each.update, reverse=True)


def take_in(source: Path, checkpoints: Checkpoints, *, observed: bool) -> tuple[Found, Choice]:
    """Copy, since a script may write over a checkpoint, and we prune. The source is never changed."""
    choice = choose(candidates(source, checkpoints.shape), checkpoints.shape)
    if choice.found is None or choice.seal is None:
        why = choice.describe_rejected() or "none is there"
        raise ContractError(
            f"The arm continues {source}, which has no valid checkpoint ({why}), "
            "and it will not start from zero. Restore one and resume, or restart."
        )
    original = choice.found
    renamed = _place(checkpoints, original).path.name != original.path.name and not (original.path / hf.STATE).exists()
    if observed and renamed and choice.unsealed:
        return _keep(checkpoints, original, choice.seal), choice
    return copy_in(choice, checkpoints, pointers=source != original.path, asked=choice.seal.asked), choice


def copy_in(choice: Choice, checkpoints: Checkpoints, *, pointers: bool, asked: bool, linked: bool = False) -> Found:
    """With `pointers`, the small files beside it that name the latest come along. Only large files are `linked`."""
    assert choice.found is not None
    assert choice.seal is not None
    original, copy = choice.found, checkpoints.draft()
    place, copy_file = _place(checkpoints, original), _link_if_large if linked else shutil.copyfile
    if original.path.is_dir():
        shutil.copytree(original.path, copy, copy_function=copy_file)
    else:
        copy_file(original.path, copy)
    for companion in checkpoints.shape.companions(original):
        shutil.copyfile(companion, copy.with_name(companion.name))
    for name in choice.seal.files:
        sync(member(copy, name))
    known = {**hf.recorded_terms(original.path), **choice.seal.contract}
    terms = {name: value for name, value in known.items() if name != SCIENCE}
    checkpoints.seal_in_place(copy, replace(choice.seal, contract=terms, pinned=False, asked=asked))
    if problems := find_problems(copy, original.update):
        raise ContractError(
            f"{original.path} changed while it was being copied: {'; '.join(problems)}. "
            "Stop what writes there, then resume."
        )
    for companion in checkpoints.shape.companions(original):
        checkpoints.install(copy.with_name(companion.name), place.path.with_name(companion.name))
    for pointer in pointers_in(original.path.parent) if pointers and not place.kept else ():
        if pointer.is_file() and not pointer.is_symlink() and pointer.stat().st_size <= _SMALL:
            shutil.copyfile(pointer, draft := checkpoints.draft())
            checkpoints.install(draft, place.path.with_name(pointer.name))
    if copy.is_file():
        checkpoints.install(seal_path(copy), seal_path(place.path))
    checkpoints.install(copy, place.path)
    return place


def _link_if_large(source: str | Path, target: str | Path) -> None:
    """Scripts and people edit small files in place, which must not reach the other arm."""
    if os.path.getsize(source) >= _LARGE and os.path.basename(source) != SEAL_NAME:
        with suppress(OSError):  # as between two file systems
            os.link(source, target)
            return
    shutil.copyfile(source, target)


def fingerprint(checkpoint: Path) -> str:
    """Tells one run's checkpoint from another's by a few blocks of each file, so that `submit` need not read it all."""
    digest = hashlib.sha256()
    for name in contents(checkpoint):
        with member(checkpoint, name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(os.fsencode(f"{name} {size}"))
            for start in range(0, size, max(_BLOCK, -(-size // _BLOCKS))):
                digest.update(os.pread(file.fileno(), _BLOCK, start))
            digest.update(os.pread(file.fileno(), _BLOCK, max(0, size - _BLOCK)))
    return digest.hexdigest()


def _keep(checkpoints: Checkpoints, original: Found, seal: Seal) -> Found:
    """As if the script had saved it in its output folder, since it may look for that name, or read a number off it."""
    staged, place = checkpoints.draft(), kept_place(checkpoints.output, original.update)
    primary = f"output/{original.path.name}"
    names = {name: staged / primary / name if original.path.is_dir() else staged / primary for name in seal.files}
    for name, copy in names.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(member(original.path, name), copy)
    inside = {name: copy.relative_to(staged).as_posix() for name, copy in names.items()}
    files = checkpoints.complete(staged, inside.values(), SaveNote(primary), {})
    if any(files[inside[name]] != file for name, file in seal.files.items()):
        raise ContractError(f"{original.path} changed while it was being copied. Stop what writes there, then resume.")
    checkpoints.publish(staged, place, replace(seal, files=files, asked=True))
    return place


def _place(checkpoints: Checkpoints, original: Found) -> Found:
    """Under its own name, where that fits the pattern."""
    output, usual = checkpoints.output, checkpoints.place(original.update)
    if read_note(original.path):
        return kept_place(output, original.update)
    tries = (output / original.name, usual.path.with_name(original.path.name))
    fits = (checkpoints.shape.pattern.match(output, path) for path in tries)
    return next((found for found in fits if found and found.update == original.update), usual)
