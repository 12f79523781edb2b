"""The jobs of one arm in this process: the real chunk state and HF hook, with no scheduler and no imports."""

from contextlib import closing, suppress
from unittest import mock

from orchestrator.checkpoints.shape import Shape
from orchestrator.rules.audit import Audit
from trainonce import link
from trainonce.channel import Channel, Hub
from trainonce.chunk.account import Reading
from trainonce.chunk.events import CommandGone, StopWanted, WriteEntry
from trainonce.chunk.pacing import Cadence, Pacer
from trainonce.chunk.standalone import Leader
from trainonce.chunk.state import Outset
from trainonce.contract import LENGTH, Contract
from trainonce.entries import Remark, UpdateEntry
from trainonce.hooks.hf import adapter
from trainonce.saving.checkpoints import Checkpoints, PlainMover, choose
from trainonce.saving.seal import find_problems, read_seal


class Bench:
    def __init__(self, folder):
        self.output = folder / "output"
        self.output.mkdir()
        self.checkpoints = Checkpoints(self.output, folder / "staging", folder / "quarantine", PlainMover(), Shape())
        self.curve = {}
        self.warnings = []

    def job(self, script, *, lengthened=False, overruled=False, **cadence):
        """Return what `script(output)` does, or None if the job was stopped."""
        from transformers import Trainer

        choice = choose(self.checkpoints.find())
        sealed = choice.seal.contract if choice.seal else {}
        contract = Contract({name: term for name, term in sealed.items() if not (lengthened and name in LENGTH)})
        audit = Audit(choice.update, dict(self.curve), lengthened=lengthened)
        pacer = Pacer(Cadence(**cadence))
        outset = Outset(self.output, self.checkpoints.staging, choice, contract, pacer, audit, overruled=overruled)
        self._leader = leader = Leader(outset, self.checkpoints, self._act)
        self.account, self.hooked = leader.state.account, leader.state.hooked
        with (
            closing(leader.workers),
            closing(Hub("127.0.0.1", "127.0.0.1", {"rank": leader.inbox.serve})) as hub,
            closing(Channel.connect(hub.address, "rank")) as channel,
            mock.patch.object(link, "_link", link.Link(channel, 0, 1, 0)),
            mock.patch.multiple(Trainer, train=Trainer.train, hyperparameter_search=Trainer.hyperparameter_search),
            suppress(SystemExit),
        ):
            adapter.patch(mock.Mock(Trainer=Trainer))
            try:
                return script(self.output)
            finally:
                leader.inbox.post(CommandGone(by_itself=True))

    def stop(self, cause):
        self._leader.inbox.post(StopWanted(cause))
        self._leader.wait_until(lambda state: state.cause, 60)

    def seals(self):
        """By update. All must be valid."""
        found = self.checkpoints.find()
        assert [problem for each in found for problem in find_problems(each.path, each.update)] == []
        return {each.update: read_seal(each.path) for each in reversed(found)}

    def _act(self, instruction):
        match instruction:
            case WriteEntry(UpdateEntry(update=update, metrics={"lr": rate} as metrics)):
                self.curve[update] = Reading(metrics.get("loss"), rate)
            case WriteEntry(Remark(kind="warning", message=message)):
                self.warnings.append(message)
