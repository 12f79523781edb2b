"""What a simulated job runs: the real life of an allocation, and the real state, driver and monitors of a chunk.

Only the threads, the sockets and the script are simulated.
"""

from collections import deque
from functools import partial
from pathlib import Path

from orchestrator.armdir import resuming, spare_records
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import EvaluationDirectory
from orchestrator.job.ending import Blame, exit_of
from orchestrator.job.lifecycle import Life, Result, await_intent
from orchestrator.job.loop import Senses
from orchestrator.job.monitors.dependents import DependentsMonitor
from orchestrator.job.monitors.heartbeat import Heartbeat
from orchestrator.job.monitors.requests import cadence_of, read_requests
from orchestrator.job.monitors.scheduler import SchedulerMonitor
from orchestrator.job.this_job import ThisJob
from orchestrator.model.records import Ending, Outcome
from orchestrator.rules.exits import Exit, judge
from orchestrator.schedulers.base import Placement
from simulation.checkpoints import SimulatedCheckpoints
from simulation.cluster import TIME_LIMIT, Client
from simulation.disk import Mount
from simulation.scripts import UPDATE_TIME, UPDATES, PlainScript, Ranks
from simulation.world import TTL, Bell, Process
from trainonce.chunk import events as ev
from trainonce.chunk.driver import Driver, Workers
from trainonce.chunk.pacing import Pacer
from trainonce.chunk.state import ChunkState, Outset
from trainonce.chunk.watched import Manner
from trainonce.contract import Contract
from trainonce.errors import SupersededError

SCRIPTS = ("one rank", "two ranks", "background", "no hook")


def run_job(story, job, process, work=None):
    *_, folder, attempt, number, spare = job.request.command
    evaluation, _, number = number.rpartition("/")
    directory, number = ArmDirectory(Path(folder), Mount(story.disk, process), int(attempt)), int(number)
    directory = EvaluationDirectory(directory, int(evaluation)) if evaluation else directory
    scheduler = Client(story.cluster, process)
    placement = Placement(job.id, process.host, process.host, "", "", shield=True)
    process.mortal = story.daemon  # with nobody to mend the chain, a job may die only once it has a standby
    history = await_intent(directory, number, process, lambda: spare_records.restore(directory, Path(spare)))
    number = history.served_by_the_job_of(number).number
    life = Life(directory, scheduler, process, number, lambda *_: scheduler)
    if not life.begin(placement):
        return
    while number:
        journal = SpokenJournal(process)
        monitor = SchedulerMonitor(directory, scheduler, life.chain, number, 0.0, job.terminated, journal)
        monitor._lock = Turnstile(process)
        dependents = DependentsMonitor(directory, life.dependents, process, number)
        heartbeat = Heartbeat(journal, process, TTL / 4)
        this = ThisJob(directory, number, scheduler, placement, journal, monitor, heartbeat, dependents)
        doing = (work or Work)(story, job, process, this)
        if evaluation:
            life.run_errand(partial(life.evaluate, directory, doing.evaluate), doing)
        else:
            life.live(placement, doing)
        if number := life.goes_on_as:
            story.world.faults["in place"] += 1
            life = Life(directory, scheduler, process, number, lambda *_: scheduler)


class SpokenJournal:
    disk_full = None

    def __init__(self, process):
        self._process = process

    def write(self, entry):
        if entry.message:
            self._process.world.say(f"{self._process.name}: {entry.message}")


class Turnstile:
    """A lock for simulated threads."""

    def __init__(self, process):
        self._process, self._held = process, False

    def __enter__(self):
        while self._held:
            self._process.sleep(0.1)
        self._held = True

    def __exit__(self, *_):
        self._held = False


