"""A Slurm that does what the real one has been seen to do, and a few worse things."""

import threading
from dataclasses import dataclass, field
from functools import partial

from orchestrator.model.observation import JobStatus, Phase
from orchestrator.model.records import Outcome, Submission
from orchestrator.schedulers.base import JobRequest, RefusedError, SchedulerError
from simulation.world import TTL, Process

KILL_WAIT = 3.0
REQUEUE_DELAY = 2 * TTL
TIME_LIMIT = 12 * TTL


@dataclass(eq=False)
class Job:
    id: str
    request: JobRequest
    phase: Phase = Phase.PENDING
    cause: Outcome | None = None
    started_at: float | None = None
    ended_at: float | None = None
    released: bool = False
    after: tuple = ()  # the jobs that it waits behind now
    turn: object = None  # its latest place in the queue
    again: bool = False  # it is a later run of a job that was requeued
    requeued: bool = False
    state: str | None = None
    fault: str | None = None  # in its script or its supervisor
    node_lost: bool = False  # Slurm can no longer signal its processes
    processes: list = field(default_factory=list)
    terminated: threading.Event = field(default_factory=threading.Event)


class Cluster:
    def __init__(self, world, run_job):
        self.world = world
        self.jobs = []
        self.harmed = set()  # the tokens of jobs that a fault has struck
        self.down_until = self.drained_until = 0.0
        self.bad_prologs = 0
        self.nodes = world.random.choice((1, 4))
        self.accounting = world.chance(0.5)
        self.busy = lambda: False  # while true, nothing starts
        self.crowded = False  # the same
        self.waits = (0.1, 0.1, 2, 3 * TTL)
        self.at_a_limit = set()  # the names of the user's other jobs that are
        self._run_job = run_job
        self._last_id = 0

    def live(self, *phases):
        return [job for job in self.jobs if job.phase in (phases or (Phase.PENDING, Phase.RUNNING, Phase.ENDING))]

    def accept(self, request, keep=True):
        job = Job(str(self._last_id + 1), request, after=request.after)
        if keep:  # a job that the controller loses gives its id to the next
            self._last_id += 1
            self.jobs.append(job)
            self.world.say(f"job {job.id} is queued for {request.folder.name}, after {request.after}")
            self.schedule()
        return job

    def schedule(self):
        live = {job.id for job in self.live()}
        for job in self.live(Phase.PENDING):
            if not job.released and live.isdisjoint(job.after):
                job.released, job.turn = True, object()
                wait = self.world.random.choice(self.waits) * self.world.random.random()
                self.world.after(wait + REQUEUE_DELAY * job.again, partial(self._start, job, job.turn))

    def put_behind(self, job, after):
        self.world.say(f"job {job.id} now waits behind {after}")
        self.world.faults["tied again" if after else "queued ahead"] += 1
        job.after, job.released, job.turn = after, False, None
        self.schedule()

    def stop(self, job, cause):
        """SIGTERM, then SIGKILL. While the job is COMPLETING, a cancel shows no cause."""
        if job.phase is not Phase.ENDED:
            self.harmed.add(job.request.token)
        if job.requeued and job.phase is Phase.ENDING and cause is Outcome.CANCELLED:
            job.requeued, job.cause = False, cause
        if job.phase is Phase.PENDING:
            self._end(job, cause)
        elif job.phase is Phase.RUNNING:
            self.world.say(f"job {job.id} gets SIGTERM: {cause}")
            job.phase, job.cause = Phase.ENDING, cause
            job.terminated.set()
            self.world.after(KILL_WAIT, lambda: self._end(job, cause))

    def requeue(self, job):
        if job.phase is not Phase.RUNNING:
            raise RefusedError("Job is no longer running")
        self.world.say(f"job {job.id} is requeued")
        self.world.faults["held over"] += 1
        job.phase, job.requeued = Phase.ENDING, True
        job.terminated.set()
        self.world.after(KILL_WAIT, lambda: self._end(job, job.cause))

    def forget(self, job):
        self.harmed.add(job.request.token)
        self._end(job, Outcome.LOST)

    def refuse(self, request):
        """Slurm keeps a record of some requests that it refuses, as a FAILED job."""
        if self.world.chance(0.5):
            self._end(self.accept(request), None)
        return RefusedError("Requested node configuration is not available")

    def lose_node(self, job):
        self.harmed.add(job.request.token)
        job.node_lost = True
        self._end(job, Outcome.NODE_FAILURE)

    def _start(self, job, turn):
        if turn is not job.turn:
            return
        if job.phase is not Phase.PENDING or self.crowded or self.busy():
            job.released = False
        elif self.down_until > self.world.now:
            self.world.after(self.down_until - self.world.now + 0.1, lambda: self._start(job, turn))
        elif self.bad_prologs:
            self.bad_prologs, job.state = self.bad_prologs - 1, "CANCELLED"
            self.lose_node(job)
        else:
            hosts = [f"n{node}" for node in range(self.nodes)]
            host = self.world.random.choice([each for each in hosts if each not in job.request.avoid] or hosts)
            self.world.say(f"job {job.id} starts on {host}")
            job.phase, job.started_at = Phase.RUNNING, self.world.now
            supervisor = Process(self.world, f"job {job.id}", host, lambda crashed: self._exited(job, crashed))
            job.processes.append(supervisor.start(lambda: self._run_job(job, supervisor)))
            self.world.after(TIME_LIMIT, lambda: self.stop(job, Outcome.TIME_LIMIT))

    def _exited(self, job, crashed):
        if crashed:
            self.harmed.add(job.request.token)
        # Without cgroups, ranks can outlive their job. They then go on for as long as their lease is good.
        job.node_lost |= self.world.chance(0.5)
        self._end(job, job.cause)

    def _end(self, job, cause):
        if job.phase is Phase.ENDED:
            return
        self.world.say(f"job {job.id} has ended: {cause}")
        job.phase, job.cause, job.ended_at = Phase.ENDED, cause, self.world.now
        for process in [] if job.node_lost else job.processes:
            process.dead = True
        if job.requeued:
            self.jobs.append(Job(job.id, job.request, again=True))
        self.schedule()


