"""The supervisor's side of the agents, one on each node."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import assert_never

from orchestrator.armdir.runtime import module_command, own_copy
from orchestrator.clock import awake
from orchestrator.job.agent.reports import NodeReport
from orchestrator.job.agent.versions import PROTOCOL
from orchestrator.job.start.launch import NodePlan
from orchestrator.processes import describe_status
from trainonce.channel import ADDRESS_VARIABLE, Channel, ChannelClosedError
from trainonce.chunk.events import CommandEnded, Event, Signalled, Tick

AGENT = (*module_command(sys.executable, own_copy(), "orchestrator.job.agent"), PROTOCOL)
CONNECT_WITHIN = 600.0
DUMP_WITHIN = 30.0
DIE_WITHIN = 90.0
HEAR_WITHIN = 10.0


@dataclass(frozen=True)
class NodeFailure:
    text: str
    node: int = 0
    process: int | None = None  # whose log tells more
    gate: bool = False


class Nodes:
    def __init__(
        self,
        plans: Sequence[NodePlan],
        valid_for: Callable[[], float],
        terminated: threading.Event,
        post: Callable[[Event], None],
        read_line: Callable[[str, float], Event | None],
        *,
        per_rank: bool,
        shield: bool,
    ) -> None:
        """`read_line` gets each line of the logs that matches a `watch` pattern."""
        self.going = False  # the command has been started
        self.peak_memory = 0  # bytes, on the fullest node
        self._post = post
        self._read_line = read_line
        self._stopping = False
        self._read_until = dict.fromkeys(range(len(plans)), 0.0)
        self._signal: str | None = None
        self.failure: NodeFailure | None = None  # the first thing that went wrong
        self.names: dict[int, str] = {}  # of the nodes that have connected
        self.per_rank = per_rank
        self._heard = threading.Condition()  # a node has asked again, or gone
        self._dumped: set[int] = set()
        self._plans = plans
        self._valid_for = valid_for
        self._rest: Sequence[str] = ()
        self._check_gpus = False
        self._gpus_free: set[int] = set()
        self._terminated = terminated
        self._shield = shield
        self._order = "prepare"
        self._lock = threading.Lock()
        self._ready: set[int] = set()
        self._empty: set[int] = set()
        self._gone: set[int] = set()
        self._succeeded: set[int] = set()
        self._launchers: list[subprocess.Popen[bytes]] = []
        self._launched = awake()

    @property
    def ready(self) -> bool:
        return self._order == "prepare" and len(self._ready) == len(self._plans)

    @property
    def succeeded(self) -> bool:
        return len(self._succeeded) == sum(len(plan.processes) for plan in self._plans)

    @property
    def gpus_are_free(self) -> bool:
        """Once they have been stopped with `check_gpus`."""
        return len(self._gpus_free) == len(self._plans)

    def heard_until(self) -> float:
        """Every line that was written before this time has been posted."""
        return min(self._read_until.values())

    def hear_the_logs(self) -> None:
        """Wait until every line that has been written by now has been posted, or a node has gone silent."""
        now = awake()
        with self._heard:
            self._heard.wait_for(lambda: self.heard_until() > now or len(self._gone) == len(self._plans), HEAR_WITHIN)

    def launch(self, commands: Sequence[Sequence[str]], address: str) -> None:
        environment = {**os.environ, ADDRESS_VARIABLE: address}
        self._launchers = [subprocess.Popen(line, env=environment, stdin=subprocess.DEVNULL) for line in commands]

    def go_on_with(self, plans: Sequence[NodePlan], rest: Sequence[str]) -> None:
        """For launch scripts that were begun before the command was known. `rest` has what follows, for each node."""
        self._plans, self._rest = plans, rest

    def go(self) -> None:
        self._order, self.going = "go", True

    def expect_exits(self, signal: str | None) -> None:
        """From now on any exit status is as good as 0: scripts and launchers mark a stop with one of their own."""
        self._stopping, self._signal = True, signal

    def dump_stacks(self) -> None:
        self._order = "stacks"
        self._wait_for_all(self._dumped, DUMP_WITHIN)

    def check(self) -> None:
        """Notice agents that never came."""
        if len(self.names) == len(self._plans):
            return
        for launcher in self._launchers:
            if (status := launcher.poll()) is not None:
                self._fail(f"The launch on the nodes {describe_status(status)}. See the supervisor's log.")
        if awake() - self._launched > CONNECT_WITHIN:
            self._fail(f"Only {len(self.names)} of {len(self._plans)} nodes reached the supervisor.")

    def stop(self, *, check_gpus: bool = False) -> bool:
        """Have every node kill what it started. Return whether all confirmed that nothing is left."""
        with self._lock:
            self._check_gpus, self._order = check_gpus, "kill"
        self._wait_for_all(self._gone, DIE_WITHIN)
        for launcher in self._launchers:
            try:
                launcher.wait(5)
            except subprocess.TimeoutExpired:
                launcher.kill()
        return self.names.keys() <= self._empty

    def serve(self, channel: Channel) -> None:
        greeting = channel.receive()
        node = greeting["node"]
        with self._lock:
            if self._order == "kill":
                return
            self.names[node] = greeting["name"]
        try:
            channel.send({**asdict(self._plans[node]), "shield": self._shield})
            before = "prepare"
            while True:
                answered = awake()
                for report in channel.receive()["events"]:
                    self._note(node, report)
                with self._heard:
                    self._read_until[node] = answered  # an agent reads its logs between an answer and its next question
                    self._heard.notify_all()
                order = self._order
                reply = {"order": order, "signal": self._signal, "valid_for": self._valid_for()}
                rest = self._rest[node] if self._rest and order == "go" != before else None
                channel.send({**reply, "check_gpus": self._check_gpus, "rest": rest})
                before = order
        except ChannelClosedError:
            if node not in self._empty:
                self._fail(f"Node {node} was lost: its agent is gone.", node)
        finally:
            with self._heard:
                self._gone.add(node)
                self._heard.notify_all()

    def _wait_for_all(self, done: set[int], seconds: float) -> None:
        deadline = awake() + seconds
        with self._heard:
            while set(self.names) - done - self._gone and awake() < deadline:
                self._heard.wait(1.0)

    def _note(self, node: int, report: NodeReport) -> None:
        processes = self._plans[node].processes
        match report["kind"]:
            case "signal":
                self._terminated.set()  # at the start of a grace time, only the steps are signalled
                self._post(Tick())
            case "ready":
                self._ready.add(node)
                self._post(Tick())
            case "dumped":
                self._dumped.add(node)
            case "empty":
                self._empty.add(node)
            case "gpus_free":
                self._gpus_free.add(node)
            case "line":
                if heard := self._read_line(report["text"], awake()):
                    self._post(heard)
            case "signalled":
                self._post(Signalled())
            case "exit":
                self._note_exit(node, report["process"], report["status"])
            case "memory":
                self.peak_memory = max(self.peak_memory, report["bytes"])
            case "gate":
                if status := report["status"]:
                    self._fail(f"The gate on node {node} {describe_status(status)}.", node, processes[0], gate=True)
            case "shell":
                if not self._succeeded >= set(processes):
                    what = "The launch script" if node in self._ready else "The set-up"
                    self._fail(f"{what} on node {node} {describe_status(report['status'])}.", node, processes[0])
            case unknown:
                assert_never(unknown)

    def _note_exit(self, node: int, process: int, status: int) -> None:
        if status and not self._stopping:
            self._fail(f"{self._name(node, process)} {describe_status(status)}.", node, process)
            return
        self._succeeded.add(process)
        if self.succeeded:
            self._post(CommandEnded())

    def _name(self, node: int, process: int) -> str:
        if self.per_rank:
            return f"Rank {process}"
        return f"The command on node {node}" if len(self._plans) > 1 else "The command"

    def _fail(self, text: str, node: int = 0, process: int | None = None, *, gate: bool = False) -> None:
        with self._lock:
            if self.failure is None and self._order in ("prepare", "go"):
                self.failure = NodeFailure(text, node, process, gate)
                self._post(CommandEnded())
