"""The agents of one start of the command, and the lines on which they and the ranks reach the supervisor.

A job that starts early has its crew run the set-up and the gate before it has the lease, while another job trains.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from orchestrator.armdir.lease import Lease
from orchestrator.armdir.logs import read_line
from orchestrator.job.monitors.nodes import AGENT, Nodes
from orchestrator.job.start.launch import Launch, can_set_up_early, forget_set_up, plan_launch
from orchestrator.job.start.preflight import checks_of_inputs
from orchestrator.job.start.verification import Verification
from orchestrator.job.this_job import ThisJob
from orchestrator.model.history import History
from orchestrator.schedulers import slurm_join
from trainonce.channel import Channel, Hub
from trainonce.chunk.driver import Workers
from trainonce.chunk.events import Event
from trainonce.chunk.inbox import Inbox
from trainonce.hooks.observer import hold


class Crew:
    def __init__(self, job: ThisJob, history: History, launch: Launch) -> None:
        self.launch = launch
        self.inbox = Inbox()
        self.workers = Workers(self.inbox.post)
        self.overhear: Callable[[Event], None] = lambda _: None
        self._job = job
        self._intent = history.allocations[job.number - 1].intent
        self._ttl = history.site.lease_ttl
        self._lease: Lease | None = None
        self._verification = Future[Verification]()
        self._hub: Hub | None = None
        self._cleared = False
        self._decided = threading.Event()
        self.nodes = Nodes(
            launch.nodes,
            self._valid_for,
            job.monitor.terminated,
            self._post,
            partial(read_line, history.spec),
            per_rank=history.spec.per_rank,
            shield=job.placement.shield,
        )

    def start(self) -> None:
        """Unless it has been started early."""
        if self._hub:
            return
        job, intent, guarded = self._job, self._intent, self.workers.guarded
        job.directory.storage.patiently(partial(forget_set_up, job.directory.allocation(job.number)))
        roles = {
            "rank": self.inbox.serve,
            "node": guarded("nodes", self.nodes.serve, vital=True),
            "hasher": guarded("hashing", lambda channel: self._verification.result().serve(channel), vital=True),
            hold.ROLE: self._hold,
        }
        self._hub = Hub(job.placement.bind, job.placement.address, roles)
        if intent.joined:
            self.nodes.launch([slurm_join.on_every_node(intent.joined, AGENT)], self._hub.address)
        else:
            self.nodes.launch(job.scheduler.on_every_node(intent.resources, AGENT), self._hub.address)

    def work_under(self, lease: Lease, verification: Verification) -> None:
        self._lease = lease
        self._verification.set_result(verification)

    def release(self) -> None:
        """The processes that the observer holds may go on, as all is verified."""
        self._cleared = True
        self._decided.set()

    def stop(self, *, check_gpus: bool = False) -> bool:
        """Return whether every node has confirmed that nothing is left."""
        if not self._verification.done():
            self._verification.set_result(Verification(()))
        self._verification.result().stop()
        if self._hub:
            self._hub.close()
        return self.nodes.stop(check_gpus=check_gpus)

    def close(self) -> None:
        self._decided.set()
        self.inbox.close()
        self.workers.close()

    def _hold(self, channel: Channel) -> None:
        channel.send({"cleared": (cleared := self._cleared)})
        if not cleared and self._decided.wait() and self._cleared:
            channel.send({})

    def _valid_for(self) -> float:
        """No command is started before there is a lease, and a set-up needs none."""
        return self._lease.valid_for() if self._lease else self._ttl / 2

    def _post(self, event: Event) -> None:
        self.inbox.post(event)
        self.overhear(event)


class HeadStart:
    """What a job can do while its predecessor trains."""

    def __init__(self, job: ThisJob) -> None:
        self.inputs_as_of: History | None = None  # they have been found to be what its spec says
        self._job = job
        self._crew: Crew | None = None

    def make(self, wanted: Callable[[], bool]) -> str | None:
        """Return what went wrong. What is unfinished when it is no longer `wanted` goes on under the lease."""
        job, history = self._job, self._job.directory.history()
        inputs = Verification([] if history.spec.policy.on_mismatch == "warn" else checks_of_inputs(history.spec))
        inputs.start(lambda: None)
        try:
            if can_set_up_early(history, job.number):
                launch = plan_launch(history, job.number, None, job.placement.address, early=True)
                self._crew = Crew(job, history, launch)
                self._crew.start()
            nodes = self._crew and self._crew.nodes
            while wanted():
                if nodes:
                    nodes.check()
                if nodes and nodes.failure:
                    return nodes.failure.text
                if inputs.passed is False:
                    return "An input has changed, or cannot be read."
                if inputs.passed and (not nodes or nodes.ready):
                    self.inputs_as_of = history
                    break
                time.sleep(0.2)
            return None
        finally:
            inputs.stop()

    @property
    def port(self) -> int | None:
        return self._crew.launch.port if self._crew else None

    def crew_for(self, history: History, launch: Launch) -> Crew:
        """The one that is set up, if that launch begins as its own did."""
        if self._crew and (rest := launch.after(self._crew.launch)) is not None:
            crew, self._crew = self._crew, None
            crew.launch = launch
            crew.nodes.go_on_with(launch.nodes, rest)
            return crew
        self.give_up()
        return Crew(self._job, history, launch)

    def give_up(self) -> None:
        if crew := self._crew:
            self._crew = None
            crew.stop()
            crew.close()