class Client:
    """The Scheduler interface, for one process."""

    def __init__(self, cluster, process):
        self._cluster = cluster
        self._process = process
        self._world = cluster.world

    def within_reach(self):
        return True

    def script(self, job):
        return ""

    def submit(self, request):
        world, cluster = self._world, self._cluster
        self._process.step(3)
        if self._silent():
            if world.chance(0.5):  # the controller wakes up and makes the job after all
                world.after(world.random.uniform(0, 2 * TTL), lambda: cluster.accept(request))
            raise SchedulerError("Socket timed out")
        if cluster.drained_until > world.now:
            raise RefusedError("Required partition not available (inactive or drain)", temporary=True)
        if len(request.avoid) == cluster.nodes:
            refusal = cluster.refuse(request)
            self._process.step(3)
            raise refusal
        lie = world.chance(world.weather.lie) and world.random.choice(("refuse", "refuse and queue", "lose"))
        world.faults["lie"] += bool(lie)
        cluster.harmed.update([request.token] if lie else [])
        job = None if lie == "refuse" else cluster.accept(request, keep=lie != "lose")
        self._process.step(3)
        if lie in ("refuse", "refuse and queue"):
            raise RefusedError("QOSMaxSubmitJobPerUserLimit", temporary=True)
        return Submission(job_id=job.id)

    def observe(self, refs):
        self._process.step()
        if self._silent():
            raise SchedulerError("Unable to contact slurm controller")
        by_name = {job.request.name: job for job in self._cluster.jobs}
        answer = {ref.token: self._status(ref, by_name.get(ref.name)) for ref in refs}
        self._process.step()
        return answer

    def cancel(self, ref):
        self._process.step()
        if self._silent():
            raise SchedulerError("Unable to contact slurm controller")
        for job in self._cluster.live():
            if job.request.name == ref.name:
                self._cluster.stop(job, Outcome.CANCELLED)
        self._process.step()

    def requeue(self, job_id):
        self._process.step()
        if self._silent():
            raise RefusedError("Unable to contact slurm controller", temporary=True)
        self._cluster.requeue(next(job for job in reversed(self._cluster.jobs) if job.id == job_id))
        self._process.step()

    def would_start_in(self, request):
        self._process.step()
        return None if self._silent() else max(self._cluster.waits) - 1

    def put_behind(self, ref, after):
        self._process.step()
        silent = self._silent()
        for job in self._cluster.live(Phase.PENDING):
            if job.id == ref.job_id and (not silent or self._world.chance(0.5)):
                self._cluster.put_behind(job, after)
        self._process.step()
        if silent:
            raise SchedulerError("Socket timed out")

    def is_quiet(self):
        return False  # others' jobs are private

    def kept_waiting_by_a_limit(self):
        self._process.step()
        if self._silent():
            raise SchedulerError("Unable to contact slurm controller")
        return set(self._cluster.at_a_limit)

    def _silent(self):
        silent = self._cluster.down_until > self._world.now or self._world.chance(self._world.weather.silence)
        self._world.faults["no answer"] += silent
        return silent

    def _status(self, ref, job):
        world = self._world
        if job and job.phase is Phase.ENDED and job.cause is not Outcome.CANCELLED and not self._cluster.accounting:
            job = job if world.now - job.ended_at < 2 * TTL else None
        if job and job.cause is not Outcome.CANCELLED and world.chance(world.weather.lie / 4):
            world.say(f"{self._process.name} is told a lie about job {job.id}")
            world.faults["lie"] += 1
            self._cluster.harmed.add(ref.token)
            if job.phase is Phase.ENDED:
                return JobStatus(Phase.RUNNING, job.id, state="?")
            job = None
        if job is None:
            return JobStatus(Phase.ABSENT if ref.job_id else Phase.UNSEEN)
        hidden = job.phase is Phase.ENDING and job.cause is Outcome.CANCELLED
        return JobStatus(job.phase, job.id, state=job.state or job.phase.name, cause=None if hidden else job.cause)
