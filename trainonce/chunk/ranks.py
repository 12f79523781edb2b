"""The other end of `attach()`: gives all ranks the same answers, and seals and publishes what they save."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.clock import awake
from trainonce.chunk.ledger import Ledger
from trainonce.chunk.pacing import Verdict
from trainonce.contract import WORLD_SIZE
from trainonce.errors import ContractError, TrainonceError
from trainonce.protocol import Channel, ChannelClosedError, Message
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Files, Seal, measure, write_seal
from trainonce.storage import Storage


@dataclass
class Member:
    node: int
    update: int = 0
    present: bool = True
    in_flight: int | None = None  # the update that it is saving while it goes on


@dataclass
class _Meeting:
    brought: dict[int, Any] = field(default_factory=dict)
    over: bool = False
    result: Any = None
    error: Exception | None = None


class Roster:
    def __init__(self) -> None:
        self.size = 0
        self.first_gone: int | None = None
        self._members: dict[int, Member] = {}
        self._meetings: dict[tuple[str, int], _Meeting] = {}
        self._changed = threading.Condition()

    def join(self, rank: int, size: int, node: int) -> None:
        with self._changed:
            known = self._members.get(rank)
            if known is not None and known.present:
                raise TrainonceError(
                    f"Two processes attached as rank {rank}. Give each its own RANK and WORLD_SIZE, as torchrun "
                    "does, or pass rank= and world_size= to attach()."
                )
            if known is not None and known.update:
                raise TrainonceError(
                    f"Rank {rank} was started again within one allocation, and would repeat updates. "
                    "Turn off the launcher's own restarts (torchrun --max-restarts=0)."
                )
            self.size = size
            self._members[rank] = Member(node)
            self.first_gone = None if self.first_gone == rank else self.first_gone

    def leave(self, rank: int) -> None:
        with self._changed:
            self._members[rank].present = False
            self.first_gone = rank if self.first_gone is None else self.first_gone
            self._changed.notify_all()

    def advance(self, rank: int, update: int) -> None:
        with self._changed:
            self._members[rank].update = update
            self._changed.notify_all()

    def note_flight(self, rank: int, update: int) -> None:
        self._members[rank].in_flight = update

    def node_of(self, rank: int) -> int:
        return self._members[rank].node

    def update_of(self, rank: int) -> int:
        return self._members[rank].update

    def straggler(self) -> int | None:
        """The one rank that the others are waiting for, if one stands out."""
        with self._changed:
            places = {
                rank: (member.update, any(rank in meeting.brought for meeting in self._meetings.values()))
                for rank, member in self._members.items()
            }
        behind = [rank for rank, place in places.items() if place == min(places.values())]
        return behind[0] if len(behind) == 1 else None

    def first_of_each_node(self) -> list[int]:
        with self._changed:
            return list({self._members[rank].node: rank for rank in sorted(self._members, reverse=True)}.values())

    def wait_until_alone(self, rank: int, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: not any(member.present for other, member in self._members.items() if other != rank), timeout
            )

    def meet(self, name: str, update: int, rank: int, brings: Any, act: Callable[[list[Any]], Any]) -> Any:
        """Wait for all ranks. The last to come runs `act` on what they brought, and all get its result."""
        with self._changed:
            meeting = self._meetings.setdefault((name, update), _Meeting())
            meeting.brought[rank] = brings
            last = len(meeting.brought) == self.size
            if last:
                del self._meetings[name, update]
            while not last and not meeting.over:
                self._check_absent(meeting, update)
                self._changed.wait()
        if last:
            try:
                meeting.result = act(list(meeting.brought.values()))
            except Exception as error:
                meeting.error = error
            with self._changed:
                meeting.over = True
                self._changed.notify_all()
        if meeting.error is not None:
            raise meeting.error
        return meeting.result

    def _check_absent(self, meeting: _Meeting, update: int) -> None:
        for rank, member in self._members.items():
            if rank in meeting.brought:
                continue
            if not member.present:
                raise TrainonceError(f"Rank {rank} ended before it had saved update {update}.")
            if member.update > update != member.in_flight:
                raise TrainonceError(
                    f"Rank {rank} went on without saving update {update}. Every rank must enter "
                    "`with run.saving()`, even one that writes nothing."
                )


_GO_ON = Verdict()


class _Part(NamedTuple):
    """Of a save: one rank's, or all together."""

    names: set[str]
    known: Files
    began: float
    stall: float | None  # how long training waited, if it went on meanwhile
    asked: bool  # the script would not have saved by itself


