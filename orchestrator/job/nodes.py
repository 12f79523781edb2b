"""The supervisor's side of the agents, one on each node."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict

from orchestrator.job.launch import NodePlan
from orchestrator.processes import describe_status
from trainonce.channel import ADDRESS_VARIABLE, Channel, ChannelClosedError, Message
from trainonce.lease import Lease

AGENT = (sys.executable, "-P", "-m", "orchestrator.job.agent")
CONNECT_WITHIN = 600.0
DIE_WITHIN = 90.0


class Nodes:
    def __init__(self, plans: Sequence[NodePlan], lease: Lease, terminated: threading.Event, *, shield: bool) -> None:
        self.changed = threading.Event()
        self.failure: str | None = None  # the first thing that went wrong,
        self.failed_process: int | None = None  # and whose log tells more
        self.gate_failed = False
        self._plans = plans
        self._lease = lease
        self._terminated = terminated
        self._shield = shield
        self._order = "prepare"
        self._lock = threading.Lock()
        self._connected: set[int] = set()
        self._ready: set[int] = set()
        self._empty: set[int] = set()
        self._gone: set[int] = set()
        self._succeeded: set[int] = set()
        self._launchers: list[subprocess.Popen[bytes]] = []
        self._launched = time.monotonic()

    @property
    def ready(self) -> bool:
        return self._order == "prepare" and len(self._ready) == len(self._plans)

    @property
    def succeeded(self) -> bool:
        return len(self._succeeded) == sum(len(plan.processes) for plan in self._plans)

    def launch(self, commands: Sequence[Sequence[str]], address: str) -> None:
        environment = {**os.environ, ADDRESS_VARIABLE: address}
        self._launchers = [subprocess.Popen(line, env=environment, stdin=subprocess.DEVNULL) for line in commands]

    def go(self) -> None:
        self._order = "go"

    def check(self) -> None:
        """Notice agents that never came."""
        if len(self._connected) == len(self._plans):
            return
        for launcher in self._launchers:
            if (status := launcher.poll()) is not None:
                self._fail(f"The launch on the nodes {describe_status(status)}. See the supervisor's log.")
        if time.monotonic() - self._launched > CONNECT_WITHIN:
            self._fail(f"Only {len(self._connected)} of {len(self._plans)} nodes reached the supervisor.")

    def stop(self) -> bool:
        """Have every node kill what it started. Return whether all confirmed that nothing is left."""
        with self._lock:
            self._order = "kill"
        deadline = time.monotonic() + DIE_WITHIN
        while self._connected - self._gone and time.monotonic() < deadline:
            self.changed.wait(0.05)
            self.changed.clear()
        for launcher in self._launchers:
            try:
                launcher.wait(2)
            except subprocess.TimeoutExpired:
                launcher.kill()
        return self._connected <= self._empty

    def serve(self, channel: Channel) -> None:
        node = channel.receive()["node"]
        with self._lock:
            if self._order == "kill":
                return
            self._connected.add(node)
        try:
            channel.send({**asdict(self._plans[node]), "shield": self._shield})
            while True:
                for event in channel.receive()["events"]:
                    self._note(node, event)
                    self.changed.set()
                channel.send({"order": self._order, "valid_for": self._lease.valid_for()})
        except ChannelClosedError:
            if node not in self._empty:
                self._fail(f"Node {node} was lost: its agent is gone.")
        finally:
            self._gone.add(node)
            self.changed.set()

    def _note(self, node: int, event: Message) -> None:
        first = self._plans[node].processes[0]
        match event:
            case {"kind": "signal"}:
                self._terminated.set()  # at the start of a grace time, only the steps are signalled
            case {"kind": "ready"}:
                self._ready.add(node)
            case {"kind": "empty"}:
                self._empty.add(node)
            case {"kind": "exit", "process": process, "status": 0}:
                self._succeeded.add(process)
            case {"kind": "exit", "process": process, "status": status}:
                self._fail(f"{self._name(node, process)} {describe_status(status)}.", process)
            case {"kind": "gate", "status": status}:
                self._fail(f"The gate on node {node} {describe_status(status)}.", first, gate=True)
            case {"kind": "shell", "status": status} if not self._succeeded >= set(self._plans[node].processes):
                what = "The launch script" if node in self._ready else "The set-up"
                self._fail(f"{what} on node {node} {describe_status(status)}.", first)

    def _name(self, node: int, process: int) -> str:
        if len(self._plans[node].processes) > 1:
            return f"Rank {process}"
        return f"The command on node {node}" if len(self._plans) > 1 else "The command"

    def _fail(self, failure: str, process: int | None = None, *, gate: bool = False) -> None:
        with self._lock:
            if self.failure is None and self._order != "kill":
                self.failed_process, self.gate_failed, self.failure = process, gate, failure
