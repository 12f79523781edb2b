"""The agent on each node: runs the launch script, and lets it run only while the lease is confirmed.

It is two processes, parent and child, so that when either is killed the other ends the ranks.
"""

import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from orchestrator import processes
from orchestrator.job.agent.gpus import Gpus
from orchestrator.job.agent.output import LogPipe
from orchestrator.job.agent.reports import NodeReport, from_the_shell
from orchestrator.job.agent.signals import StopSignal, dump_stacks
from orchestrator.job.agent.versions import PROTOCOL, decline
from orchestrator.job.start.verification import offer_to_hash
from orchestrator.model.paths import rest_of
from trainonce.channel import ADDRESS_VARIABLE, Channel, ChannelClosedError, Message
from trainonce.storage import PATIENCE, Storage

_EVENTS_DESCRIPTOR, _GO_DESCRIPTOR = 8, 9
_POLL = {"prepare": 0.02, "go": 0.2, "stacks": 0.02}
_TICK = 0.1
_WEIGH_EVERY = 1.0


class Agent:
    def __init__(self, guardian: int) -> None:
        self._guardian = guardian
        self._events: list[NodeReport] = []
        self._valid_until = 0.0
        self._next_weighing = 0.0
        self._unread = b""
        self._reply: Message = {}
        self._outputs: list[LogPipe] = []
        self._stop_signal: StopSignal | None = None
        signal.signal(signal.SIGTERM, lambda *_: self._events.append({"kind": "signal"}))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    def run(self) -> None:
        channel = Channel.connect(os.environ[ADDRESS_VARIABLE], "node")
        node = int(os.environ.get("TRAINONCE_NODE_RANK") or os.environ["SLURM_PROCID"])
        plan = channel.ask({"node": node, "name": os.environ.get("SLURMD_NODENAME") or socket.gethostname()})
        order = self._poll(channel)
        gpus = None
        if order != "kill":
            self._outputs = [LogPipe(Path(log), PATIENCE) for log in plan["logs"]]
            shell, events, go = _start_shell(plan, [output.descriptor for output in self._outputs])
            threading.Thread(target=self._watch, daemon=True).start()
            gpus = Gpus()
            if node:
                offer_to_hash(os.environ[ADDRESS_VARIABLE])
            while order != "kill":
                self._listen(shell, events, _POLL[order])
                self._read_logs()
                self._weigh()
                order, before = self._poll(channel), order
                if self._stop_signal and order == "go" and self._stop_signal.send():
                    self._events.append({"kind": "signalled"})
                if (before, order) == ("prepare", "go"):
                    for output in self._outputs:
                        output.watch(plan["watch"])
                    if self._reply["rest"]:
                        Storage(PATIENCE).write_text(rest_of(Path(plan["script_path"])), self._reply["rest"])
                    with suppress(BrokenPipeError):
                        os.write(go, b"go\n")
                elif order == "stacks" != before:
                    dump_stacks()
                    self._events.append({"kind": "dumped"})
        if processes.kill_descendants():
            self._events.append({"kind": "empty"})
        self._read_logs(last=True)
        self._poll(channel)
        if self._reply["check_gpus"] and gpus and gpus.come_free():
            self._events.append({"kind": "gpus_free"})
            self._poll(channel)

    def _poll(self, channel: Channel) -> str:
        events, self._events = self._events, []
        asked = time.monotonic()  # the answer may be any amount late
        self._reply = reply = channel.ask({"events": events})
        self._valid_until = asked + reply["valid_for"]
        if reply["signal"] and self._stop_signal is None:
            self._stop_signal = StopSignal(reply["signal"])
        return str(reply["order"])

    def _weigh(self) -> None:
        if time.monotonic() >= self._next_weighing:
            self._next_weighing = time.monotonic() + _WEIGH_EVERY
            self._events.append({"kind": "memory", "bytes": processes.memory_of_descendants()})

    def _read_logs(self, *, last: bool = False) -> None:
        for output in self._outputs:
            self._events += [{"kind": "line", "text": line} for line in output.matches(last=last)]

    def _listen(self, shell: subprocess.Popen[bytes], events: int, timeout: float) -> None:
        if shell.returncode is not None:
            time.sleep(timeout)
            return
        status = shell.poll()  # before reading, so that what the shell said comes before its end
        data = os.read(events, 65536) if select.select([events], [], [], timeout)[0] else b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        self._events += filter(None, (from_the_shell(line.decode()) for line in lines))
        if status is not None:
            self._events.append({"kind": "shell", "status": status})

    def _watch(self) -> None:
        """Touches neither shared storage nor the network: a hard mount blocks, it does not fail."""
        suspended = False
        while os.getppid() == self._guardian:
            if time.monotonic() > self._valid_until:
                processes.signal_descendants(signal.SIGSTOP)  # each time: Slurm sends SIGCONT with its signals
                suspended = True
            elif suspended:
                processes.signal_descendants(signal.SIGCONT)
                suspended = False
            time.sleep(_TICK)
        processes.kill_descendants()
        os._exit(1)


def _start_shell(plan: Message, logs: list[int]) -> tuple[subprocess.Popen[bytes], int, int]:
    Storage(PATIENCE).write_text(Path(plan["script_path"]), plan["script"])
    logs = [*map(_clear_of_the_shells, logs)]  # a set-up may take the low numbers for itself
    events, events_end, go_end, go = (_clear_of_the_shells(end) for end in (*os.pipe(), *os.pipe()))

    def prepare() -> None:
        os.dup2(events_end, _EVENTS_DESCRIPTOR)
        os.dup2(go_end, _GO_DESCRIPTOR)
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTERM} if plan["shield"] else ())

    shell = subprocess.Popen(
        ["bash", plan["script_path"], *map(str, logs)],
        stdin=subprocess.DEVNULL,
        stdout=logs[0],
        stderr=logs[0],
        start_new_session=True,
        pass_fds=(_EVENTS_DESCRIPTOR, _GO_DESCRIPTOR, *logs),
        preexec_fn=prepare,
    )
    return shell, events, go


def _clear_of_the_shells(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _GO_DESCRIPTOR + 1)


def main() -> int:
    if sys.argv[1:] != [PROTOCOL]:
        decline()
        return 0
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    for descriptor in (_EVENTS_DESCRIPTOR, _GO_DESCRIPTOR):  # so that nothing else gets these numbers
        os.dup2(0, descriptor, inheritable=False)
    guardian, child = os.getpid(), os.fork()
    processes.adopt_orphans()
    try:
        if child == 0:
            Agent(guardian).run()
            return 0
        signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGTERM))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        status = os.waitpid(child, 0)[1]
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return 1 if status else 0
    except ChannelClosedError as error:
        print(f"trainonce agent: {error}", file=sys.stderr)
        return 1
    finally:
        processes.kill_descendants()


if __name__ == "__main__":
    sys.exit(main())