class Coordinator:
    def __init__(self, ledger: Ledger, cleared: Callable[[], bool] = lambda: True) -> None:
        """`cleared` waits until the checkpoint has been verified, and says whether training may go on from it."""
        self._cleared = cleared
        self.roster = Roster()
        self._ledger = ledger
        self._checkpoints = ledger.checkpoints
        self._pacer = ledger.pacer
        self._begun = False
        self._in_loop: set[int] = set()  # the ranks that have reached their training loop
        self._closed = False
        self._lock = threading.Lock()
        self._saves: dict[int, Verdict] = {}
        self._staged = 0, False  # the newest update to be saved, and whether in the background

    def serve(self, channel: Channel) -> None:
        """Answer one rank until it goes."""
        operations: dict[str, Callable[..., Message | None]] = {
            "attach": self._attach,
            "declare": self._declare,
            "begin": self._begin,
            "report": lambda rank, update, metrics: self._ledger.report(update, metrics),
            "decide": self._decide,
            "stage": self._stage,
            "written": self._written,
            "synced": self._synced,
            "locate": lambda rank, folder: {"known": self._locate(folder) is not None, "pattern": self._pattern},
            "rotate": self._rotate,
            "conclude": self._conclude,
            "start_over": self._start_over,
            "later_update": self._later_update,
            "randomness": lambda **fields: self._ledger.record("randomness", **fields),
            "warn": lambda rank, message: self._ledger.warn(message),
            "refuse": lambda rank, reason: self._ledger.refuse(reason),
        }
        rank = None
        try:
            while True:
                request = channel.receive()
                try:
                    reply = operations[operation := request.pop("do")](**request)
                except (TrainonceError, OSError) as error:
                    if isinstance(error, ContractError):
                        self._ledger.refusal = self._ledger.refusal or str(error)
                    channel.send_error(error)
                else:
                    if operation == "attach" and reply and not reply["later"]:  # a save may have a channel of its own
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
        if not self._cleared():
            raise TrainonceError("This launch was called off before it trained. `trainonce events` says why.")
        ledger = self._ledger
        # A process that the command starts after the training has ended is no rank of it.
        later = ledger.over and (rank in self._in_loop or 0 < self.roster.size <= rank)
        if not later:
            self._declare(rank, {WORLD_SIZE: world_size})
            self.roster.join(rank, world_size, node)
            ledger.note_versions(versions)
        found = ledger.newest if later else ledger.choice.found
        return {
            "checkpoint": found and str(found.path),
            "update": found.update if found else 0,
            "output": str(self._checkpoints.output),
            "later": later,
        }

    def _declare(self, rank: int, terms: Message) -> None:
        with self._lock:
            self._ledger.contract.declare(terms)

    def _begin(self, rank: int, total: int | None, block: int, versions: dict[str, str]) -> Message:
        ledger = self._ledger
        ledger.wait_for_lease()
        ledger.note_versions(versions)
        with self._lock:
            if self._closed:
                raise TrainonceError("The allocation is stopping.")
            self._in_loop.add(rank)
            if not self._begun:
                self._begun = True
                self._pacer.begin(total, awake(), block)
                ledger.begin()
                ledger.record("training", total=total, contract=ledger.contract.terms, hooked=True)
            return {"last": ledger.over and ledger.update == ledger.choice.update}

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
                verdict = self._pacer.after_update(update, awake())
                ledger.finished = verdict.last
                if verdict.save:
                    self._saves[update] = verdict
            return vars(self._saves.get(update, _GO_ON))

    def _stage(self, rank: int, update: int, background: bool) -> Message:
        """The first rank to ask decides for all. A save that ends the chunk has no training to hide behind."""
        with self._lock:
            if self._staged[0] != update:
                goes_on = background and not (self._ledger.over or self._pacer.must_stop(awake()))
                self._staged = update, goes_on
                self._pacer.before_save(awake())
            if self._staged[1]:
                self.roster.note_flight(rank, update)
            background = background and self._staged[1]
        return {"folder": str(self._checkpoints.stage(update)), "background": background}

    def _conclude(self, rank: int) -> None:
        self._ledger.wait_for_lease()
        self._ledger.conclude()

    def _start_over(self, rank: int, terms: list[str]) -> None:
        """Before their first save, all ranks go back to update 1, and will declare these terms anew."""

        def forget(_: list[None]) -> None:
            with self._lock:
                self._begun = False
                self._saves.clear()
                self._ledger.contract.withdraw(terms)
                self._ledger.start_over()

        self.roster.meet("start_over", self.roster.update_of(rank), rank, None, forget)
        self.roster.advance(rank, 0)

    def _later_update(self, rank: int) -> None:
        self._ledger.later_updates += 1

    def _rotate(self, rank: int, limit: int | None) -> None:
        """Keep only so many of the script's own saves, as it would have."""
        self._ledger.own_limit = limit

    def _locate(self, folder: str) -> Found | None:
        """The script may reach the output folder through a link."""
        output = self._checkpoints.output
        real, inside = Path(os.path.realpath(output)), Path(os.path.realpath(folder))
        return (
            self._checkpoints.shape.pattern.match(output, output / inside.relative_to(real))
            if real in inside.parents
            else None
        )

    def _written(self, rank: int, update: int, gpu_memory: int) -> Message:
        """One rank of each node syncs and lists the files: another node's listing can be stale."""
        with self._lock:
            self._ledger.peak_gpu_memory = max(self._ledger.peak_gpu_memory, gpu_memory)
        listers = self.roster.meet("written", update, rank, None, lambda _: self.roster.first_of_each_node())
        return {"list": rank in listers}

    def _synced(
        self,
        rank: int,
        update: int,
        files: list[str],
        known: Files,
        seconds: float,
        stall: float | None,
        in_place: str | None,
        asked: bool,
    ) -> Message:
        def finish(parts: list[_Part]) -> Message:
            stalls = [part.stall for part in parts if part.stall is not None]
            names, hashed = (
                {name for part in parts for name in part.names},
                Counter(name for part in parts for name in part.known),
            )
            once = {name: file for part in parts for name, file in part.known.items() if hashed[name] == 1}
            began, all_asked = min(part.began for part in parts), all(part.asked for part in parts)
            whole = _Part(names, once, began, max(stalls, default=None), all_asked)
            self._ledger.wait_for_logs()
            if in_place:
                self._seal_in_place(in_place, whole)
            else:
                self._publish(update, whole)
            with self._lock:  # a later update is under way beside a save in the background, so that one stops nothing
                self._ledger.stopped |= not (stalls or self._ledger.over) and self._pacer.must_stop(awake())
                return {"exit": self._ledger.stopped and not stalls}

        mine = _Part(set(files), known, awake() - seconds, stall, asked)
        reply: Message = self.roster.meet("synced", update, rank, mine, finish)
        return reply

    def _publish(self, update: int, save: _Part) -> None:
        staged, found = self._checkpoints.stage(update), self._checkpoints.place(update)
        if update == self._ledger.sealed:  # saved twice, as by a script that saves again after its loop
            Storage().remove(staged)
            return
        if not save.names:
            raise TrainonceError(f"Nothing was written to the folder that run.saving() gave at update {update}.")
        seal = self._ledger.new_seal(update, measure(staged, save.names, save.known), asked=save.asked)
        write_seal(staged, seal)
        self._ledger.wait_for_lease()
        self._checkpoints.install(staged, found.path)
        self._note_saved(found, seal, save)

    def _seal_in_place(self, folder: str, save: _Part) -> None:
        found = self._locate(folder)
        if found is None:
            self._ledger.refuse(
                f"The script saved in {folder}, which is not {self._pattern} in the output folder. "
                "Set checkpoints.path."
            )
        files = measure(found.path, save.names)
        report = self._checkpoints.shape.examine(found, self.roster.size, quick=True)
        if report.status == "invalid":
            raise TrainonceError(f"{found.name} is not whole after its save: {'; '.join(report.problems)}.")
        seal = self._ledger.new_seal(found.update, files, asked=save.asked)
        self._ledger.wait_for_lease()
        self._checkpoints.seal_in_place(found.path, seal)
        self._note_saved(found, seal, save)

    def _note_saved(self, found: Found, seal: Seal, save: _Part) -> None:
        with self._lock:
            self._pacer.after_save(save.began, now := awake(), save.stall)
        self._ledger.saved(found, seal, now - save.began, save.stall)
