"""Jobs of real ranks in processes of their own, whose number may change, with no scheduler around them."""

import os
import subprocess
import sys
from contextlib import closing

from orchestrator.checkpoints.shape import Shape
from orchestrator.job.start.launch import free_port
from support.waiting import until
from trainonce.channel import ADDRESS_VARIABLE, Hub
from trainonce.chunk.events import CommandGone, WriteEntry
from trainonce.chunk.pacing import Cadence, Pacer
from trainonce.chunk.standalone import Leader
from trainonce.chunk.state import Outset
from trainonce.contract import Contract
from trainonce.rescaling import Leeway
from trainonce.saving.checkpoints import Checkpoints, PlainMover, choose


class Ranks:
    """The jobs of one arm, which is written for so many ranks."""

    def __init__(self, folder, environment, written_for=2):
        self.output, self._folder, self._environment, self._written = (
            folder / "output",
            folder,
            environment,
            written_for,
        )
        self.output.mkdir(parents=True)
        self.checkpoints = Checkpoints(self.output, folder / "staging", folder / "quarantine", PlainMover(), Shape())
        self.entries = []

    def job(self, arguments, ranks, variables=(), **cadence):
        """Run Python with those arguments in each rank. Return the refusal, if there is one."""
        choice = choose(self.checkpoints.find())
        contract, pacer = Contract(choice.seal.contract if choice.seal else {}), Pacer(Cadence(**cadence))
        leeway = Leeway(self._written, self._written, ranks)
        outset = Outset(self.output, self.checkpoints.staging, choice, contract, pacer, leeway=leeway)
        leader, log = Leader(outset, self.checkpoints, self._act), self._folder / "log"
        with closing(leader.workers), closing(Hub("127.0.0.1", "127.0.0.1", {"rank": leader.inbox.serve})) as hub:
            shared = {**os.environ, **self._environment, **dict(variables), ADDRESS_VARIABLE: hub.address}
            shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            places = (shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks))
            with log.open("w") as file:
                streams = {"cwd": self._folder.parent, "stdout": file, "stderr": file}
                running = [subprocess.Popen([sys.executable, "-P", *arguments], env=each, **streams) for each in places]
            try:
                until(lambda: any(ends := [each.poll() for each in running]) or None not in ends, "the ranks", 300)
                refusal = leader.state.account.refusal
                assert refusal or not any(each.returncode for each in running), log.read_text()[-4000:]
            finally:
                for each in running:
                    each.kill()
                    each.wait()
                leader.inbox.post(CommandGone(by_itself=True))
        return refusal

    def said(self, kind):
        return [each.message for each in self.entries if each.kind == kind]

    def curve(self, name):
        reports = (each for each in self.entries if each.kind == "update")
        return {each.update: each.metrics[name] for each in reports if name in each.metrics}

    def _act(self, instruction):
        if isinstance(instruction, WriteEntry):
            self.entries.append(instruction.entry)


def distance(one, other):
    """Between the weights in two safetensors files, relative to their norm."""
    from safetensors.torch import load_file

    one, other = load_file(one), load_file(other)
    assert one.keys() == other.keys()
    squares = sum(float((one[name].double() - other[name].double()).square().sum()) for name in one)
    return (squares / sum(float(each.double().square().sum()) for each in one.values())) ** 0.5
