"""Which checkpoints may be deleted."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal

from orchestrator.checkpoints.layouts import hf, loose_files
from trainonce.saving.pattern import Found
from trainonce.saving.seal import find_problems, read_seal

NEWEST_KEPT = 2  # under `auto`: one to resume from, and one to fall back to
_NAMED_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Retention:
    keep: int | Literal["auto", "all"] = "auto"
    pins: Collection[int] = ()
    own_limit: int | None = None  # the script's rule for its own saves, where a hook applies that in its place

    def surplus(self, present: Sequence[Found], below: float = math.inf) -> dict[Found, str]:
        """Those to delete, each with the reason. `present` is newest first.

        One that is not whole, or not `below` that update, neither counts nor goes. Nor does the newest that counts.
        """
        if self.keep == "all":
            return {}
        whole = [found for found in present if not find_problems(found.path, found.update, quick=True)]
        seals = {found: read_seal(found.path) for found in whole if found.update < below}
        count = NEWEST_KEPT if self.keep == "auto" else self.keep
        newest = sorted({found.update for found in seals})[-count:]
        if self.keep == "auto":
            why = f"trainonce had asked for it, and {count} newer ones are valid"
            doomed = {found: why for found, seal in seals.items() if seal.asked and found.update not in newest}
        else:
            doomed = {found: f"checkpoints.keep is {count}" for found in seals if found.update not in newest}
        own = [found for found, seal in seals.items() if not seal.asked]
        limit = self.own_limit if self.keep == "auto" else None
        if not (doomed or (limit and own[limit:])):
            return {}
        best = set(_marked_best([*seals], witnesses={whole[0], next(iter(seals))}))
        if limit:  # as in the Trainer, the best takes one of the places, though never that of the newest
            ranked = [own[0], *sorted(own[1:], key=lambda found: found not in best)] if own else []
            doomed |= dict.fromkeys(ranked[limit:], f"the script's save_total_limit is {limit}")
        return {
            found: why
            for found, why in doomed.items()
            if not (found in best or found.update in self.pins or seals[found].pinned)
        }


def _marked_best(candidates: Sequence[Found], witnesses: Collection[Found]) -> Iterator[Found]:
    """Scripts mark their best by its name, by a link beside or above it, or in their later checkpoints."""
    folders = {folder for found in candidates for folder in found.path.parents[: len(PurePath(found.name).parts)]}
    linked = {os.path.realpath(path) for folder in folders for path in folder.iterdir() if path.is_symlink()}
    named = {PurePath(path).name for found in witnesses for path in _recorded_best(found.path)}
    for found in candidates:
        if found.path.name in named or os.path.realpath(found.path) in linked:
            yield found
    by_name = [found for found in candidates if _NAMED_BEST.search(found.name)]
    yield from by_name[:1]  # a script that saves whenever it improves leaves many, and the newest is its best


def _recorded_best(checkpoint: Path) -> list[str]:
    return hf.recorded_best(checkpoint) if checkpoint.is_dir() else loose_files.recorded_best(checkpoint)
