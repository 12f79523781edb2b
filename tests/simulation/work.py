"""What a simulated job runs: the real allocation life, around a stand-in for the chunk."""

from contextlib import suppress
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.job.lifecycle import Life, Result, await_intent
from orchestrator.job.monitors.scheduler import Sentry
from orchestrator.model.records import Ending, Outcome
from orchestrator.rules.exits import Exit, judge
from orchestrator.schedulers.base import Placement
from simulation.cluster import Client
from simulation.disk import Mount
from simulation.world import TTL, Process
from trainonce.errors import SupersededError

UPDATES, PER_CHUNK, UPDATE_TIME = 6, 2, 2.5


def run_job(story, job, process):
    *_, folder, attempt, number = job.request.command
    directory = ArmDirectory(Path(folder), Mount(story.disk, process), int(attempt))
    scheduler = Client(story.cluster, process)
    placement = Placement(job.id, process.host, process.host, "", "", shield=True)
    process.mortal = story.daemon  # with nobody to mend the chain, a job may die only once it has a standby
    await_intent(directory, int(number), process)
    life = Life(directory, scheduler, process, int(number))
    if life.begin(placement):
        sentry = Sentry(directory, scheduler, life.chain, int(number), 0.0, job.terminated, lambda *_: None)
        life.live(placement, Work(story, job, process, directory, sentry, int(number)))


class Work:
    def __init__(self, story, job, process, directory, sentry, number):
        self._story = story
        self._job = job
        self._process = process
        self._directory = directory
        self._sentry = sentry
        self._number = number
        self._valid_until = 0.0  # as the agent knows it

    def record(self, kind, message):
        self._story.world.say(f"{self._process.name}: {message}")

    def interruption(self):
        cause = self._sentry.interruption()
        return cause and self._ending(Exit(clean=False, cause=cause))

    def hold(self, lease):
        self._story.claimed(self._job, lease.generation)
        self._confirm(lease)
        self._process.start(lambda: self._beat(lease), last=False)

    def train(self, lease):
        paths, storage = self._directory.paths.attempt(self._directory.attempt), self._directory.storage
        storage.make_folder(paths.output)
        start = sealed = max((int(name.split("-")[1]) for name in storage.names(paths.output)), default=0)
        self._wait_for(lease)
        ranks = Process(self._story.world, f"ranks of job {self._job.id}", self._process.host)
        self._job.processes.append(ranks.start(lambda: self._pulse(ranks, lease, start)))
        cause, killed = None, False
        try:
            while sealed < UPDATES and cause is None:
                self._process.sleep(UPDATE_TIME)
                history = self._directory.history()
                written_off = history.allocations[self._number - 1].ending
                cause = self._sentry.interruption() or ((history.halt or written_off) and Outcome.CANCELLED) or None
                if self._job.rank_fails:
                    ending = self._ending(Exit(clean=False, failure="A rank failed.", sealed=sealed or None))
                    return self._result(ending.model_copy(update={"failed_node": self._process.host}), sealed)
                if killed := history.stops_at_once:
                    break
                sealed += 1
                staged = paths.staging / f"{self._number}-{sealed}"
                storage.make_folder(staged)
                self._wait_for(lease)
                lease.move(staged, paths.output / f"checkpoint-{sealed}")
                cause = cause or (Outcome.TIME_LIMIT if sealed - start == PER_CHUNK else None)
        except FileNotFoundError:  # the gate is gone, though this host cannot see that yet
            raise SupersededError("fenced") from None
        finally:
            ranks.dead = True
        done = sealed == UPDATES
        end = Exit(
            clean=done, cause=cause, stopped=not (done or killed), begun=True, sealed=sealed or None, last=UPDATES
        )
        return self._result(self._ending(end), sealed)

    def _result(self, ending, sealed):
        return Result(
            ending, checkpoint=(sealed and f"attempt-{self._directory.attempt}/output/checkpoint-{sealed}") or None
        )

    def _pulse(self, ranks, lease, start):
        """Ranks that ask nobody, like an unhooked script's. Only the agent's suspension holds them back."""
        while ranks.world.now < self._valid_until or not self._process.dead:
            if ranks.world.now < self._valid_until:
                self._story.trains(self._job, self._directory.attempt, lease.generation, start)
            ranks.sleep(1.0)

    def _confirm(self, lease):
        lease.confirm()
        self._valid_until = self._story.world.now + lease.valid_for()

    def _beat(self, lease):
        with suppress(SupersededError):
            while True:
                self._process.sleep(TTL / 4)
                with suppress(OSError):
                    self._confirm(lease)

    def _wait_for(self, lease):
        while not lease.valid_for():
            if lease.superseded:
                raise SupersededError("superseded")
            self._process.sleep(1.0)

    def _ending(self, end):
        judgement = judge(end)
        return Ending(**vars(judgement), time=self._process.now(), sealed=end.sealed, until=UPDATES)
