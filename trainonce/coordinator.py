"""The other end of `attach()`: gives all ranks the same answers, and seals and publishes what they save.

The supervisor runs one for each allocation. Outside a managed job, rank 0 runs it.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, Protocol

from trainonce.channel import Channel, ChannelClosedError, Message
from trainonce.checkpoints import Checkpoints, Choice
from trainonce.contract import WORLD_SIZE, Contract
from trainonce.errors import ContractError, TrainonceError
from trainonce.pacing import Pacer, Verdict
from trainonce.roster import Roster
from trainonce.seal import write_seal
from trainonce.storage import Storage


class Recorder(Protocol):
    def __call__(self, kind: str, message: str | None = None, **fields: Any) -> None: ...


class Coordinator:
    def __init__(
        self,
        checkpoints: Checkpoints,
        choice: Choice,
        contract: Contract,
        pacer: Pacer,
        record: Recorder,
        wait_for_lease: Callable[[], None],
    ) -> None:
        self.roster = Roster()
        self.pacer = pacer
        self.contract = contract
        self.begun = False
        self.update = choice.update
        self.sealed = choice.seal.update if choice.seal else None
        self.finished = False  # the last update has been reached
        self.stopped = False  # the ranks were told that the chunk is over
        self.refusal: str | None = None
        self._closed = False
        self._reports_loss = False
        self._prune_due = choice.seal is not None
        self._checkpoints = checkpoints
        self._choice = choice
        self._record = record
        self._wait_for_lease = wait_for_lease
        self._lock = threading.Lock()
        self._saves: dict[int, Verdict] = {}
        self._save_began: dict[int, float] = {}
        self._cleaner = ThreadPoolExecutor(1)

    def serve(self, channel: Channel) -> None:
        """Answer one rank until it goes."""
        operations: dict[str, Callable[..., Message]] = {
            "attach": self._attach,
            "declare": self._declare,
            "begin": self._begin,
            "report": self._report,
            "decide": self._decide,
            "stage": self._stage,
            "written": self._written,
            "synced": self._synced,
        }
        rank = None
        try:
            while True:
                request = channel.receive()
                try:
                    reply = operations[request.pop("do")](**request)
                except (TrainonceError, OSError) as error:
                    if isinstance(error, ContractError):
                        self.refusal = self.refusal or str(error)
                    channel.send_error(error)
                else:
                    rank = request["rank"]
                    channel.send(reply)
        except ChannelClosedError:
            pass
        finally:
            if rank is not None:
                self.roster.leave(rank)

    def request_stop(self, cause: str) -> None:
        with self._lock:
            self.pacer.request_stop(cause)

    def close_if_not_begun(self) -> bool:
        """If no update has been started there is nothing to save, and from now on none will be."""
        with self._lock:
            self._closed = not self.begun
            return self._closed

    def clear_leftovers(self) -> None:
        for folder in self._checkpoints.leftovers():
            self._cleaner.submit(Storage().remove, folder)

    def close(self) -> None:
        self._cleaner.shutdown()

    def _attach(self, rank: int, world_size: int, node: int) -> Message:
        self._declare(rank, {WORLD_SIZE: world_size})
        self.roster.join(rank, world_size, node)
        folder = self._choice.folder
        return {
            "checkpoint": str(folder) if folder else None,
            "update": self._choice.update,
            "output": str(self._checkpoints.output),
        }

    def _declare(self, rank: int, terms: Message) -> Message:
        with self._lock:
            self.contract.declare(terms)
        return {}

    def _begin(self, rank: int, total: int | None) -> Message:
        self._wait_for_lease()
        with self._lock:
            if self._closed:
                raise TrainonceError("The allocation is stopping.")
            if not self.begun:
                self.begun = True
                self.pacer.begin(total, time.monotonic())
                last = self.pacer.last
                self.finished = last is not None and self.update >= last
                self._record("training", total=total, contract=self.contract.terms)
            return {"last": self.finished and self.update == self._choice.update}

    def _report(self, rank: int, update: int, metrics: Message) -> Message:
        self._record("update", update=update, metrics=metrics)
        loss = metrics.get("loss")
        if isinstance(loss, str):  # as NaN and the infinities travel
            raise ContractError(self._describe_bad_loss(update, loss))
        self._reports_loss |= loss is not None
        # A script may report after it saves, so only a whole update without a loss shows that it reports none.
        if loss is not None or (not self._reports_loss and update > self._choice.update + 1):
            self._prune(below=update)
        return {}

    def _describe_bad_loss(self, update: int, loss: str) -> str:
        what = f"The loss at update {update} is {loss}."
        if self.sealed is None:
            return f"{what} Nothing is saved."
        if self.sealed < update - 1:
            return f"{what} Update {self.sealed} is saved."
        newest = self._checkpoints.path(self.sealed)
        return f"{what} {newest} may hold the fault already: rename it, and a resume will use the one before."

    def _decide(self, rank: int, update: int, metrics: Message) -> Message:
        """The first rank to finish an update fixes the verdict on it, and the others get the same."""
        if self.stopped:
            raise TrainonceError("The chunk is over. Let the SystemExit from run.saving() end the process.")
        self._wait_for_lease()
        self.roster.advance(rank, update)
        if rank == 0:
            self._report(rank, update, metrics)
        with self._lock:
            if update > self.update:
                self.update = update
                verdict = self.pacer.after_update(update, time.monotonic())
                self.finished = verdict.last
                if verdict.save:
                    self._saves[update] = verdict
            return asdict(self._saves.get(update, Verdict()))

    def _stage(self, rank: int, update: int) -> Message:
        self._save_began.setdefault(update, time.monotonic())
        return {"folder": str(self._checkpoints.stage(update))}

    def _written(self, rank: int, update: int) -> Message:
        """One rank of each node syncs and lists the files: another node's listing can be stale."""
        listers = self.roster.meet("written", update, rank, None, lambda _: self.roster.first_of_each_node())
        return {"list": rank in listers}

    def _synced(self, rank: int, update: int, files: list[str]) -> Message:
        def finish(listings: list[list[str]]) -> Message:
            self._publish(update, {name for listing in listings for name in listing})
            with self._lock:
                self.stopped = not self.finished and self.pacer.must_stop(time.monotonic())
            return {"exit": self.stopped}

        reply: Message = self.roster.meet("synced", update, rank, files, finish)
        return reply

    def _publish(self, update: int, files: set[str]) -> None:
        staged, began = self._checkpoints.stage(update), self._save_began.pop(update)
        if update == self.sealed:  # saved twice, as by a script that saves again after its loop
            Storage().remove(staged)
            return
        if not files:
            raise TrainonceError(f"Nothing was written to the folder that run.saving() gave at update {update}.")
        seal = write_seal(staged, files, update, self.contract.terms, pinned=self.finished)
        self._wait_for_lease()
        folder = self._checkpoints.publish(update)
        self.sealed = update
        now = time.monotonic()
        with self._lock:
            self.pacer.after_save(began, now)
        self._record(
            "saved",
            f"Saved update {update} in {now - began:.1f} s.",
            update=update,
            path=str(folder),
            size=seal.size,
            seconds=round(now - began, 3),
        )
        self._prune_due = True
        if self.finished:
            self._prune(below=update + 1)

    def _prune(self, below: int) -> None:
        """A checkpoint counts only once a later update's loss has shown that its weights are any good."""
        cadence = self.pacer.cadence
        if self._prune_due and cadence.keep is not None:
            self._prune_due = below <= (self.sealed or 0)
            for pruned, doomed in self._checkpoints.prune(cadence.keep, cadence.pins, below).items():
                self._record("pruned", update=pruned)
                self._cleaner.submit(Storage().remove, doomed)
