"""The part of a chunk's state for a torch loop that has no hook: its ranks say what they see, and wait for nothing.

Such a script is a watched one with a better source of news. All of its saves become copies of ours.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from trainonce.chunk.account import Account
from trainonce.chunk.events import Answer, Asker, Discard, Keep, KeepGenerators, NoteObserved, PendingSave
from trainonce.chunk.pacing import DEADLINE
from trainonce.chunk.watched import Manner, WatchedScript
from trainonce.protocol import (
    ClaimResume,
    Granted,
    Observe,
    ObserverCall,
    Observing,
    Reply,
    Stepped,
    Wanted,
    Writing,
    Wrote,
)
from trainonce.saving.kept import SaveNote

_NOT_RESUMED = (
    "THE SCRIPT DID NOT RESUME from update {update}: it trained with other weights than that checkpoint's. Tell it "
    "where to resume with `resume_args` or {{{{checkpoint}}}}. If it cannot, give it a job that is long enough, and "
    "restart."
)


@dataclass
class _Gathering:
    """The ranks' parts of what was written after one update."""

    began: float
    ended: float
    parts: dict[int, Wrote] = field(default_factory=dict)
    asked: set[int] = field(default_factory=set)

    @property
    def describer(self) -> Wrote | None:
        return next((self.parts[rank] for rank in sorted(self.parts) if self.parts[rank].note), None)

    @property
    def names(self) -> set[str]:
        return {name for part in self.parts.values() for name in part.files}


