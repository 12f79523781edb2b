"""Finds an adopted arm's inputs on this side, and gives the text ones their new paths."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.armdir.folders import require_space
from orchestrator.armdir.inputs import digest_input
from orchestrator.errors import BadInputError
from orchestrator.handoff import copying
from orchestrator.handoff.mapping import PathMap, Rewriting
from orchestrator.model.arm import Input
from trainonce.hashing import files_under

_PACKED = (".gz", ".zst", ".xz", ".bz2", ".zip", ".parquet", ".arrow", ".pkl", ".db")


@dataclass
class Wanted:
    name: str
    source: Input  # as the bundle has it
    digests: set[str]  # any of which is this input
    places: list[str]  # to look in, best first
    bundled: Path | None


@dataclass
class Settled:
    path: Path
    digest: str
    as_found: str  # the digest before any rewriting
    notes: list[str] = field(default_factory=list)


def settle(wanted: Wanted, paths: PathMap, scratch: Path, *, check: bool) -> Settled:
    """A rewritten copy goes below `scratch`. What was found is never changed."""
    path, digest = _find(wanted)
    small = path.is_file() or wanted.bundled is not None
    members = files_under(path) if small and path.is_dir() else [""] if small else []
    affected = {name for name in members if paths.occurs_in(path / name)}
    if not affected:
        packed = paths.prefixes and path.suffix in _PACKED
        return Settled(
            path,
            digest,
            digest,
            [f"The input {wanted.name} is not plain text, so any paths in it stay as they are."] if packed else [],
        )
    copy, rewriting = scratch / path.name, Rewriting()
    require_space(scratch, sum(copying.size_of(path / name) for name in members), "Make room, and adopt again.")
    for name in members:
        if name in affected:
            paths.rewrite(path / name, copy / name, rewriting, check=check)
        else:
            copying.copy(path / name, copy / name)
    if rewriting.missing:
        raise BadInputError(
            f"--map: {rewriting.missing} of the {rewriting.paths} new paths in the input {wanted.name} do not exist, "
            f"such as {', '.join(rewriting.examples)}. Nothing was adopted. "
            "Bring them there, or correct the path."
        )
    new = digest_input(Input(path=str(copy), check=wanted.source.check))
    note = (
        f"Rewrote {rewriting.paths} path{'s' * (rewriting.paths > 1)} in a copy of the input "
        f"{wanted.name}{', all of which exist' if check else ''}, "
        f"and nothing else changed. Its digest was {digest} and is now {new}."
    )
    return Settled(copy, new, digest, [note])


def _find(wanted: Wanted) -> tuple[Path, str]:
    faults = []
    for place in dict.fromkeys(wanted.places):
        if not os.path.exists(place):
            faults.append(f"{place} does not exist")
        elif (digest := digest_input(Input(path=place, check=wanted.source.check))) in wanted.digests:
            return Path(place), digest
        else:
            faults.append(f"{place} holds something else, with the digest {digest[:12]}")
    raise BadInputError(
        f"The input {wanted.name} was not found: {'; '.join(faults)}. Bring {wanted.source.path} here, "
        "and say where it is with --map OLD=NEW. Nothing was adopted."
    )
