"""The one owner of a running chunk: events in, instructions out, with no I/O, lock or clock.

A chunk runs until `Kill` is given, once. After `CommandGone` it waits for what is still to be sealed, and is `done`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from trainonce.chunk import events as ev
from trainonce.chunk.account import Account, Auditor
from trainonce.chunk.observed import ObservedScript
from trainonce.chunk.pacing import Hang, Pacer, Patience, Stopwatch
from trainonce.chunk.ranks import HookedScript
from trainonce.chunk.watched import Manner, WatchedScript
from trainonce.contract import Contract
from trainonce.entries import StoppingEntry
from trainonce.errors import ContractError, SupersededError, TrainonceError
from trainonce.protocol import Attach, Begin, Conclude, Decide, ObserverCall, Stepped, Writing, Wrote
from trainonce.rescaling import Leeway, Rescaling
from trainonce.saving.checkpoints import Choice
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Files

EXIT_WITHIN = 60.0  # after the save that ends a chunk
BROKEN = "crashed"  # the cause of a stop for a monitor that has died
_TWO_KINDS = (
    "The command trains and saves in a loop of its own, and then in one that trainonce attaches to. An arm has one "
    "training loop, so give each an arm of its own."
)


@dataclass(frozen=True)
class Outset:
    """What a chunk starts from."""

    output: Path
    staging: Path
    choice: Choice
    contract: Contract
    pacer: Pacer
    audit: Auditor | None = None
    manner: Manner = field(default_factory=Manner)
    overruled: bool = False  # the script had concluded at this checkpoint, and someone who knew has resumed the arm
    turns: bool = False  # the schedule or the data may be others from this checkpoint on
    leeway: Leeway | None = None  # if the number of ranks may change


class ChunkState:
    def __init__(self, outset: Outset, now: float) -> None:
        self._out: list[ev.Instruction] = []
        self.account = Account(outset.choice, outset.contract, outset.pacer, outset.audit, self._out.append)
        sealed = outset.choice.seal.contract if outset.choice.seal else {}
        rescaling = Rescaling(outset.leeway, sealed, outset.contract, turns=outset.turns)
        self._objection = rescaling.objection
        self.hooked = HookedScript(
            self.account, rescaling, outset.output, outset.staging, overruled=outset.overruled, turns=outset.turns
        )
        self.watched = WatchedScript(self.account, outset.manner, now)
        self.observed = ObservedScript(self.account, self.watched, outset.manner, outset.staging)
        self.cause: str | None = None  # why a stop is wanted
        self.relieved = False  # by a successor that has started early
        self.broken: str | None = None  # what became of a monitor
        self.killed = False
        self.hang: Hang | None = None
        self.blamed: int | None = None  # the rank that left first, or that the others were waiting for
        self.done = False
        self._pacer = outset.pacer
        self._manner = outset.manner
        self._patience = Patience()
        self._stopwatch = Stopwatch(now)
        self._kill_at = math.inf
        self._cleared = self._terminated = self._ended_by_itself = self._at_once = False
        self._lease_valid = True
        self._hopeless: TrainonceError | None = None  # why the lease will not be confirmed again
        self._deferred: list[ev.Event] = []
        self._gone: ev.CommandGone | None = None
        self._asking = self._sweeping = self._blind = False

    @property
    def attached(self) -> bool:
        """Until a rank attaches, a script is only watched."""
        return self.hooked.size > 0

    @property
    def observing(self) -> bool:
        return self._manner.observes and self.observed.stage > 0

    def handle(self, event: ev.Event, now: float) -> list[ev.Instruction]:
        self._take(event, now)
        if not isinstance(event, ev.Called):  # those are many, and what they change can wait for the next tick
            deferred, self._deferred = self._deferred, []
            for each in deferred:
                self._take(each, now)
            if not self.killed and (self._must_kill(now) or self._has_hung(now)):
                self._kill()
            if self._gone and not self.done and not self._waits():
                self._wind_up(self._gone)
        instructions = self._out.copy()
        self._out.clear()
        return instructions

    def _take(self, event: ev.Event, now: float) -> None:
        try:
            if self._must_wait(event):
                self._deferred.append(event)
            else:
                self._apply(event, now)
        except TrainonceError as error:
            self._fail(_callers_of(event), error)

    def _fail(self, callers: list[ev.Asker], error: Exception) -> None:
        if isinstance(error, ContractError):
            self.account.note_refusal(error)
        self._out.extend(ev.Answer(caller, error) for caller in callers)

    def _must_wait(self, event: ev.Event) -> bool:
        """Nothing is trained before all is verified, and nothing is trained or sealed on an unconfirmed lease."""
        if _needs_the_lease(event):
            return not (self._lease_valid or self._hopeless)
        match event:
            case ev.Called(call=Attach()) | ev.LoggedFailure() | ev.LoggedUpdate():
                return not self._cleared
        return False

    def _apply(self, event: ev.Event, now: float) -> None:
        account, watched = self.account, self.watched
        if isinstance(event, (ev.Measured, ev.SaveFailed)):
            self.hooked.hashing.discard(event.save.update)
            self.observed.hashing.discard(event.save.update)
        if self._hopeless and not self._lease_valid and _needs_the_lease(event):
            raise self._hopeless
        if self._objection and not (self.attached or account.refusal) and self._trains_unattached(event):
            account.distrust(self._objection, account.choice.found)
        match event:
            case ev.Called():
                self._answer(event, now)
            case ev.Tick():
                pass
            case ev.HungUp():
                self.hooked.hang_up(event.caller)
                self.observed.hang_up(event.caller)

            case ev.Launched():
                watched.launched = True
            case ev.Cleared():
                self._cleared, watched.rhythm.since = True, now
            case ev.DeadlineSet():
                self._pacer.deadline, self._pacer.limit = event.deadline, event.limit
            case ev.Amended():
                self._pacer.cadence, self._patience = event.cadence, event.patience
            case ev.LeaseChanged():
                self._lease_valid = event.valid
                self._pacer.held_up()

            case ev.Terminated():
                self._terminated = self._asking = True
                self._pacer.request_stop("preempted")  # at once: asking why can take a while
                self._out.append(ev.AskWhy())
            case ev.StopWanted():
                self._want_stop(event)
            case ev.LeaseTaken():
                self._lease_valid = False
                self._give_up(SupersededError("Another allocation has taken over the lease."))
            case ev.DiskFull():
                self._give_up(TrainonceError("The lease cannot be confirmed, as the disk is full."))
            case ev.MonitorDied():
                self._lose_a_monitor(event)
            case ev.Signalled():
                watched.signalled = True
            case ev.CommandEnded():
                self._ended_by_itself, self._kill_at = not self.killed, -math.inf
            case ev.CommandGone():
                self._look_once_more(event)

            case ev.LoggedFailure():
                if not account.refusal:
                    watched.hear(event)
            case ev.LoggedUpdate():
                if not (self.attached or account.refusal):
                    watched.hear(event)
            case ev.Unsealed():
                if not (self.attached or self.observed.writes or account.refusal):
                    watched.notice(event.present)
            case ev.Noticed():
                if not self.attached:
                    account.warn(event.warning)
            case ev.Vanished():
                account.note_gone(event.found, f"{event.found.name} was removed by the script, or by hand.")
            case ev.Settled():
                if self.attached or self.observed.writes:
                    raise TrainonceError("The ranks say when they have saved.")
                self._seal(watched.accept(event, now), event.found, event.files)
            case ev.Swept():
                self._sweeping = False
                watched.swept(event, by_itself=bool(self._gone and self._gone.by_itself))

            case ev.Measured():
                self._seal(event.save, event.found, event.files)
            case ev.Published():
                self._published(event, now)
            case ev.SaveFailed():
                self._fail(event.save.callers, event.error)
                if not event.save.callers:
                    self.observed.lose(event.save, event.error)
            case ev.Pruned():
                account.note_gone(event.found, f"Deleted {event.found.name}: {event.why}.")
            case _:
                _unknown(event)

    def _trains_unattached(self, event: ev.Event) -> bool:
        """A script that is known to attach may make a few updates first, as a trial."""
        match event:
            case ev.LoggedUpdate() | ev.Called(call=Stepped()):
                return not self._manner.attaches
            case ev.Unsealed():
                return bool(event.present)
            case ev.Settled() | ev.Called(call=Writing() | Wrote()):
                return True
        return False

    def _answer(self, event: ev.Called, now: float) -> None:
        call = event.call
        if isinstance(call, ObserverCall):
            if self.attached:
                raise TrainonceError("The ranks have attached.")
            return self.observed.take(event.caller, call, now)
        if self.killed and isinstance(call, Begin):
            refusal = self.account.refusal  # which a quicker rank has met
            raise ContractError(refusal) if refusal else TrainonceError("The allocation is stopping.")
        if isinstance(call, Attach) and self.observing:
            if self.account.sealed_here:
                raise ContractError(_TWO_KINDS)
            self.observed.make_way()
        return self.hooked.take(event.caller, call, now)

    # Saves

    def _seal(self, save: ev.PendingSave, found: Found, files: Files) -> None:
        self._out.append(ev.Publish(save, found, self.account.new_seal(found.update, files, asked=save.asked)))

    def _published(self, event: ev.Published, now: float) -> None:
        account, save = self.account, event.save
        if save.ended is None:
            self._pacer.after_save(save.began, now, save.stall)
            account.saved(event.found, event.seal, now - save.began, save.stall)
            reply = self.hooked.after_save(save, now)
        else:
            new = event.found.update > (account.sealed or 0)
            account.saved(event.found, event.seal, save.ended - save.began)
            reply = self.watched.after_save(save, event.found, new=new)
            if not save.callers:
                self.observed.after_save(save, now)
        self._out.extend(ev.Answer(caller, reply) for caller in save.callers)

    # The stop

    def _want_stop(self, event: ev.StopWanted) -> None:
        self._asking = False
        if event.at_once:
            self._kill_at, self._at_once = -math.inf, True
        if self.cause is None:
            self.cause, self.relieved = event.cause, event.relief
            self._pacer.request_stop(event.cause)
            why = "its successor is ready" if event.relief else event.cause.replace("_", " ")
            self.account.write(StoppingEntry(message=f"Stopping: {why}.", cause=event.cause))

    def _lose_a_monitor(self, event: ev.MonitorDied) -> None:
        """The next job has all its monitors again, so this one saves and makes way."""
        said = f"The supervisor's {event.name} monitor failed: {event.error.rstrip('.')}."
        self.broken, self._asking = self.broken or said, False
        self.account.warn(said)
        self._pacer.request_stop(BROKEN)
        if event.vital:
            self._blind, self._sweeping = True, False
            self._give_up(TrainonceError(said))

    def _give_up(self, why: TrainonceError) -> None:
        self._hopeless, self._kill_at = self._hopeless or why, -math.inf

    def _must_kill(self, now: float) -> bool:
        account = self.account
        if account.stopped:
            self._kill_at = min(self._kill_at, now + EXIT_WITHIN)
        if account.refusal or now >= self._kill_at:
            return True
        wanted = bool(self.cause or self._terminated or self.broken)
        if self.attached or (self._manner.attaches and not account.begun):
            return self.hooked.must_kill(wanted=wanted)
        script = self.observed if self.observing else self.watched
        return script.must_kill(now, wanted=wanted, urgent=self._terminated or self.cause == "node_failure")

    def _has_hung(self, now: float) -> bool:
        account, manner = self.account, self._manner
        # An observed process shows life whenever its code moves on, which is not what `hang_after` is about.
        lenient = self.observing and self._patience.hang_after is None
        progress = account.update, account.sealed, self.hooked.later_updates if self.attached or lenient else 0
        idle = self._stopwatch.read(progress, now, suspended=not self._lease_valid)
        starting = account.update == account.choice.update
        training = not starting and not (account.finished and account.sealed == account.update)
        if self.observing:
            training &= self.observed.between_updates if lenient else self.observed.running
        limit = self._patience.allowance(
            self._pacer.timings,
            training=training,
            shows_progress=manner.attaches
            or self.attached
            or manner.logs_updates
            or (lenient and self.observed.running),
            silence=self.watched.rhythm.longest_silence,
        )
        if idle > limit and not account.stopped:
            self.hang = Hang(limit, None if starting else account.update, training)
        return self.hang is not None

    def _kill(self) -> None:
        """The blame is fixed now, as the kill makes every rank leave. So does the end, which blames none."""
        ended = self.account.finished or self.account.stopped
        self.blamed = self.hooked.straggler() if self.hang else None if ended else self.hooked.first_gone
        self.killed = True
        self._out.append(ev.Kill(self.hang))

    # After the kill

    def _look_once_more(self, gone: ev.CommandGone) -> None:
        self._gone, self.killed = gone, True
        if self._objection and gone.by_itself and self._cleared and not (self.attached or self.account.refusal):
            self.account.distrust(self._objection, self.account.choice.found)
        if self._cleared and not (self.attached or self.account.refusal or self._blind):
            self.observed.keep_the_last(by_itself=gone.by_itself)
            self.account.end_of_reports()
            self._sweeping = True
            self._out.append(ev.LookOnceMore(gone.by_itself))

    def _waits(self) -> bool:
        """A save that the ranks had finished outlives their crash, but nobody who wants a kill waits for hashing."""
        worth_it = self._ended_by_itself and not (self.account.refusal or self._hopeless)
        written = self.observed.hashing and not (self._at_once or self.account.refusal or self._hopeless)
        return self._asking or self._sweeping or bool(written) or (worth_it and bool(self.hooked.hashing))

    def _wind_up(self, gone: ev.CommandGone) -> None:
        self.done = True
        if self._cleared and not self.attached:
            self.watched.wind_up(by_itself=gone.by_itself)
        self.account.tell_of_the_audit()


def _needs_the_lease(event: ev.Event) -> bool:
    if isinstance(event, ev.Called):
        return isinstance(event.call, (Decide, Begin, Conclude))
    return isinstance(event, (ev.Measured, ev.Settled))


def _callers_of(event: ev.Event) -> list[ev.Asker]:
    if isinstance(event, (ev.Measured, ev.Published)):
        return event.save.callers
    return [event.caller] if isinstance(event, (ev.Called, ev.Settled)) else []


def _unknown(event: NoReturn) -> NoReturn:
    """Where the type checker finds an event that has no case."""
    raise TypeError(event)
