"""Which checkpoints may be deleted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from trainonce.saving.pattern import Found
from trainonce.saving.seal import Seal

NEWEST_KEPT = 2  # under `auto`: one to resume from, and one to fall back to


@dataclass(frozen=True)
class Retention:
    keep: int | Literal["auto", "all"] = "auto"
    pins: Collection[int] = ()
    own_limit: int | None = None  # the script's rule for its own saves, where a hook applies that in its place
    newest: int = NEWEST_KEPT

    def surplus(self, seals: Mapping[Found, Seal], marked_best: Callable[[], Collection[Found]]) -> dict[Found, str]:
        """Those to delete, each with the reason. `seals` is newest first, and the newest never goes."""
        if self.keep == "all":
            return {}
        count = self.newest if self.keep == "auto" else self.keep
        newest = sorted({found.update for found in seals})[-count:]
        if self.keep == "auto":
            ours = (found for found, seal in seals.items() if seal.asked and found.update not in newest)
            why = {False: "trainonce had asked for it", True: "it was trainonce's copy of a save"}
            newer = f"{count} newer ones are" if count > 1 else "the last one is"
            doomed = {found: f"{why[found.kept]}, and {newer} valid" for found in ours}
        else:
            doomed = {found: f"checkpoints.keep is {count}" for found in seals if found.update not in newest}
        own = [found for found, seal in seals.items() if not seal.asked]
        limit = self.own_limit if self.keep == "auto" else None
        if not (doomed or (limit and own[limit:])):
            return {}
        best = marked_best()
        if limit:  # as in the Trainer, the best takes one of the places, though never that of the newest
            ranked = [own[0], *sorted(own[1:], key=lambda found: found not in best)] if own else []
            doomed |= dict.fromkeys(ranked[limit:], f"the script's save_total_limit is {limit}")
        return {
            found: why
            for found, why in doomed.items()
            if not (found in best or found.update in self.pins or seals[found].pinned)
        }
