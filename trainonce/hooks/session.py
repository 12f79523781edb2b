"""All that an adapter knows of trainonce: one training loop that begins, makes updates, saves and finishes."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from trainonce.errors import DamagedRecordError
from trainonce.hooks.own_source import reader_of_the_world_size
from trainonce.link import connect, to_wire
from trainonce.protocol import Fitted as Fitted
from trainonce.protocol import Metrics, Verdict
from trainonce.rescaling import refusal
from trainonce.saving.background import BackgroundWriter
from trainonce.saving.kept import LIGHTNING_NAME as LIGHTNING_NAME
from trainonce.saving.seal import read_seal

_BAD_LOSSES = 5  # in a row; under fp16, or on a batch with no labels, one is no fault


class Losses:
    """One that is not finite stops the arm only when they keep coming."""

    def __init__(self) -> None:
        self._bad = 0

    def on_the_wire(self, metrics: Mapping[str, float | None]) -> Metrics:
        said = _on_the_wire(metrics)
        if (loss := metrics.get("loss")) is not None:
            self._bad = 0 if math.isfinite(loss) else self._bad + 1
            if 0 < self._bad < _BAD_LOSSES:
                said["skipped_loss"] = said.pop("loss")
        return said


class Session:
    """Every rank makes the same calls. Those that only rank 0 need make do nothing on the others."""

    def __init__(self, rank: int, world_size: int, *, any_world_size: bool = False) -> None:
        """An adapter that says `any_world_size` must `fit` its batch before it declares that."""
        self._link = link = connect(rank, world_size, any_world_size=any_world_size)
        self.rank, self.world_size = link.rank, link.world_size
        self.checkpoint = link.checkpoint  # verified; None at the start of an attempt
        self.resumed_from = link.resumed_from
        self.saved_by = link.saved_by or link.world_size  # so many ranks saved the checkpoint
        self.may_change = link.may_change  # the arm allows another number of ranks, so the batch needs to be `fit`
        self.written_for = self._ranks_before = link.written_for
        self.turns = link.turns  # the script's schedule takes the place of the checkpoint's
        self.output = link.output
        self.later = link.begun  # the arm's one loop has been run, so this one is part of the script's ending
        self.background = BackgroundWriter(self.warn)
        self._terms: dict[str, Any] = {}
        self._losses = Losses()
        self._in_background = False

    def begin(self, total: int | None, terms: dict[str, Any], block: int = 1) -> bool:
        """Return whether nothing is left to train. Saves and planned stops wait for the end of a `block` of updates.

        `terms` are those that only the running loop knows. Each rank may have its own, and rank 0's count.
        """
        if self.rank == 0:
            self._terms = terms
            self.declare(terms)
        return self._link.begin(total, block)

    def update(
        self, update: int, metrics: Mapping[str, float | None], *, saved: bool = False, planned: bool = False
    ) -> Verdict:
        """After each update. All ranks get the same verdict, and `save` binds them.

        `saved` says that the script has made a save of its own, which is not one of the arm's checkpoints.
        `planned` says that the rate may jump here, as it does between epochs.
        """
        self.background.check()
        return self._link.decide(update, self._losses.on_the_wire(metrics), saved=saved, planned=planned)

    def stage(self, update: int, *, background: bool) -> tuple[Path, bool]:
        """Before a save: a folder for it, and whether it may go through `background`. The last of a chunk may not."""
        self.background.begin(update)
        staged = self._link.stage(update, background=background)
        self._in_background = staged.background
        return Path(staged.folder), staged.background

    def save(self, update: int, folder: Path, began: float, *, asked: bool, in_place: bool = True) -> None:
        """Have what the framework has written sealed. Raises SystemExit if that ends the chunk.

        `began` is by the monotonic clock. `asked` says that the script would not have saved by itself.
        """
        commit = partial(self._link.commit, update, folder, asked=asked, in_place=in_place)
        if self._in_background:
            self._in_background, now = False, time.monotonic()
            self.background.start(partial(commit, now, stall=now - began))
        else:
            self.background.wait()
            commit(began)

    def finish(self) -> None:
        """The script stops short of its total by its own decision, as in early stopping. A save follows."""
        self.background.wait()
        self._link.conclude()

    def replan(self, total: int | None) -> None:
        """The loop ends elsewhere than it had said. For before the update that shows it."""
        self._link.replan(total)

    def declare(self, terms: dict[str, Any]) -> None:
        """What must not change between chunks. Raises ContractError if it has."""
        self._link.declare(terms)

    def fit(self, micro: int, accumulation: int, *, built_in: bool = False) -> Fitted:
        """What to train with in place of the script's settings, and to declare as `batch` and `accumulation`.

        The `built_in` trainer runs no script, and its ranks can take uneven shares.
        """
        reader = reader_of_the_world_size() if self.may_change and not built_in else None
        fitted = self._link.fit(micro, accumulation, reader, uneven=built_in)
        self._ranks_before = fitted.global_batch // (micro * accumulation)
        return fitted

    def compared(self, what: str, terms: dict[str, Any] | None = None) -> None:
        """Before `begin`, for the record of a change of the ranks: what was found to be the same.

        `terms` follow from the number of ranks, and are given as the checkpoint's would have them. They must be the
        sealed ones, and may then be declared otherwise.
        """
        if self.rank == 0:
            self._link.compared(what, terms or {})

    def refuse_change(self, why: str, way_on: str = "") -> NoReturn:
        """Refuse this number of ranks. Neither text ends in a full stop, and by default the way on is to go back."""
        before = self._ranks_before if self.saved_by == self.world_size else self.saved_by
        self.refuse(refusal(before, self.world_size, why, way_on))

    def report(self, update: int, metrics: Mapping[str, float | None]) -> None:
        """More numbers for an update that has ended, such as an evaluation's."""
        if self.rank == 0 and metrics and update > self.resumed_from:
            self._link.report(update, _on_the_wire(metrics))

    def start_over(self) -> None:
        """Before its first save the loop counts from update 1 again, and will `begin` anew."""
        self._link.start_over(list(self._terms))
        self._losses = Losses()

    def show_life(self) -> None:
        """After each update of a `later` loop, so that it is not taken for hung."""
        if self.rank == 0:
            self._link.later_update()

    def keep_own(self, limit: int | None) -> None:
        """The adapter has turned the framework's rotation off, and we apply it to the script's own saves."""
        self._link.rotate(limit)

    def would_miss(self, checkpoint: Path) -> Path | None:
        """Where checkpoints are looked for, if one at that path would not be found."""
        place = self._link.locate(os.path.abspath(checkpoint))
        return None if place.known else self.output / place.pattern

    def sealed_term(self, name: str) -> Any:
        """What the checkpoint's contract has, if anything."""
        with suppress(DamagedRecordError, OSError):
            return read_seal(self.checkpoint).contract.get(name) if self.checkpoint else None
        return None

    def was_asked_for(self, checkpoint: Path) -> bool:
        """Of an earlier job's checkpoint: whether the script would not have saved it by itself."""
        with suppress(DamagedRecordError):
            return read_seal(checkpoint).asked
        return False

    def warn(self, message: str) -> None:
        if self.rank == 0:
            print(f"trainonce: WARNING: {message}", file=sys.stderr)
            self._link.warn(message)

    def remark(self, message: str) -> None:
        if self.rank == 0:
            self._link.warn(message, warning=False)

    def refuse(self, reason: str) -> NoReturn:
        """Fail the arm at once, for a cause that another job would meet too."""
        self.background.wait()
        self._link.refuse(reason)


def _on_the_wire(metrics: Mapping[str, float | None]) -> Metrics:
    return {name: None if value is None else to_wire(value) for name, value in metrics.items()}
