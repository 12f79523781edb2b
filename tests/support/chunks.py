"""A chunk's state, fed with events. What it instructs is noted, and saves are hashed and published at once."""

from pathlib import Path

from trainonce import protocol
from trainonce.chunk import events as ev
from trainonce.chunk.pacing import Cadence, Pacer, Patience
from trainonce.chunk.state import ChunkState, Outset
from trainonce.chunk.watched import Manner
from trainonce.contract import Contract
from trainonce.saving.checkpoints import Choice
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Seal

WAITING = "no answer yet"


def found(update):
    return Found(update, Path(f"/output/checkpoint-{update}"), f"checkpoint-{update}")


class Caller:
    def __init__(self):
        self.reply = WAITING


class Play:
    def __init__(
        self,
        *,
        start=0,
        audit=None,
        manner=None,
        patience=None,
        cleared=True,
        sealed=None,
        leeway=None,
        turns=False,
        **cadence,
    ):
        choice = Choice(found(start), Seal(start, {}, sealed or {})) if start else Choice()
        pacer, manner, patience = Pacer(Cadence(**cadence)), manner or Manner(), patience or Patience()
        contract = Contract({} if turns else sealed or {})
        outset = Outset(Path("/output"), Path("/staging"), choice, contract, pacer, audit, manner, False, turns, leeway)
        self.state = ChunkState(outset, 0.0)
        self.account = self.state.account
        self.now = 0.0
        self.log = []
        self.ranks = []
        self.slow_hashing = False
        self.send(ev.Amended(pacer.cadence, patience), *([ev.Cleared(), ev.Launched()] if cleared else []))

    def send(self, *events, after=0.0):
        self.now += after
        for event in events:
            for instruction in self.state.handle(event, self.now):
                self.log.append(instruction)
                match instruction:
                    case ev.Answer(caller, reply):
                        caller.reply = reply
                    case ev.Measure() if not self.slow_hashing:
                        self.hashed()
                    case ev.Keep(save):
                        self.send(ev.Measured(save, found(save.update), {}))
                    case ev.Publish(save, place, seal):
                        self.send(ev.Published(save, place, seal))

    def hashed(self):
        save = self.given(ev.Measure)[-1].save
        self.send(ev.Measured(save, found(save.update), {}))

    def wait(self, seconds):
        for _ in range(seconds):
            self.send(ev.Tick(), after=1.0)

    def given(self, kind):
        return [each for each in self.log if isinstance(each, kind)]

    def said(self, kind):
        return [each.entry.message for each in self.given(ev.WriteEntry) if each.entry.kind == kind]

    @property
    def published(self):
        return [each.found.update for each in self.given(ev.Publish)]

    @property
    def pruned_below(self):
        return [each.below for each in self.given(ev.Prune)]

    # A script that attaches

    def call(self, call):
        caller = self.ranks[call.rank]
        caller.reply = WAITING
        self.send(ev.Called(caller, call))
        return caller.reply

    def attach(self, size=1, *, any_world_size=False):
        self.ranks = [Caller() for _ in range(size)]
        return [self.call(protocol.Attach(rank, size, rank // 2, {}, any_world_size)) for rank in range(size)]

    def begin(self, size=1, total=None):
        self.attach(size)
        for rank in range(size):
            self.call(protocol.Begin(rank, total, 1, {}))
        return self

    def update(self, update, loss=1.0, **metrics):
        """Return the verdict, which must be the same for all ranks."""
        self.now += 1.0
        first, *others = (self.call(protocol.Decide(n, update, {"loss": loss, **metrics})) for n in self._numbers)
        assert all(other == first for other in others)
        return first

    def save(self, update, *, stall=None):
        """Return rank 0's answer."""
        for rank in self._numbers:
            self.call(protocol.StageSave(rank, update, stall is not None))
        for rank in self._numbers:
            self.call(protocol.FilesWritten(rank, update, 0))
        for rank in self._numbers:
            self.call(protocol.FilesSynced(rank, update, ["weights"], {}, 0.0, stall, None, True))
        return self.ranks[0].reply

    @property
    def _numbers(self):
        return range(len(self.ranks))

    # A script that is only watched

    def logs(self, *updates, **metrics):
        for update in updates:
            self.send(ev.LoggedUpdate(update, {"loss": 1.0, **metrics}, self.now + 1.0), after=1.0)

    def appears(self, update):
        self.send(ev.Unsealed(frozenset([found(update)])))

    def settles(self, update):
        self.appears(update)
        self.send(ev.Settled(monitor := Caller(), found(update), {}, self.now, self.now))
        return monitor.reply

    def ends(self, *, by_itself=True, **swept):
        self.send(ev.CommandEnded(), ev.CommandGone(by_itself))
        self.send(*([ev.Swept(**swept)] if self.given(ev.LookOnceMore) else []))
        assert self.state.done
