"""The other end of `attach()`: gives all ranks the same answers, and seals and publishes what they save.

The supervisor runs one for each allocation. Outside a managed job, rank 0 runs it.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from trainonce.channel import Channel, ChannelClosedError, Message
from trainonce.contract import WORLD_SIZE
from trainonce.errors import ContractError, TrainonceError
from trainonce.ledger import Ledger
from trainonce.pacing import Verdict
from trainonce.pattern import Found
from trainonce.roster import Roster
from trainonce.seal import measure, write_seal
from trainonce.storage import Storage


class Coordinator:
    def __init__(self, ledger: Ledger) -> None:
        self.roster = Roster()
        self._ledger = ledger
        self._checkpoints = ledger.checkpoints
        self._pacer = ledger.pacer
        self._begun = False
        self._closed = False
        self._lock = threading.Lock()
        self._saves: dict[int, Verdict] = {}

    def serve(self, channel: Channel) -> None:
        """Answer one rank until it goes."""
        operations: dict[str, Callable[..., Message | None]] = {
            "attach": self._attach,
            "declare": self._declare,
            "begin": self._begin,
            "report": lambda rank, update, metrics: self._ledger.report(update, metrics),
            "decide": self._decide,
            "stage": lambda rank, update: {"folder": str(self._checkpoints.stage(update))},
            "written": self._written,
            "synced": self._synced,
            "locate": lambda rank, folder: {"known": self._locate(folder) is not None, "pattern": self._pattern},
            "protect": self._protect,
            "conclude": self._conclude,
            "warn": lambda rank, message: self._ledger.warn(message),
            "refuse": lambda rank, reason: self._ledger.refuse(reason),
        }
        rank = None
        try:
            while True:
                request = channel.receive()
                try:
                    reply = operations[request.pop("do")](**request)
                except (TrainonceError, OSError) as error:
                    if isinstance(error, ContractError):
                        self._ledger.refusal = self._ledger.refusal or str(error)
                    channel.send_error(error)
                else:
                    rank = request["rank"]
                    channel.send(reply or {})
        except ChannelClosedError:
            pass
        finally:
            if rank is not None:
                self.roster.leave(rank)

    def request_stop(self, cause: str) -> None:
        with self._lock:
            self._pacer.request_stop(cause)

    def close_if_not_begun(self) -> bool:
        """If no update has been started there is nothing to save, and from now on none will be."""
        with self._lock:
            self._closed = not self._begun
            return self._closed

    @property
    def _pattern(self) -> str:
        return self._checkpoints.shape.pattern.text

    def _attach(self, rank: int, world_size: int, node: int, versions: dict[str, str]) -> Message:
        self._declare(rank, {WORLD_SIZE: world_size})
        self.roster.join(rank, world_size, node)
        self._ledger.note_versions(versions)
        choice = self._ledger.choice
        return {
            "checkpoint": choice.path and str(choice.path),
            "update": choice.update,
            "output": str(self._checkpoints.output),
        }

    def _declare(self, rank: int, terms: Message) -> None:
        with self._lock:
            self._ledger.contract.declare(terms)

    def _begin(self, rank: int, total: int | None, versions: dict[str, str]) -> Message:
        ledger = self._ledger
        ledger.wait_for_lease()
        ledger.note_versions(versions)
        with self._lock:
            if self._closed:
                raise TrainonceError("The allocation is stopping.")
            if not self._begun:
                self._begun = ledger.begun = True
                self._pacer.begin(total, time.monotonic())
                ledger.finished = self._pacer.last is not None and ledger.update >= self._pacer.last
                ledger.record("training", total=total, contract=ledger.contract.terms, hooked=True)
            return {"last": ledger.finished and ledger.update == ledger.choice.update}

    def _decide(self, rank: int, update: int, metrics: Message) -> Message:
        """The first rank to finish an update fixes the verdict on it, and the others get the same."""
        ledger = self._ledger
        if ledger.stopped:
            raise TrainonceError("The chunk is over. Let the SystemExit from its last save end the process.")
        ledger.wait_for_lease()
        self.roster.advance(rank, update)
        if rank == 0:
            ledger.report(update, metrics)
        with self._lock:
            if update > ledger.update:
                ledger.update = update
                verdict = self._pacer.after_update(update, time.monotonic())
                ledger.finished = verdict.last
                if verdict.save:
                    self._saves[update] = verdict
            return asdict(self._saves.get(update, Verdict()))

    def _conclude(self, rank: int) -> None:
        """The script is stopping by its own decision. That completes the arm, unless `until` asks for more."""
        if self._pacer.cadence.until is None:
            self._ledger.finish()

    def _protect(self, rank: int, updates: list[int]) -> None:
        self._ledger.protected = set(updates)

    def _locate(self, folder: str) -> Found | None:
        """The script may reach the output folder through a link."""
        output = self._checkpoints.output
        real, inside = Path(os.path.realpath(output)), Path(os.path.realpath(folder))
        return (
            self._checkpoints.shape.pattern.match(output, output / inside.relative_to(real))
            if real in inside.parents
            else None
        )

    def _written(self, rank: int, update: int) -> Message:
        """One rank of each node syncs and lists the files: another node's listing can be stale."""
        listers = self.roster.meet("written", update, rank, None, lambda _: self.roster.first_of_each_node())
        return {"list": rank in listers}

    def _synced(self, rank: int, update: int, files: list[str], seconds: float, in_place: str | None) -> Message:
        def finish(brought: list[tuple[list[str], float]]) -> Message:
            names, began = {name for listing, _ in brought for name in listing}, min(began for _, began in brought)
            if in_place:
                self._seal_in_place(in_place, names, began)
            else:
                self._publish(update, names, began)
            with self._lock:
                self._ledger.stopped = not self._ledger.finished and self._pacer.must_stop(time.monotonic())
            return {"exit": self._ledger.stopped}

        reply: Message = self.roster.meet("synced", update, rank, (files, time.monotonic() - seconds), finish)
        return reply

    def _publish(self, update: int, names: set[str], began: float) -> None:
        staged, found = self._checkpoints.stage(update), self._checkpoints.place(update)
        if update == self._ledger.sealed:  # saved twice, as by a script that saves again after its loop
            Storage().remove(staged)
            return
        if not names:
            raise TrainonceError(f"Nothing was written to the folder that run.saving() gave at update {update}.")
        seal = self._ledger.new_seal(update, measure(staged, names))
        write_seal(staged, seal)
        self._ledger.wait_for_lease()
        self._checkpoints.install(staged, found.path)
        self._ledger.saved(found, seal, self._time_save(began))

    def _seal_in_place(self, folder: str, names: set[str], began: float) -> None:
        found = self._locate(folder)
        if found is None:
            self._ledger.refuse(f"The script saved in {folder}, which is not {self._pattern} in the output folder.")
        files = measure(found.path, names)
        report = self._checkpoints.shape.examine(found, self.roster.size, quick=True)
        if report.status == "invalid":
            raise TrainonceError(f"{found.name} is not whole after its save: {'; '.join(report.problems)}.")
        seal = self._ledger.new_seal(found.update, files)
        self._ledger.wait_for_lease()
        self._checkpoints.seal_in_place(found.path, seal)
        self._ledger.saved(found, seal, self._time_save(began))

    def _time_save(self, began: float) -> float:
        with self._lock:
            self._pacer.after_save(began, now := time.monotonic())
        return now - began
