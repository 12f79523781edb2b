"""The jobs of one arm in this process: the real chunk state and a real hook, with no scheduler and no imports."""

import importlib
import os
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from unittest import mock

from orchestrator.checkpoints.shape import Shape
from orchestrator.rules.audit import Audit
from trainonce import link
from trainonce.channel import ADDRESS_VARIABLE, Channel, Hub
from trainonce.chunk.account import Reading
from trainonce.chunk.events import CommandGone, StopWanted, WriteEntry
from trainonce.chunk.pacing import Cadence, Pacer
from trainonce.chunk.standalone import Leader
from trainonce.chunk.state import Outset
from trainonce.contract import LENGTH, Contract
from trainonce.entries import Remark, UpdateEntry
from trainonce.hooks import BRIEFING_VARIABLE
from trainonce.hooks.briefing import Briefing, briefing
from trainonce.hooks.hf import adapter as hf
from trainonce.hooks.lightning import adapter as lightning
from trainonce.rescaling import Leeway
from trainonce.saving.checkpoints import Checkpoints, PlainMover, choose
from trainonce.saving.seal import find_problems, read_seal


class Bench:
    def __init__(self, folder, package="transformers"):
        self.output, self._work, self._package = folder / "output", folder / "work", package
        self.output.mkdir()
        self.checkpoints = Checkpoints(self.output, folder / "staging", folder / "quarantine", PlainMover(), Shape())
        self.curve, self.metrics = {}, {}
        self.warnings, self.remarks = [], []
        self.jobs = 0

    def job(self, script, *, lengthened=False, overruled=False, written_for=None, **cadence):
        """Return what `script(output)` does, or None if the job was stopped."""
        choice = choose(self.checkpoints.find())
        sealed = choice.seal.contract if choice.seal else {}
        contract = Contract({name: term for name, term in sealed.items() if not (lengthened and name in LENGTH)})
        audit = Audit(choice.update, dict(self.curve), lengthened=lengthened)
        pacer = Pacer(Cadence(**cadence))
        options = {"overruled": overruled, "leeway": written_for and Leeway(written_for, written_for, 1)}
        outset = Outset(self.output, self.checkpoints.staging, choice, contract, pacer, audit, **options)
        self._leader = leader = Leader(outset, self.checkpoints, self._act)
        self.account, self.hooked, self.jobs = leader.state.account, leader.state.hooked, self.jobs + 1
        with (
            closing(leader.workers),
            closing(Hub("127.0.0.1", "127.0.0.1", {"rank": leader.inbox.serve})) as hub,
            closing(Channel.connect(hub.address, "rank")) as channel,
            mock.patch.object(link, "_link", link.Link(channel, 0, 1, 0, any_world_size=True)),
            self._hook(hub.address),
            suppress(SystemExit),
        ):
            try:
                return script(self.output)
            finally:
                for thread in threading.enumerate():  # as the interpreter would at its exit
                    if thread.name == "trainonce-save":
                        thread.join()
                leader.inbox.post(CommandGone(by_itself=True))

    def to_the_end(self, script, **cadence):
        for _ in range(10):
            if (result := self.job(script, **cadence)) is not None:
                return result
        raise AssertionError("it never ended")

    def stop(self, cause):
        self._leader.inbox.post(StopWanted(cause))
        self._leader.wait_until(lambda state: state.cause, 60)

    def seals(self):
        """By update. All must be valid."""
        found = self.checkpoints.find()
        assert [problem for each in found for problem in find_problems(each.path, each.update)] == []
        return {each.update: read_seal(each.path) for each in reversed(found)}

    @contextmanager
    def slow_writes(self):
        """So that whoever reads a large file too early finds none. Counts those by the thread that writes them."""
        torch, threads = sys.modules["torch"], Counter()
        save = torch.save

        def save_slowly(state, *arguments, **options):
            if isinstance(state, dict) and state.keys() & {"param_groups", "optimizer_states"}:
                threads[threading.current_thread().name] += 1
                time.sleep(0.1)
            return save(state, *arguments, **options)

        with mock.patch.object(torch, "save", save_slowly):
            yield threads

    def _hook(self, address):
        stack, kind = ExitStack(), importlib.import_module(self._package).Trainer
        brief = Briefing(str(self.output), str(self._work), True, None, None, False, "", False, False)
        stack.enter_context(
            mock.patch.dict(os.environ, {BRIEFING_VARIABLE: brief.as_text(), ADDRESS_VARIABLE: address})
        )
        stack.callback(briefing.cache_clear)
        briefing.cache_clear()
        if self._package == "transformers":
            stack.enter_context(mock.patch.multiple(kind, train=kind.train, hyperparameter_search=mock.DEFAULT))
            hf.patch(mock.Mock(Trainer=kind))
        else:
            calls = sys.modules[f"{self._package}.trainer.call"]
            stack.enter_context(mock.patch.multiple(kind, fit=kind.fit, _run=kind._run))
            stack.enter_context(mock.patch.dict(vars(calls)))
            kinds = sys.modules[f"{self._package}.trainer.connectors.accelerator_connector"]._AcceleratorConnector
            stack.enter_context(mock.patch.multiple(kinds, _choose_strategy=kinds._choose_strategy))
            lightning.patch(sys.modules[kind.__module__])
        return stack

    def _act(self, instruction):
        match instruction:
            case WriteEntry(UpdateEntry(update=update, metrics=metrics)):
                self.metrics.setdefault(update, {}).update(metrics)
                if "lr" in metrics:
                    self.curve[update] = Reading(metrics.get("loss"), metrics["lr"])
            case WriteEntry(Remark(kind=kind, message=message)) if kind in ("warning", "hook"):
                (self.warnings if kind == "warning" else self.remarks).append(message)
