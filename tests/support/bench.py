"""The jobs of one arm in this process: the real coordinator, ledger and HF hook, with no scheduler and no imports."""

from contextlib import closing, suppress
from unittest import mock

from orchestrator.rules.audit import Audit, Row
from trainonce import link
from trainonce.chunk.ledger import Ledger
from trainonce.chunk.pacing import Cadence, Pacer
from trainonce.chunk.ranks import Coordinator
from trainonce.contract import LENGTH, Contract
from trainonce.hooks.hf import inject
from trainonce.protocol import Channel, Hub
from trainonce.saving.checkpoints import Checkpoints, PlainMover, choose
from trainonce.saving.seal import find_problems, read_seal


class Bench:
    def __init__(self, folder):
        self.output = folder / "output"
        self.output.mkdir()
        self.checkpoints = Checkpoints(self.output, folder / "staging", folder / "quarantine", PlainMover())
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
        self.ledger = Ledger(self.checkpoints, choice, contract, pacer, audit, self._record, lambda: None)
        self.ledger.overruled = overruled
        self.coordinator = Coordinator(self.ledger)
        with (
            closing(self.ledger),
            closing(Hub("127.0.0.1", "127.0.0.1", {"rank": self.coordinator.serve})) as hub,
            closing(Channel.connect(hub.address, "rank")) as channel,
            mock.patch.object(link, "_link", link.Link(channel, 0, 1, 0)),
            mock.patch.multiple(Trainer, train=Trainer.train, hyperparameter_search=Trainer.hyperparameter_search),
            suppress(SystemExit),
        ):
            inject._patch(Trainer)
            return script(self.output)

    def seals(self):
        """By update. All must be valid."""
        found = self.checkpoints.find()
        assert [problem for each in found for problem in find_problems(each.path, each.update)] == []
        return {each.update: read_seal(each.path) for each in reversed(found)}

    def _record(self, kind, message=None, **fields):
        if kind == "update" and "lr" in fields["metrics"]:
            self.curve[fields["update"]] = Row(fields["metrics"].get("loss"), fields["metrics"]["lr"])
        elif kind == "warning":
            self.warnings.append(message)
