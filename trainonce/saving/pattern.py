"""Where a script keeps its checkpoints: a path below the output folder, such as `v*/checkpoint-{update}`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trainonce.saving.kept import FOLDER
from trainonce.saving.seal import seal_path

DEFAULT = "checkpoint-{update}"
UPDATE = re.compile(r"\{update(?::0?(\d+)d)?\}")
_TOKEN = re.compile(r"(\{update(?::0?\d+d)?\}|[*?])")
_WILD = {"*": ".*?", "?": "."}
_UNFINISHED = r"(?:\.orbax-checkpoint-tmp(?:-\d+)?)?"  # so that a save which was cut off is seen, and set aside


@dataclass(frozen=True)
class Found:
    update: int
    path: Path
    name: str  # relative to the folder that was searched
    kept: bool = False  # it is our copy of a save, and its name starts from the folder above


def kept_place(output: Path, update: int) -> Found:
    name = fill_update(_KEPT.text, update)
    return Found(update, output.parent / name, name, kept=True)


def find_kept(output: Path) -> list[Found]:
    """Only an attempt's output folder has any."""
    return [replace(each, kept=True) for each in _KEPT.named(output.parent)] if output.name == "output" else []


class Pattern:
    def __init__(self, text: str = DEFAULT) -> None:
        self.text = text
        self.numbered = UPDATE.search(text) is not None
        self._parts = [part for part in text.split("/") if part not in ("", ".")]
        sources = [_translate(part) for part in self._parts]
        self._steps = [re.compile(source) for source in (*sources[:-1], sources[-1] + _UNFINISHED)]

    def find(self, root: Path) -> list[Found]:
        """Newest first. Where we keep copies, the numbers in the script's own names are not taken for updates."""
        found = self.named(root)
        if kept := find_kept(root):
            found = [*kept, *(each for each in found if seal_path(each.path).exists())]
        return sorted(found, key=lambda each: (each.update, natural_order(each.name)), reverse=True)

    def named(self, root: Path) -> list[Found]:
        """A checkpoint of update 0 holds no training, and is left out."""
        found = (self.match(root, path) for path in self._walk(root, 0))
        return [each for each in found if each and each.update and not each.path.is_symlink()]

    def paths(self, root: Path) -> list[Path]:
        """For a pattern with or without the update."""
        return [path for path in self._walk(root, 0) if not path.is_symlink()]

    def covers(self, name: str) -> str | None:
        """The checkpoint that a file below the output folder is, or lies in."""
        parts = name.split("/")[: len(self._steps)]
        fits = len(parts) == len(self._steps) and all(map(re.Pattern.fullmatch, self._steps, parts))
        return "/".join(parts) if fits else None

    def match(self, root: Path, path: Path) -> Found | None:
        parts = path.relative_to(root).parts if root in path.parents else ()
        if len(parts) != len(self._steps) or not self.numbered:
            return None
        numbers: list[str] = []
        for step, part in zip(self._steps, parts, strict=True):
            if (match := step.fullmatch(part)) is None:
                return None
            numbers += match.groups()
        return Found(int(numbers[0]), path, "/".join(parts))

    def could_name(self, name: str) -> bool:
        """Whether the last part of a checkpoint's path could read so."""
        return self._steps[-1].fullmatch(name) is not None

    def literal(self, update: int) -> str:
        """One path that matches, for a checkpoint that we put there ourselves."""
        parts = (part.replace("*", "_" if part.startswith("*") else "").replace("?", "_") for part in self._parts)
        return fill_update("/".join(parts), update)

    def _walk(self, folder: Path, depth: int) -> Iterator[Path]:
        try:
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return
        hidden_too = self._parts[depth].startswith(".")
        for name in names:
            if (hidden_too or not name.startswith(".")) and self._steps[depth].fullmatch(name):
                yield from [folder / name] if depth + 1 == len(self._steps) else self._walk(folder / name, depth + 1)


def fill_update(text: str, update: int) -> str:
    return UPDATE.sub(lambda match: str(update).zfill(int(match[1] or 0)), text)


def _translate(part: str) -> str:
    pieces = _TOKEN.split(part)
    return "".join(_WILD.get(piece, "([0-9]{1,15})") if n % 2 else re.escape(piece) for n, piece in enumerate(pieces))


def natural_order(name: str) -> list[tuple[int, str]]:
    return [(int(piece), "") if n % 2 else (0, piece) for n, piece in enumerate(re.split(r"([0-9]+)", name))]


_KEPT = Pattern(f"{FOLDER}/update-{{update}}")
