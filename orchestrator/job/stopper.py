"""Ends the chunk of a script with no hook, in the way that `stop.by` names."""

import math
from pathlib import Path

from orchestrator.clock import awake
from orchestrator.job.monitors.logs import Observer
from orchestrator.job.monitors.nodes import Nodes
from orchestrator.model.arm import ArmSpec
from trainonce.chunk.ledger import Ledger
from trainonce.chunk.pacing import DEADLINE
from trainonce.errors import DamagedRecordError
from trainonce.saving.pattern import Found
from trainonce.saving.seal import read_seal

_TO_FIND_A_HANDLER = 2.0
_LINGER = (5.0, 60.0)  # the least and the most, between the save that was asked for and the kill


class Stopper:
    def __init__(self, spec: ArmSpec, ledger: Ledger, observer: Observer, nodes: Nodes, file: Path | None) -> None:
        self._way, _, self._signal = spec.stop.by.partition(":")
        self._file = file
        self._rehearse_until = spec.rehearse_until or math.inf  # its own next save may be hours away
        self._ledger = ledger
        self._observer = observer
        self._nodes = nodes
        # With no log to read, a script that is known to save must be taken to be training.
        described = spec.checkpoints.path or spec.resume_args or self._way != "checkpoint"
        self._blind = bool(described and not spec.watch.update)
        self._count = self._count_when_due = 0
        self._asked_at: float | None = None
        self._kill_at = math.inf

    @property
    def asked(self) -> bool:
        return self._asked_at is not None

    @property
    def answered(self) -> bool:
        """Whether a checkpoint was sealed after the script had been asked to stop."""
        return self.asked and self._observer.sealer.count > self._count

    @property
    def unheard(self) -> bool:
        return self.asked and self._way == "signal" and self._ledger.begun and not self._nodes.signalled

    def clear(self) -> None:
        """A stop file that is left behind would stop the next chunk at once."""
        if self._file:
            self._file.unlink(missing_ok=True)

    def note_the_answer(self) -> None:
        """For a script that has left by itself. Its last save is ours to delete later, unless it was due anyway."""
        ledger, sealer = self._ledger, self._observer.sealer
        if self._asked_at is None or sealer.newest_began < self._asked_at or ledger.newest is None or ledger.refusal:
            return
        others = (each for each in {*sealer.there_before, *ledger.sealed_here} if each != ledger.newest)
        stride = math.gcd(*(each.update for each in others if not _was_asked_for(each)))
        if not stride or ledger.newest.update % stride:
            ledger.amend_seal(ledger.newest, asked=True)

    def must_kill(self, *, wanted: bool, urgent: bool) -> bool:
        """`wanted`: someone has asked for a stop. `urgent`: the scheduler will soon kill the job."""
        ledger, now = self._ledger, awake()
        training = self._nodes.going and (ledger.begun or self._blind or self._observer.sealer.saving)
        # A sparse log may be silent while there is much to lose, and asking costs little.
        can_ask = self._nodes.going and self._way != "checkpoint"
        if self._observer.overran or (wanted and not (training or can_ask)):
            return True
        if ledger.finished:
            return False  # the script is writing its ending
        if self._way == "checkpoint":
            return self._after_a_save(now, wanted) or (urgent and not self._observer.sealer.saving)
        if self._asked_at is None:
            if wanted or ledger.update >= self._rehearse_until or (training and ledger.pacer.must_stop(now)):
                self._ask(now)
            return False
        if self._way == "signal" and not (self._nodes.signalled or ledger.begun):  # it is still starting up
            return wanted and now > self._asked_at + _TO_FIND_A_HANDLER
        if self.answered:  # it may have been a regular save, with the one that we asked for yet to come
            self._kill_at = min(self._kill_at, now + min(max(ledger.pacer.margin(), _LINGER[0]), _LINGER[1]))
        sealer = self._observer.sealer
        if now < self._kill_at:
            self._count_when_due = sealer.count
        return now >= self._kill_at and (not sealer.saving or sealer.count > self._count_when_due)

    def _after_a_save(self, now: float, wanted: bool) -> bool:
        pacer, count = self._ledger.pacer, self._observer.sealer.count
        fresh, self._count = count > self._count, count
        reserve = pacer.reserve if pacer.cadence.margin is None else pacer.cadence.margin
        if fresh and (wanted or max(now, self._observer.rhythm.next_save_done(pacer.last)) + reserve >= pacer.deadline):
            pacer.request_stop(DEADLINE)
            self._ledger.stopped = True
        return self._ledger.stopped

    def _ask(self, now: float) -> None:
        self._asked_at, self._count = now, self._observer.sealer.count
        self._nodes.expect_exits(f"SIG{self._signal}" if self._way == "signal" else None)
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.touch()
        how = f"by creating {self._file}" if self._file else f"with SIG{self._signal}"
        self._ledger.record("asked", f"Asking the script to save and stop, {how}.")


def _was_asked_for(found: Found) -> bool:
    try:
        return read_seal(found.path).asked
    except DamagedRecordError:  # the script has rotated it away
        return False