class ObservedScript:
    def __init__(self, account: Account, watched: WatchedScript, manner: Manner, staging: Path) -> None:
        self.stage = 0  # how many of the command's processes have trained, one after the other
        self.writes = False  # its saves are heard of here, so the folders need no watching
        self.hashing: set[int] = set()
        self._account = account
        self._pacer = account.pacer
        self._watched = watched
        self._manner = manner
        self._staging = staging
        self._ranks: dict[int, Asker] = {}
        self._size = self._base = 0
        self._followed = False
        self._claimed: set[str] = set()
        self._resumes = manner.resumes
        self.saves_on_request = False
        self._decided = account.update
        self._due: set[int] = set()
        self._gatherings: dict[int, _Gathering] = {}
        self._writing_since: dict[int, float] = {}
        self._files_before = manner.files_before
        self._held: dict[int, Asker | None] = {}  # by update: who waits for the kill that is to follow its save
        self._leaving: set[int] = set()
        self._sealing = 0.0

    @property
    def running(self) -> bool:
        return self._followed and bool(self._ranks)

    @property
    def between_updates(self) -> bool:
        """False after a save, which may be followed by anything from an evaluation to an upload."""
        return self.running and self._account.update not in {*self._writing_since, self._account.sealed}

    def take(self, caller: Asker, call: ObserverCall, now: float) -> None:
        reply: Reply = None
        match call:
            case ClaimResume():  # a later process of the command may take the same flag
                reply = Granted(call.place not in self._claimed)
                self._claimed.add(call.place)
            case Observe():
                reply = self._join(caller, call, now)
            case Stepped():
                reply = self._step(call, now) if self._followed else Wanted()
            case Writing():
                self._begin_a_save(call.update, now)
            case Wrote():
                if self._followed and self._gather(caller, call, now):
                    return
        self._account.emit(Answer(caller, reply))

    def hang_up(self, caller: Asker) -> None:
        self._ranks = {rank: each for rank, each in self._ranks.items() if each is not caller}

    def make_way(self) -> None:
        """For a hook that attaches after a few updates of a trial, such as a search for the batch size."""
        self.stage, self._followed = 0, False
        self._account.start_over()
        self._account.update = self._account.choice.update

    def _join(self, caller: Asker, call: Observe, now: float) -> Observing:
        account = self._account
        if call.rank in self._ranks or (self._ranks and call.world_size != self._size):
            return Observing(None, 0)  # it trains beside the one that is followed
        if not self._ranks:
            self._size, self._base, self._followed = call.world_size, account.update, True
        self._ranks[call.rank] = caller
        if call.rank == 0 and not (call.resumed or self.stage):
            if call.expected:
                account.distrust(_NOT_RESUMED.format(update=account.update), account.choice.found)
            account.warn("An earlier stage of the command trains again, before the one that resumes.")
            self._followed = False
        elif call.rank == 0:
            self.stage = max(self.stage + 1, call.stage)
            self._resumes |= call.resumes
            if self._manner.observes:
                self._watched.rhythm.note_training(now)
                self._pacer.begin(None, now)
                account.note_versions(call.versions)
        return Observing(str(self._staging), self._base)

    def _step(self, call: Stepped, now: float) -> Wanted:
        account = self._account
        if self._manner.observes and call.update > self._decided:
            self._decided, self.saves_on_request = call.update, call.can_save
            if call.can_save and not account.over and self._pacer.after_update(call.update, now).save:
                self._due.add(call.update)
        if self._manner.observes and call.rank == 0 and call.update > account.update:
            self._watched.note_update(call.update, call.metrics, now, timed=call.can_save, planned=call.planned)
            self._writing_since = {
                update: since for update, since in self._writing_since.items() if update >= call.unfinished_from
            }
        wanted = Wanted(call.update in self._due, call.update == self._pacer.last)
        for update, gathering in self._gatherings.items():
            saved = any(part.final and part.note for part in gathering.parts.values())
            if saved and call.rank not in gathering.asked and update < call.unfinished_from:
                gathering.asked.add(call.rank)
                return replace(wanted, part_of=update)
        return wanted

    def _begin_a_save(self, update: int, now: float) -> None:
        if self._followed and self._manner.observes:
            self._writing_since.setdefault(update, now)
            self._pacer.before_save(now)
            if not self.writes:
                self.writes = True
                self._account.emit(NoteObserved())

    def _gather(self, caller: Asker, call: Wrote, now: float) -> bool:
        """Return whether the caller is to wait, since nothing that it trains from here on would be kept."""
        began = self._writing_since.get(call.update, now)
        gathering = self._gatherings.setdefault(call.update, _Gathering(began, began))
        gathering.parts[call.rank], gathering.ended = call, max(gathering.ended, now - call.age)
        if call.final:
            gathering.asked.add(call.rank)
        if call.leaving:
            self._leaving.add(call.update)
        if sum(part.final for part in gathering.parts.values()) < self._size or not self._keep(call.update):
            return False
        if call.update in self._leaving or not self._stops_after(call.update, now):
            return False
        self._held[call.update] = caller
        return True

    def _keep(self, update: int) -> bool:
        account, gathering = self._account, self._gatherings.pop(update)
        describer, states = gathering.describer, {rank: part.state for rank, part in gathering.parts.items()}
        staged = self._staging / f"update-{update}"
        self._writing_since.pop(update, None)
        if describer is None or describer.note is None:
            return False
        if not self._manner.observes:
            account.emit(KeepGenerators(describer.keys, states))
            return False
        if update <= max(account.sealed or 0, *self.hashing, 0) or account.finished or account.refusal:
            if update not in self.hashing:
                account.emit(Discard(staged))  # such as the one that it has just resumed from, saved again
            return False
        if update > account.update:  # rank 0 has yet to tell of it
            self._watched.note_update(update, None, gathering.began, timed=True)
        self._watched.rhythm.note_save(update, gathering.began, gathering.ended)
        self._pacer.after_save(gathering.began, gathering.ended)
        self._files_before = len(gathering.names)
        self.hashing.add(update)
        save = PendingSave(
            [], update, gathering.began, gathering.names, staged=staged, ended=gathering.ended, asked=True
        )
        account.emit(Keep(save, replace(SaveNote(**describer.note), stage=max(self.stage, 1)), states))
        return True

    def _stops_after(self, update: int, now: float) -> bool:
        pacer = self._pacer
        if pacer.last is not None and update >= pacer.last:
            return True
        if self._manner.stop_by != "checkpoint":
            return False
        if self.saves_on_request:
            return pacer.must_stop(now)
        # One that is not known to resume may yet reach its end, and loses nothing by trying.
        if self._resumes and not self._watched.another_save_fits(now, self._sealing):
            pacer.request_stop(DEADLINE)
        return pacer.stop_cause is not None

    def after_save(self, save: PendingSave, now: float) -> None:
        self._sealing = min(now - (save.ended or now), self._watched.rhythm.between_saves or 0.0)
        leaving = save.update in self._leaving or not self.running
        if save.update in self._held or (not leaving and self._stops_after(save.update, now)):
            self._watched.cut_off = self._account.finished
            self._account.stopped = not self._account.finished

    def lose(self, save: PendingSave, error: Exception) -> None:
        self._account.warn(f"The save after update {save.update} was not kept: {str(error).rstrip('.')}.")
        if caller := self._held.pop(save.update, None):
            self._account.emit(Answer(caller))

    def keep_the_last(self, *, by_itself: bool) -> None:
        """The command is gone, perhaps in the middle of a save of several files."""
        self._ranks.clear()
        for update, gathering in sorted(self._gatherings.items()):
            ended = by_itself or (self._size == 1 and all(part.final for part in gathering.parts.values()))
            like_before = len(gathering.names) >= self._files_before if self._files_before else self._size == 1
            if ended or (like_before and (describer := gathering.describer) and (describer.whole or describer.final)):
                self._keep(update)

    def must_kill(self, now: float, *, wanted: bool, urgent: bool) -> bool:
        account, watched = self._account, self._watched
        if self._manner.stop_by != "checkpoint":
            return watched.must_kill(now, wanted=wanted, urgent=urgent)
        if watched.overran or account.stopped:
            return True
        if account.finished or (self.running and self.saves_on_request):
            return False
        saving = bool(self.hashing or self._writing_since or watched.saving)
        if not self.writes and watched.count:  # its saves have only been seen in its folder
            return watched.must_kill(now, wanted=wanted, urgent=urgent)
        will_save = self.running and (account.sealed or self._resumes)
        return not saving and (urgent or (wanted and not will_save))
