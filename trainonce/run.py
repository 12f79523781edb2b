"""`attach()` and its calls: what a training script uses."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from trainonce.errors import TrainonceError
from trainonce.link import Link, connect, to_wire
from trainonce.protocol import Metrics, Verdict
from trainonce.saving.writing import Buffers, Dump, Flight, Save

_SECOND_LOOP = (
    "run.updates() was called twice in one job, by one process or by two in turn, and an arm has one training loop. "
    "Use one loop for all epochs and stages, or give the later stage an arm of its own. "
    "Then submit with `--accept REASON`, which goes on from the checkpoint."
)


class Run:
    """One rank's view of the run.

    Attributes:
        checkpoint: The verified folder to resume from, or None at the start of an attempt.
        update: The update in progress; before the loop, the update of `checkpoint` (0 without one).
        branched: Whether `checkpoint` was trained with other settings, as at a branch's origin or after a rollback
            that changed some. A script that loads its schedule from the checkpoint must then keep its own instead.
        output: The folder that holds the checkpoints, and whatever else the script wants to keep.
        rank, world_size: This process's place among the ranks.
        checkpoint_world_size: How many ranks saved `checkpoint`, or None without one.
        written_for: The number of ranks at which the script's batch settings come to the arm's global batch.
    """

    def __init__(self, link: Link) -> None:
        self.rank = link.rank
        self.world_size = link.world_size
        self.checkpoint = link.checkpoint
        self.checkpoint_world_size = link.saved_by
        self.written_for = link.written_for
        self.update = link.resumed_from
        self.branched = link.turns
        self.output = link.output
        self._link = link
        self._later = link.begun  # it was started after the training, whose contract is not its to add to
        self._flight, self._buffers = Flight(), Buffers()
        self._save: Save | None = None
        self._metrics: Metrics = {}
        self._told_to_save: int | None = None  # the last update at which should_save() said so
        self._verdict: Verdict | None = Verdict()

    def declare(self, **terms: Any) -> None:
        """Name what must not change between chunks, such as the batch size. Raises ContractError if it has."""
        try:
            terms = json.loads(json.dumps(terms, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise TrainonceError(f"run.declare() takes values that JSON can hold: {error}.") from None
        if not self._later:
            self._link.declare(terms)

    def refuse(self, reason: str) -> NoReturn:
        """Fail the arm at once, for a cause that another job would meet too. Raises ContractError."""
        self._link.refuse(reason)

    def warn(self, message: str) -> None:
        """Record a warning among the arm's events, once however many ranks give it."""
        self._link.warn(message)

    def updates(self, total: int | None = None) -> Iterator[int]:
        """Count from the update after the checkpoint to the arm's `until` or `total`, whichever is less."""
        if self._link.begun:
            self.refuse(_SECOND_LOOP)
        last = self._link.begin(None if total is None else int(total))
        while not last:
            self.update += 1
            self._verdict = None
            yield self.update
            last = self._decide().last
        self._flight.wait()

    def report(self, update: int, **metrics: Any) -> None:
        """Record numbers for an update. Rank 0's are kept."""
        if not 1 <= update <= self.update:
            raise TrainonceError(
                f"run.report() got update {update} during update {self.update}. "
                "Pass the number that run.updates() gave; updates count from 1."
            )
        if self.rank != 0:
            if isinstance(loss := _number("loss", metrics.get("loss")), str):  # not finite, which stops the arm
                self._link.report(int(update), {"loss": loss})
            return
        numbers = {name: _number(name, value) for name, value in metrics.items()}
        if update == self.update and self._verdict is None:
            self._metrics.update(numbers)
        else:
            self._link.report(int(update), numbers)

    def should_save(self) -> bool:
        """Whether to save the update that has just ended. The answer is the same on every rank."""
        if self._decide().save:
            self._told_to_save = self.update
        return self._told_to_save == self.update

    def conclude(self) -> None:
        """End the training with the current update, as early stopping does. Every rank must call it.

        `should_save()` is then true and the loop ends. The checkpoint records it, so no later job trains on.
        """
        self._decide()
        self._flight.wait()
        self._link.conclude()
        self._verdict = Verdict(save=True, last=True)

    @contextmanager
    def saving(self, *, background: bool = False) -> Iterator[Path]:
        """Give a folder to save into, then seal and publish it. Every rank must enter, with the same `background`.

        With `background`, what goes through `write()` is only copied here, and is written, sealed and published
        while training goes on. If the chunk is over, the save is finished here, and the process exits by SystemExit(0).
        """
        self._decide()
        began, update, asked = time.monotonic(), self.update, self._told_to_save == self.update
        self._flight.wait()
        reply = self._link.stage(update, background=background)
        folder = Path(reply.folder)
        folder.mkdir(parents=True, exist_ok=True)
        if reply.background:
            self._buffers.recycle()
        self._save = save = Save(folder, self._buffers if reply.background else None)
        try:
            yield folder
        finally:
            self._save = None
        if save.why_at_once:
            self.warn(f"{save.why_at_once}, so training waits for saves.")
        if not reply.background:
            self._link.commit(update, folder, began, asked=asked, known=save.files)
            return
        stall, started = time.monotonic() - began, time.monotonic()

        def finish() -> None:
            save.flush()
            self._link.commit(update, folder, started, asked=asked, known=save.files, stall=stall)

        self._flight.start(finish)

    def write(self, path: str | os.PathLike[str], state: Any, dump: Dump | None = None) -> None:
        """Inside `saving()`: like `torch.save(state, path)`, but hashed as it is written, and able to wait.

        Args:
            path: Inside the folder, or relative to it.
            dump: What writes the state to a binary file, such as `pickle.dump`. By default `torch.save`.
        """
        if self._save is None:
            raise TrainonceError("run.write() belongs inside `with run.saving()`.")
        self._save.write(self._save.folder / path, state, dump or importlib.import_module("torch").save)

    def _decide(self) -> Verdict:
        if self._verdict is None:
            self._flight.check()
            self._verdict = self._link.decide(self.update, self._metrics)
            self._metrics = {}
        return self._verdict


_attached: Run | None = None


def attach(
    *,
    output: str | os.PathLike[str] = "trainonce-output",
    every: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    any_world_size: bool = False,
) -> Run:
    """Join the run that this process belongs to. A second call returns the same object.

    Args:
        output, every: Outside a managed job, where to save and at what cadence. Inside one, the
            campaign file decides both.
        rank, world_size: For launchers that neither set RANK and WORLD_SIZE nor have started
            torch.distributed yet.
        any_world_size: A promise that the script trains on the same samples in each update with any number of ranks,
            and can load a checkpoint that another number has saved.
    """
    global _attached
    if _attached is None:
        found_rank, found_size = _place()
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
        _attached = Run(connect(rank, world_size, Path(output), every, any_world_size=any_world_size))
    return _attached


def _place() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank, size in (("RANK", "WORLD_SIZE"), ("TRAINONCE_NODE_RANK", "TRAINONCE_NODES")):
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def _number(name: str, value: Any) -> float | int | str | None:
    if value is None or isinstance(value, int):
        return value
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TrainonceError(f"run.report() takes single numbers, and {name} is {value!r}.") from None
    return to_wire(number)
