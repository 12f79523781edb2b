"""The part of a chunk's state for a script that attaches: all ranks get the same answers, and stop at one update."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from trainonce.chunk.account import Account
from trainonce.chunk.events import Answer, Asker, Discard, LookUp, Measure, PendingSave
from trainonce.entries import RandomnessEntry, Remark
from trainonce.errors import ContractError, TrainonceError
from trainonce.protocol import (
    Attach,
    Attached,
    Begin,
    Committed,
    Compared,
    Conclude,
    Decide,
    Declare,
    FilesSynced,
    FilesWritten,
    Fit,
    LaterUpdate,
    Lister,
    Locate,
    RankCall,
    Refuse,
    Replan,
    Reply,
    ReportMetrics,
    ReportRandomness,
    Rotate,
    Staged,
    StageSave,
    StartOver,
    Verdict,
    Warn,
)
from trainonce.rescaling import Rescaling

_GO_ON = Verdict()


@dataclass
class _Rank:
    node: int
    caller: Asker | None  # None once it has gone
    update: int = 0
    in_flight: int | None = None  # the update that it is saving while it goes on


@dataclass
class _Barrier:
    came: set[int] = field(default_factory=set)
    waiting: dict[int, Asker] = field(default_factory=dict)
    parts: list[tuple[FilesSynced, float]] = field(default_factory=list)  # with the time at which each began


class HookedScript:
    def __init__(
        self, account: Account, rescaling: Rescaling, output: Path, staging: Path, *, overruled: bool, turns: bool
    ) -> None:
        self.size = 0  # of the world; 0 until a rank has attached
        self.first_gone: int | None = None
        self.later_updates = 0
        self.peak_gpu_memory = 0
        self.hashing: set[int] = set()  # the updates whose saves are being measured
        self._account = account
        self._rescaling = rescaling
        self._pacer = account.pacer
        self._emit = account.emit
        self._output = output
        self._staging = staging
        self._overruled = overruled
        self._turns = turns
        self._ranks: dict[int, _Rank] = {}
        self._barriers: dict[tuple[type, int], _Barrier] = {}
        self._in_loop: set[int] = set()  # the ranks that have reached their training loop
        self._training = False
        self._saves: dict[int, Verdict] = {}
        self._staged = 0, False  # the newest update to be saved, and whether in the background

    def must_kill(self, *, wanted: bool) -> bool:
        """Ranks that train are told to save and leave. Before their first update there is nothing to save."""
        return wanted and not self._training

    def node_of(self, rank: int) -> int:
        return self._ranks[rank].node

    def straggler(self) -> int | None:
        """The one rank that the others are waiting for, if one stands out."""
        places = {
            number: (rank.update, any(number in barrier.came for barrier in self._barriers.values()))
            for number, rank in self._ranks.items()
        }
        behind = [number for number, place in places.items() if place == min(places.values())]
        return behind[0] if len(behind) == 1 else None

    @property
    def present(self) -> set[int]:
        return {number for number, rank in self._ranks.items() if rank.caller}

    def take(self, caller: Asker, call: RankCall, now: float) -> None:
        """Answer it, now or when the other ranks have come. An error that is raised is the answer."""
        account = self._account
        reply: Reply = None
        match call:
            case Decide():
                reply = self._decide(call, now)
            case ReportMetrics():
                account.report(call.update, call.metrics, now)
            case Attach():
                reply = self._attach(caller, call)
            case Fit():
                reply = self._rescaling.fit(call)
            case Compared():
                self._rescaling.note_compared(call.what, call.terms)
            case Declare():
                account.contract.declare(call.terms)
            case Begin():
                reply = self._begin(call, now)
            case StageSave():
                reply = self._stage(call, now)
            case FilesWritten():
                return self._written(caller, call)
            case FilesSynced():
                return self._synced(caller, call, now)
            case StartOver():
                return self._start_over(caller, call)
            case Locate():
                return self._emit(LookUp(caller, call.folder))
            case Rotate():
                account.own_limit = call.limit
            case Conclude():
                account.conclude()
            case Replan():
                account.replan(call.total)
            case LaterUpdate():
                self.later_updates += 1
            case ReportRandomness():
                account.write(RandomnessEntry(rank=call.rank, update=call.update, states=call.states))
            case Warn():
                account.warn(call.message, warning=call.warning)
            case Refuse():
                raise ContractError(call.reason)
        return self._emit(Answer(caller, reply))

    def hang_up(self, caller: Asker) -> None:
        """A save in the background has a connection of its own, whose end means nothing."""
        for number, rank in self._ranks.items():
            if rank.caller is caller:
                rank.caller = None
                self.first_gone = number if self.first_gone is None else self.first_gone
        self._fail_hopeless_barriers()

    def after_save(self, save: PendingSave, now: float) -> Committed:
        """A later update is under way beside a save in the background, so that one stops nothing."""
        waited, account = save.stall is None, self._account
        account.stopped |= waited and not account.over and self._pacer.must_stop(now)
        return Committed(exit=account.stopped and waited)

    def _attach(self, caller: Asker, call: Attach) -> Attached:
        account = self._account
        # A process that the command starts after the training has ended is no rank of it.
        later = account.over and (call.rank in self._in_loop or 0 < self.size <= call.rank)
        if not later:
            self._rescaling.attach(call.world_size, able=call.any_world_size)
            self._join(caller, call)
            account.note_versions(call.versions)
        found = account.newest if later else account.choice.found
        path, update = (str(found.path), found.update) if found else (None, 0)
        saved_by = self.size if found in account.sealed_here else self._rescaling.saved_by
        turns = self._turns and not later
        return Attached(path, update, str(self._output), later, turns, saved_by, self._rescaling.written_for)

    def _join(self, caller: Asker, call: Attach) -> None:
        known = self._ranks.get(call.rank)
        if known and known.caller:
            raise TrainonceError(
                f"Two processes attached as rank {call.rank}. Give each its own RANK and WORLD_SIZE, as torchrun "
                "does, or pass rank= and world_size= to attach()."
            )
        if known and known.update:
            raise TrainonceError(
                f"Rank {call.rank} was started again within one allocation, and would repeat updates. "
                "Turn off the launcher's own restarts (torchrun --max-restarts=0)."
            )
        self.size, self._ranks[call.rank] = call.world_size, _Rank(call.node, caller)
        self.first_gone = None if self.first_gone == call.rank else self.first_gone

    def _begin(self, call: Begin, now: float) -> Verdict:
        account = self._account
        account.note_versions(call.versions)
        self._in_loop.add(call.rank)
        if not self._training:
            self._training = True
            self._pacer.begin(call.total, now, call.block)
            account.resume(overruled=self._overruled)
            account.begin(hooked=True)
        last = account.over and account.update == account.choice.update
        if call.rank == 0 and not last and (change := self._rescaling.event()):
            account.write(Remark(kind="ranks", message=change))
        return Verdict(last=last)

    def _decide(self, call: Decide, now: float) -> Verdict:
        """The first rank to finish an update fixes the verdict on it, and the others get the same."""
        account = self._account
        if account.stopped:
            raise TrainonceError("The chunk is over. Let the SystemExit from its last save end the process.")
        self._rank(call.rank).update = call.update
        self._fail_hopeless_barriers()
        if call.rank == 0:
            account.report(call.update, call.metrics, now, planned=call.planned)
        if call.update > account.update:
            account.update = call.update
            verdict = self._pacer.after_update(call.update, now, rival=call.saved)
            account.finished = verdict.last
            if verdict.save:
                self._saves[call.update] = verdict
        return self._saves.get(call.update, _GO_ON)

    def _stage(self, call: StageSave, now: float) -> Staged:
        """The first rank to ask decides for all. A save that ends the chunk has no training to hide behind."""
        if self._staged[0] != call.update:
            self._staged = call.update, call.background and not (self._account.over or self._pacer.must_stop(now))
            self._pacer.before_save(now)
        if self._staged[1]:
            self._rank(call.rank).in_flight = call.update
        return Staged(str(self._folder_for(call.update)), call.background and self._staged[1])

    def _written(self, caller: Asker, call: FilesWritten) -> None:
        """One rank of each node syncs and lists the files: another node's listing can be stale."""
        self.peak_gpu_memory = max(self.peak_gpu_memory, call.gpu_memory)
        if barrier := self._meet(caller, call, call.update):
            listers = {self._ranks[number].node: number for number in sorted(self._ranks, reverse=True)}.values()
            for number, each in barrier.waiting.items():
                self._emit(Answer(each, Lister(number in listers)))

    def _synced(self, caller: Asker, call: FilesSynced, now: float) -> None:
        self._barriers.setdefault((FilesSynced, call.update), _Barrier()).parts.append((call, now - call.seconds))
        if not (barrier := self._meet(caller, call, call.update)):
            return
        parts = [part for part, _ in barrier.parts]
        hashed = Counter(name for part in parts for name in part.known)
        save = PendingSave(
            callers=list(barrier.waiting.values()),
            update=call.update,
            began=min(began for _, began in barrier.parts),
            names={name for part in parts for name in part.files},
            known={name: file for part in parts for name, file in part.known.items() if hashed[name] == 1},
            stall=max((part.stall for part in parts if part.stall is not None), default=None),
            asked=all(part.asked for part in parts),
            staged=None if call.in_place else self._folder_for(call.update),
            in_place=call.in_place,
        )
        if save.staged and call.update == self._account.sealed:  # as by a script that saves again after its loop
            self._emit(Discard(save.staged))
            self._answer_all(save.callers, self.after_save(save, now))
        elif save.staged and not save.names:
            empty = f"Nothing was written to the folder that run.saving() gave at update {call.update}."
            self._answer_all(save.callers, TrainonceError(empty))
        else:
            self.hashing.add(call.update)
            self._emit(Measure(save, self.size))

    def _start_over(self, caller: Asker, call: StartOver) -> None:
        if barrier := self._meet(caller, call, self._rank(call.rank).update):
            self._training = False
            self._saves.clear()
            self._account.contract.withdraw(call.terms)
            self._account.start_over()
            for rank in self._ranks.values():
                rank.update = 0
            self._answer_all(list(barrier.waiting.values()), None)

    def _meet(self, caller: Asker, call: RankCall, update: int) -> _Barrier | None:
        """The barrier, once this is the last rank to reach it."""
        barrier = self._barriers.setdefault((type(call), update), _Barrier())
        barrier.came.add(call.rank)
        barrier.waiting[call.rank] = caller
        if len(barrier.came) == self.size:
            return self._barriers.pop((type(call), update))
        self._fail_hopeless_barriers()
        return None

    def _fail_hopeless_barriers(self) -> None:
        for (_, update), barrier in self._barriers.items():
            if barrier.waiting and (error := self._why_hopeless(barrier, update)):
                self._answer_all(list(barrier.waiting.values()), error)
                barrier.waiting.clear()

    def _why_hopeless(self, barrier: _Barrier, update: int) -> TrainonceError | None:
        for number, rank in self._ranks.items():
            if number in barrier.came:
                continue
            if rank.caller is None:
                return TrainonceError(f"Rank {number} ended before it had saved update {update}.")
            if rank.update > update != rank.in_flight:
                return TrainonceError(
                    f"Rank {number} went on without saving update {update}. Every rank must enter "
                    "`with run.saving()`, even one that writes nothing."
                )
        return None

    def _answer_all(self, callers: list[Asker], reply: Reply | Exception) -> None:
        for caller in callers:
            self._emit(Answer(caller, reply))

    def _rank(self, number: int) -> _Rank:
        if number not in self._ranks:
            raise TrainonceError(f"Rank {number} attached after the training had ended, so it cannot train or save.")
        return self._ranks[number]

    def _folder_for(self, update: int) -> Path:
        return self._staging / f"checkpoint-{update}"
