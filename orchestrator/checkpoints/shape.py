"""What an arm's checkpoints look like, and the verdict on one that has no seal."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.checkpoints.inspection import Report, inspect
from orchestrator.checkpoints.layouts import hf, loose_files
from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import fill, values_of
from orchestrator.model.script import OUTPUT_PREFIX
from trainonce.saving.checkpoints import files_of
from trainonce.saving.digests import SealedFile
from trainonce.saving.kept import NOTE_NAME
from trainonce.saving.pattern import DEFAULT, UPDATE, Found, Pattern, fill_update
from trainonce.saving.seal import Files, member

UNKNOWN_LAYOUT = "its layout is not one that can be judged; name the files that end a save in checkpoints.require"


@dataclass(frozen=True)
class Shape:
    pattern: Pattern = field(default_factory=Pattern)
    require: tuple[str, ...] = ()  # globs inside a folder, or beside a single file

    def companions(self, found: Found) -> list[Path]:
        """Of a single file: the required files that are named alike, with its update or none. They share its fate."""
        alike = (glob for glob in self.require if "/" not in glob)
        alike = (glob for glob in alike if UPDATE.search(glob) or not self.pattern.numbered)
        globs = (fill_update(glob, found.update) for glob in alike)
        paths = (path for glob in globs for path in found.path.parent.glob(glob)) if found.path.is_file() else ()
        return sorted({path for path in paths if path.is_file() and path != found.path and path.name[0] != "."})

    def recorded_best(self, found: Found) -> list[str]:
        return hf.recorded_best(found.path) if found.path.is_dir() else loose_files.recorded_best(found.path)

    def examine(
        self,
        found: Found,
        world_size: int | None = None,
        *,
        quick: bool = False,
        numbered: bool = True,
        hashed: dict[Path, SealedFile] | None = None,
    ) -> Report:
        """`require` adds to a known layout's checks, and stands in for those of an unknown one.

        Unless it is `numbered`, its update is only what its contents say.
        """
        update = found.update if numbered else None
        report = inspect(found.path, update=update, world_size=world_size, quick=quick, named=numbered, hashed=hashed)
        if (found.path / NOTE_NAME).exists():
            return report
        folder = found.path if found.path.is_dir() else found.path.parent
        globs = (fill_update(glob, found.update) for glob in self.require)
        missing = [f"{glob} is missing" for glob in globs if not any(folder.glob(glob))]
        for companion in self.companions(found):
            other = inspect(companion, quick=quick, hashed=hashed)
            missing += other.problems if other.status == "invalid" and companion.stat().st_size else []
        if missing:
            earlier = report.problems if report.status == "invalid" else []
            return replace(report, status="invalid", problems=[*earlier, *missing])
        if report.status == "unverified":
            return (
                replace(report, status="valid", problems=[])
                if self.require
                else replace(report, problems=[UNKNOWN_LAYOUT])
            )
        return report

    def examine_and_hash(self, found: Found, world_size: int | None = None) -> tuple[Report, Files]:
        """In one reading. The files are those that the layout covers, which a seal need not read again."""
        hashed: dict[Path, SealedFile] = {}
        report = self.examine(found, world_size, hashed=hashed)
        paths = {name: member(found.path, name) for name in (files_of(found, self) if report.status == "valid" else ())}
        return report, {name: hashed[path] for name, path in paths.items() if path in hashed}


def shape_of(spec: ArmSpec) -> Shape:
    require = tuple(fill(glob, {**values_of(spec), "output": "."}) for glob in spec.checkpoints.require)
    return Shape(Pattern(below_output(spec, spec.checkpoints.path or DEFAULT)), require)


def below_output(spec: ArmSpec, path: str) -> str:
    """People give the path as the script sees it, too: through one of the `links`."""
    for name, target in spec.links.items():
        if path.startswith(f"{name}/") and OUTPUT_PREFIX.match(target):
            path = f"{target}/{path.removeprefix(f'{name}/')}"
    return posixpath.normpath(fill(OUTPUT_PREFIX.sub("", path), {**values_of(spec), "output": "."}))
