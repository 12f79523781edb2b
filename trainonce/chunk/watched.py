"""The part of a chunk's state for a script with no hook: what its log and folders show, and how it is stopped."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NoReturn

from trainonce.chunk.account import Account
from trainonce.chunk.events import AmendSeal, AskToStop, LoggedFailure, LoggedUpdate, PendingSave, Settled, Swept
from trainonce.chunk.pacing import DEADLINE
from trainonce.contract import WORLD_SIZE
from trainonce.entries import RejectedEntry
from trainonce.errors import TrainonceError
from trainonce.protocol import Committed, Metrics
from trainonce.saving.pattern import Found

_TO_FIND_A_HANDLER = 2.0
_LINGER = (5.0, 60.0)  # the least and the most, between the save that was asked for and the kill
_LATE = 1.1  # how much longer than the last one the next interval may be


@dataclass(frozen=True)
class Manner:
    """What the campaign file says of a script, and what earlier jobs have seen of it."""

    stop_by: str = "checkpoint"  # or "signal", or "file"
    logs_updates: bool = False
    saves: bool = False  # it is known to save
    attaches: bool = False  # it did so the last time
    stop_at: int | None = None  # in a rehearsal, whose script's own next save may be hours away
    between_saves: float | None = None
    observes: bool = False  # its updates and saves are taken from the observer, if that finds a torch loop
    resumes: bool = False  # the campaign file says how
    files_before: int = 0  # in the save that it resumes from


@dataclass
class Rhythm:
    """All in seconds, on one clock."""

    update: int  # the newest that it was seen to reach
    saved: int
    since: float  # the launch; later, its first sign of training; later, the start of its newest save
    earlier_between_saves: float | None = None  # what the job before measured
    between_saves: float | None = None
    save: float | None = None
    longest_silence: float = 0.0
    _heard: float | None = None
    _updates_between: int = 0
    _has_saved: bool = False
    _guess: float = 0.0

    def note_update(self, update: int, now: float) -> float | None:
        """Return how long each update took since the last sign of progress, if there was one."""
        if update <= self.update:
            return None
        silence = now - (self.since if self._heard is None else self._heard)
        each = None if self._heard is None else silence / (update - self.update)
        self.longest_silence = max(self.longest_silence, silence)
        self.update, self._heard = update, now
        return each

    def note_training(self, now: float) -> None:
        """Start-up is over, and is no part of the time between saves."""
        self.since = now if self._heard is None else self.since

    def note_save(self, update: int, began: float, ended: float) -> None:
        self.save = ended - began
        if self._has_saved:
            self.between_saves = began - self.since
        self._guess, self._has_saved = began - self.since, True
        self.since, self._updates_between, self.saved = began, update - self.saved, update

    def next_save_done(self, last: int | None) -> float:
        """When the next checkpoint should be whole. The one at the `last` update may come early."""
        share = 1.0 if last is None else min(1.0, (last - self.saved) / max(1, self._updates_between))
        interval = self.between_saves or self.earlier_between_saves or self._guess
        return self.since + _LATE * share * interval + (self.save or 0.0)


class WatchedScript:
    def __init__(self, account: Account, manner: Manner, now: float) -> None:
        self.rhythm = Rhythm(account.update, account.update, now, manner.between_saves)
        self.launched = False
        self.signalled = False
        self.count = 0  # of the new checkpoints that have been sealed
        self.torn: str | None = None  # what is wrong with the newest save, if it is not sealed
        self.clean = False  # it ran to its end
        self.cut_off = False  # it is about to train beyond its last update
        self._account = account
        self._pacer = account.pacer
        self._manner = manner
        self._unsealed: frozenset[Found] = frozenset()
        self._heard = False
        self._newest_began = 0.0
        self._count_before = self._count_when_due = 0
        self._asked_at: float | None = None
        self._kill_at = math.inf

    @property
    def saving(self) -> bool:
        """Whether a checkpoint newer than the sealed ones has appeared."""
        return any(found.update > (self._account.sealed or 0) for found in self._unsealed)

    @property
    def overran(self) -> bool:
        """Whether the script has saved its last update, and trains on."""
        account = self._account
        return account.finished and (account.update > (account.sealed or 0) or self.saving or self.cut_off)

    @property
    def reached(self) -> bool:
        return self._pacer.last is not None and (self._account.sealed or 0) >= self._pacer.last

    @property
    def owes_a_save(self) -> bool:
        """Whether its log has gone beyond its newest checkpoint, though it is known to save."""
        known = self._manner.saves or self._account.sealed is not None
        return known and not self.reached and (self._account.update > (self._account.sealed or 0) or not self._heard)

    @property
    def asked(self) -> bool:
        return self._asked_at is not None

    @property
    def answered(self) -> bool:
        """Whether a checkpoint was sealed after the script had been asked to stop."""
        return self.asked and self.count > self._count_before

    @property
    def unheard(self) -> bool:
        return self.asked and self._manner.stop_by == "signal" and self._account.begun and not self.signalled

    # What is seen

    def hear(self, line: LoggedFailure | LoggedUpdate) -> None:
        if isinstance(line, LoggedFailure):
            self._account.distrust(f"The log matched watch.fail: {line.line}", self._account.newest)
        self._heard = True
        if line.update < self._account.choice.update:
            self._went_back(f"its log shows update {line.update}")
        if line.update > self._account.update:
            self.note_update(line.update, line.metrics, line.time)

    def note_update(
        self, update: int, metrics: Metrics | None, now: float, *, timed: bool = False, planned: bool = False
    ) -> None:
        """`timed` says that the pacer knows of it already."""
        self._heard = True
        self.rhythm.note_training(now)
        if (each := self.rhythm.note_update(update, now)) is not None and not timed:
            self._pacer.updates.add(each)
        self._advance(update, metrics, now, planned=planned)

    def notice(self, unsealed: frozenset[Found]) -> None:
        self._unsealed = unsealed
        if earlier := [found for found in unsealed if found.update < self._account.choice.update]:
            self._went_back(f"it wrote {max(earlier, key=lambda found: found.update).name}")

    def accept(self, save: Settled, now: float) -> PendingSave:
        account, found = self._account, save.found
        new = found.update > (account.sealed or 0)
        if account.refusal or (new and account.finished):
            raise TrainonceError(f"{found.name} came after the end of the training.")
        if save.world_size:
            account.contract.terms.setdefault(WORLD_SIZE, save.world_size)
        if found.update == account.choice.update:
            account.warn(
                f"The script wrote {found.name} again, though it was to resume from there. DID IT START FROM ZERO?"
            )
        if new:
            self._time_updates(found.update, save.began)
            self.rhythm.note_save(found.update, save.began, save.ended)
            self._pacer.saves.add(save.ended - save.began)
            account.note_versions(save.versions)
            if found.update > account.update:
                self._advance(found.update, None, now)
        ours = save.staged is not None
        return PendingSave([save.caller], found.update, save.began, ended=save.ended, staged=save.staged, asked=ours)

    def after_save(self, save: PendingSave, found: Found, *, new: bool) -> Committed:
        self._unsealed -= {found}
        if self._pacer.last is not None and found.update >= self._pacer.last:
            self._account.finish()
        self.count += new
        self._newest_began = save.began if new else self._newest_began
        return Committed(exit=self._account.finished)

    def swept(self, last_look: Swept, *, by_itself: bool) -> None:
        account = self._account
        for found, problems in last_look.not_whole.items():
            said, path = "; ".join(problems), str(found.path)
            message = f"{found.name} is not whole: {said}."
            account.write(RejectedEntry(message=message, update=found.update, was=path, path=path, problems=problems))
            self.torn = f"{found.name}: {said}" if found.update > (account.sealed or 0) else self.torn
        if self._manner.logs_updates and not self._heard and self.count:
            account.warn("No line of the log matched watch.update, so the resume cannot be checked.")
        if by_itself and not account.refusal:
            self._note_the_answer(last_look.own)

    def wind_up(self, *, by_itself: bool) -> None:
        # An exit that we asked for does not show that training is over.
        self.clean = (self.reached and self.overran) or (by_itself and (self.reached or not self.asked))
        if self.clean and not (self.torn or self._account.refusal) and (self.reached or self._pacer.last is None):
            self._account.finish()

    def _note_the_answer(self, own_before: frozenset[Found]) -> None:
        """The save with which it left is ours to delete later, unless it was due anyway."""
        newest = self._account.newest
        if self._asked_at is None or self._newest_began < self._asked_at or newest is None:
            return
        stride = math.gcd(*(each.update for each in own_before | self._account.sealed_here if each != newest))
        if not stride or newest.update % stride:
            self._account.emit(AmendSeal(newest, {"asked": True}))

    def _time_updates(self, update: int, now: float) -> None:
        if (each := self.rhythm.note_update(update, now)) is not None:
            self._pacer.updates.add(each)

    def _advance(self, update: int, metrics: Metrics | None, now: float, *, planned: bool = False) -> None:
        account = self._account
        if not account.begun:
            account.begin(hooked=False)
        account.update = update
        if not account.finished:
            account.report(update, metrics or {}, now, inferred=metrics is None, planned=planned)

    def _went_back(self, sign: str) -> NoReturn:
        choice = self._account.choice
        self._account.distrust(
            f"THE SCRIPT DID NOT RESUME from update {choice.update}: {sign}. Tell it where to resume with "
            "`resume_args` or {{checkpoint}}, or name its pointer file in checkpoints.latest.",
            choice.found,
        )

    # How it is stopped

    def must_kill(self, now: float, *, wanted: bool, urgent: bool) -> bool:
        """`wanted`: someone has asked for a stop. `urgent`: the scheduler will soon kill the job."""
        account, manner = self._account, self._manner
        # With no log to read, a script that is known to save must be taken to be training.
        blind = (manner.saves or manner.stop_by != "checkpoint") and not manner.logs_updates
        training = self.launched and (account.begun or blind or self.saving)
        # A sparse log may be silent while there is much to lose, and asking costs little.
        can_ask = self.launched and manner.stop_by != "checkpoint"
        if self.overran or (wanted and not (training or can_ask)):
            return True
        if account.finished:
            return False  # the script is writing its ending
        if manner.stop_by == "checkpoint":
            return self._after_a_save(now, wanted) or (urgent and not self.saving)
        if self._asked_at is None:
            if wanted or account.update >= (manner.stop_at or math.inf) or (training and self._pacer.must_stop(now)):
                self._asked_at, self._count_before = now, self.count
                account.emit(AskToStop())
            return False
        if manner.stop_by == "signal" and not (self.signalled or account.begun):  # it is still starting up
            return wanted and now > self._asked_at + _TO_FIND_A_HANDLER
        if self.answered:  # it may have been a regular save, with the one that we asked for yet to come
            self._kill_at = min(self._kill_at, now + min(max(self._pacer.margin(), _LINGER[0]), _LINGER[1]))
        if now < self._kill_at:
            self._count_when_due = self.count
        return now >= self._kill_at and (not self.saving or self.count > self._count_when_due)

    def _after_a_save(self, now: float, wanted: bool) -> bool:
        fresh, self._count_before = self.count > self._count_before, self.count
        if fresh and (wanted or not self.another_save_fits(now)):
            self._pacer.request_stop(DEADLINE)
            self._account.stopped = True
        return self._account.stopped

    def another_save_fits(self, now: float, sealing: float = 0.0) -> bool:
        pacer = self._pacer
        reserve = pacer.reserve + sealing if pacer.cadence.margin is None else pacer.cadence.margin
        return max(now, self.rhythm.next_save_done(pacer.last)) + reserve < pacer.deadline
