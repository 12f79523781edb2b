"""Makes a script's own "latest" pointer name the checkpoint that we chose, so that its auto-resume does too."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainonce.checkpoints import Checkpoints
from trainonce.layouts import inspect
from trainonce.pattern import Found, fill_update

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
    output = checkpoints.output
    folders = [output / parent for parent in Path(chosen.name).parents] if chosen else [output]
    templates = {output / name: template for name, template in declared.items()}
    if chosen and not pointers_in(chosen.path):  # with a pointer inside, the script is given the folder itself
        usual = _USUAL.get(inspect(chosen.path, quick=True).layout.removesuffix("-legacy"))
        if usual and not _text_of(chosen.path.with_name(usual[0])):
            templates.setdefault(chosen.path.with_name(usual[0]), usual[1])
    others = (path for folder in folders for path in pointers_in(folder) if path not in templates)
    templates.update(_templates(checkpoints, others))
    changed = []
    for path, template in templates.items():
        if chosen is None and os.path.lexists(path):
            checkpoints.quarantine(path)
        elif chosen and _point(checkpoints, path, template, chosen):
            changed.append(path.relative_to(output).as_posix())
    return changed + (_refresh_copies(checkpoints, chosen) if chosen else [])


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
        elif pattern.could_name(Path(target).name):
            bare = path.is_symlink() and not os.path.isabs(target)
            yield path, ("{name}" if bare or "/" not in target else "{path}") + end


def _point(checkpoints: Checkpoints, path: Path, template: str, chosen: Found) -> bool:
    text = fill_update(template, chosen.update).replace("{path}", str(chosen.path))
    text = text.replace("{name}", os.path.relpath(chosen.path, path.parent))
    if text == (os.readlink(path) if path.is_symlink() else _text_of(path)):
        return False
    draft = checkpoints.draft()
    if path.is_symlink():
        draft.symlink_to(text)
    else:
        draft.write_text(text, encoding="utf-8")
    checkpoints.install(draft, path)
    return True


def _refresh_copies(checkpoints: Checkpoints, chosen: Found) -> list[str]:
    """Such as Lightning's last.ckpt. A link in its place would let the next save overwrite the checkpoint."""
    changed = []
    for path in pointers_in(chosen.path.parent) if chosen.path.is_file() else ():
        is_a_copy = (
            path.suffix == chosen.path.suffix and path.is_file() and not path.is_symlink() and not _text_of(path)
        )
        numbered = checkpoints.shape.pattern.match(checkpoints.output, path)
        if is_a_copy and not numbered and not filecmp.cmp(path, chosen.path, shallow=False):
            shutil.copyfile(chosen.path, draft := checkpoints.draft())
            checkpoints.quarantine(path)
            checkpoints.install(draft, path)
            changed.append(path.relative_to(checkpoints.output).as_posix())
    return changed


def _text_of(path: Path) -> str | None:
    if not path.is_file() or path.stat().st_size > _LONGEST:
        return None
    text = path.read_bytes().decode(errors="replace")
    return text if text.strip().isprintable() and "\ufffd" not in text else None
