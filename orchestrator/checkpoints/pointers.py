"""Makes a script's own "latest" pointer name the checkpoint that we chose, so that its auto-resume does too."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from orchestrator.checkpoints.inspection import inspect
from trainonce.saving.checkpoints import Checkpoints
from trainonce.saving.pattern import Found, fill_update

_POINTER = re.compile(r"(latest|last)(?![a-z]).*", re.IGNORECASE)
_LONGEST = 4096
# What each framework reads. Without it, they all start from zero.
_USUAL = {
    "megatron": ("latest_checkpointed_iteration.txt", "{update}"),
    "nanotron": ("latest.txt", "{update}"),
    "deepspeed": ("latest", "{name}"),
}


def pointers_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _POINTER.fullmatch(path.name)) if folder.is_dir() else []


def repoint(checkpoints: Checkpoints, chosen: Found | None, declared: Mapping[str, str]) -> list[str]:
    """Return what was changed. With no checkpoint, a pointer to a torn one is set aside."""
    output, changed = checkpoints.output, []
    for path, template in _pointers(checkpoints, chosen, declared).items():
        if chosen is None and os.path.lexists(path):
            checkpoints.quarantine(path)
        elif chosen and _point(checkpoints, path, template, chosen):
            changed.append(path.relative_to(output).as_posix())
    for copy in () if chosen else _copies(checkpoints, checkpoints.place(1).path):
        checkpoints.quarantine(copy)
    return changed + (_refresh_copies(checkpoints, chosen) if chosen else [])


def point(checkpoints: Checkpoints, chosen: Found, declared: Mapping[str, str]) -> list[str]:
    """For our copy of a save, whose number is not the script's own. So only the declared pointers follow it."""
    return [name for name, text in declared.items() if _point(checkpoints, checkpoints.output / name, text, chosen)]


def all_name(
    checkpoints: Checkpoints, chosen: Found, declared: Mapping[str, str], *, only_declared: bool = False
) -> bool:
    """Whether `repoint`, or for `only_declared` `point`, is sure to change nothing. A copy would have to be read."""
    if only_declared:
        templates = {checkpoints.output / name: template for name, template in declared.items()}
    elif _copies(checkpoints, chosen.path):
        return False
    else:
        templates = _pointers(checkpoints, chosen, declared)
    return all(_new_text(path, template, chosen) is None for path, template in templates.items())


def _pointers(checkpoints: Checkpoints, chosen: Found | None, declared: Mapping[str, str]) -> dict[Path, str]:
    """With the template of each."""
    output = checkpoints.output
    folders = [output / parent for parent in Path(chosen.name).parents] if chosen else [output]
    templates = {output / name: template for name, template in declared.items()}
    if chosen and not pointers_in(chosen.path):  # with a pointer inside, the script is given the folder itself
        usual = _USUAL.get(inspect(chosen.path, quick=True).layout.removesuffix("-legacy"))
        if usual and not _text_of(chosen.path.with_name(usual[0])):
            templates.setdefault(chosen.path.with_name(usual[0]), usual[1])
    others = (path for folder in folders for path in pointers_in(folder) if path not in templates)
    templates.update(_templates(checkpoints, others))
    return templates


def _templates(checkpoints: Checkpoints, paths: Iterator[Path]) -> Iterator[tuple[Path, str]]:
    """A pointer keeps its form: a number, a name, or a path."""
    pattern = checkpoints.shape.pattern
    for path in paths:
        text = os.readlink(path) if path.is_symlink() else _text_of(path)
        if text is None or pattern.match(checkpoints.output, path):
            continue
        target, end = text.strip().rstrip("/"), "\n" if text.endswith("\n") else ""
        if not path.is_symlink() and target.isascii() and target.isdigit():
            if not re.search(r"epoch|loss|time|pid", path.name, re.IGNORECASE):
                yield path, f"{{update:0{len(target)}d}}{end}" if target.startswith("0") else f"{{update}}{end}"
        elif not target and path.name in dict(_USUAL.values()):  # cut off between its truncation and its write
            yield path, dict(_USUAL.values())[path.name]
        elif pattern.could_name(Path(target).name):
            bare = path.is_symlink() and not os.path.isabs(target)
            yield path, ("{name}" if bare or "/" not in target else "{path}") + end


def _new_text(path: Path, template: str, chosen: Found) -> str | None:
    """None if the pointer is right as it is."""
    text = fill_update(template, chosen.update).replace("{path}", str(chosen.path))
    text = text.replace("{name}", os.path.relpath(chosen.path, path.parent))
    return None if text == (os.readlink(path) if path.is_symlink() else _text_of(path)) else text


def _point(checkpoints: Checkpoints, path: Path, template: str, chosen: Found) -> bool:
    if (text := _new_text(path, template, chosen)) is None:
        return False
    draft = checkpoints.draft()
    if path.is_symlink():
        draft.symlink_to(text)
    else:
        draft.write_text(text, encoding="utf-8")
    checkpoints.install(draft, path)
    return True


def promote_copies(checkpoints: Checkpoints) -> None:
    """A `last.ckpt` may be ahead of every numbered checkpoint. Give it a number, so that it can be chosen."""
    newest = next(iter(checkpoints.find()), None)
    for path in _copies(checkpoints, newest.path if newest else checkpoints.place(1).path):
        report = inspect(path, quick=True)
        if report.status == "valid" and report.update and report.update > (newest.update if newest else 0):
            newest = checkpoints.place(report.update)
            shutil.copyfile(path, draft := checkpoints.draft())
            checkpoints.install(draft, newest.path)


def not_understood(checkpoints: Checkpoints, chosen: Found, declared: Mapping[str, str]) -> list[str]:
    """The small files that are named like pointers, and that `repoint` leaves as they are."""
    paths = [path for parent in Path(chosen.name).parents for path in pointers_in(checkpoints.output / parent)]
    known = {
        *(path for path, _ in _templates(checkpoints, iter(paths))),
        *(checkpoints.output / name for name in declared),
    }
    return [path.name for path in paths if path not in known and _text_of(path)]


def _copies(checkpoints: Checkpoints, like: Path) -> list[Path]:
    files = (path for path in pointers_in(like.parent) if path.is_file() and not path.is_symlink())
    alike = (path for path in files if like.suffix and path.suffix == like.suffix and not _text_of(path))
    return [
        path for path in alike if not like.is_dir() and not checkpoints.shape.pattern.match(checkpoints.output, path)
    ]


def _refresh_copies(checkpoints: Checkpoints, chosen: Found) -> list[str]:
    """Such as Lightning's last.ckpt. A link in its place would let the next save overwrite the checkpoint."""
    stale = [path for path in _copies(checkpoints, chosen.path) if not filecmp.cmp(path, chosen.path, shallow=False)]
    for path in stale:
        shutil.copyfile(chosen.path, draft := checkpoints.draft())
        checkpoints.quarantine(path)
        checkpoints.install(draft, path)
    return [path.relative_to(checkpoints.output).as_posix() for path in stale]


def _text_of(path: Path) -> str | None:
    if not path.is_file() or path.stat().st_size > _LONGEST:
        return None
    text = path.read_bytes().decode(errors="replace")
    return text if " ".join(text.split()).isprintable() and "\ufffd" not in text else None