class Work(Workers):
    holds = tuple
    per_chunk = 2  # updates, about
    read_every = UPDATE_TIME

    def __init__(self, story, job, process, this):
        self.world, self.disk, self.process = story.world, story.disk, process
        self.write = this.journal.write
        self._story = story
        self._job = job
        self._this = this
        self._events, self._bell = deque(), Bell(process)
        self._valid_until = 0.0  # as the agent knows it

    # What the allocation's life calls

    def interruption(self):
        cause = self._this.monitor.interruption()
        return cause and self._ending(Exit(clean=False, cause=cause))

    def time_left(self):
        return self.world.random.choice((0.0, *[TIME_LIMIT] * 4))

    def hold(self, lease):
        self._this.monitor.leads = True

        def confirm(confirm=lease.confirm):
            confirm()
            self._valid_until = self.world.now + lease.valid_for()

        self._story.claimed(self._job, lease.generation)
        lease.confirm = confirm
        confirm()
        self.process.start(lambda: self._this.heartbeat.run(lease), last=False)

    def train(self, lease):
        directory, kind = self._this.directory, self._story.script
        paths, hooked = directory.paths.attempt(directory.attempt), kind != "no hook"
        directory.storage.make_folder(paths.output)
        self.checkpoints = checkpoints = SimulatedCheckpoints(paths, lease, directory.storage, self.disk, self.holds)
        choice = self._choose(hooked=hooked)
        manner = Manner(logs_updates=not hooked, attaches=hooked)
        pacer = Pacer(cadence_of(directory.history()))
        outset = Outset(paths.output, checkpoints.staging, choice, Contract({}), pacer, manner=manner)
        self._outset = outset
        self._state = state = ChunkState(outset, self.process.monotonic())
        self._senses = Senses(self._this, lease)
        self._this.monitor.deadline = self.process.monotonic() + (self.per_chunk - 0.1) * UPDATE_TIME
        self._script = script = (Ranks if hooked else PlainScript)(self._job, self, choice)
        self._driver = Driver(state, checkpoints, self, self.process.monotonic, self._act, script.hear_the_logs)
        # One that is stuck in a driver outlasts its kill.
        self._stuck = self.world.chance(0.02) and Process(self.world, "a stuck rank", self.process.host)
        for ranks in filter(None, (self._stuck, script.process)):
            self._job.processes.append(ranks.start(partial(self._pulse, ranks, lease, choice.update)))
        self.once("requests", self._read_requests)
        self._events += (ev.Cleared(), ev.Launched())
        script.start(1 + (kind == "two ranks"), background=kind == "background") if hooked else script.start()
        try:
            while not state.done:
                self._turn()
        finally:
            script.process.dead = True
        if lease.superseded:
            raise SupersededError("Another allocation has taken over the lease.")
        return self._result(paths)

    # What the driver calls

    def post(self, event):
        self._events.append(event)
        self._bell.ring()

    def once(self, name, work, *, vital=False):
        self.process.start(self.guarded(name, work, vital=vital), last=False)

    def tidy(self, work):
        self.process.start(work, last=False)

    def _act(self, instruction):
        match instruction:
            case ev.WriteEntry(entry):
                self.write(entry)
            case ev.NoteDoubt(doubt):
                self._this.directory.note_doubt(doubt)
            case ev.AskWhy():
                self.once("scheduler", lambda: self.post(ev.StopWanted(self._this.monitor.why_terminated())))
            case ev.Kill():
                self._script.process.dead = True
                self._script.hear_the_logs()
                self.post(ev.CommandGone(self._script.succeeded))
            case ev.LookOnceMore():
                self._script.sweep()

    # What the script calls

    @property
    def suspended(self):
        return self.world.now >= self._valid_until

    def harm(self):
        self._story.cluster.harmed.add(self._job.request.token)

    def _choose(self, *, hooked):
        directory, checkpoints = self._this.directory, self.checkpoints
        choice = checkpoints.choose(doubt := directory.doubt(), hooked=hooked)
        if choice.unsealed and checkpoints.output in self.disk.logs:
            start, lines = self.disk.logs[checkpoints.output]
            unheard = resuming.replay(lines, start, checkpoints.sealed_after(start))
            choice = checkpoints.choose(unheard, hooked=hooked) if unheard and unheard.after < choice.update else choice
        for found in choice.rejected:
            checkpoints.set_aside(found)
        if doubt:
            directory.clear_doubt()
        if choice.unsealed:
            checkpoints.seal_in_place(choice.path, choice.seal)
        return choice

    def _turn(self):
        if not self._events:
            self._bell.wait(1.0)
        event = self._events.popleft() if self._events else ev.Tick()
        for change in self._senses.changes():
            self._driver.dispatch(change)
        self._driver.dispatch(event)

    def _read_requests(self):
        while not self._state.killed:
            if self._job.fault == "monitor_dies":
                raise RuntimeError("planted")
            for event in read_requests(self._this.directory, self._this.number):
                self.post(event)
            self.process.sleep(self.read_every)

    def _pulse(self, ranks, lease, start):
        """Ranks may compute without asking anybody. Only the agent's suspension holds them back."""
        while not (self.suspended and self.process.dead):
            if not self.suspended:
                self._story.trains(self._job, self._this.directory.attempt, lease.generation, start)
            ranks.sleep(1.0)

    def _result(self, paths):
        state, script = self._state, self._script
        cause = Outcome(state.cause) if state.cause else None
        ending = self._ending(exit_of(state, Blame(script.failure), cause, succeeded=script.succeeded))
        if script.failure and ending.outcome is Outcome.CRASHED:
            ending = ending.model_copy(update={"failed_node": self.process.host})
        if self.world.chance(0.7):
            self._job.fault = None
        newest = state.account.newest
        checkpoint = newest and str(newest.path.relative_to(self._this.directory.paths.folder))
        unfit = "a rank is stuck" if self._stuck else "a monitor has died" if state.broken else None
        return Result(ending, ranks_dead=not self._stuck, checkpoint=checkpoint, unfit=unfit)

    def _ending(self, end):
        return Ending(**vars(judge(end)), time=self.process.now(), sealed=end.sealed, until=UPDATES)
