"""One schedule: what users and the cluster do to an arm, and the promises that must hold throughout."""

import errno
import os
import re
from collections import Counter
from functools import partial
from pathlib import Path

from orchestrator.armdir import spare_records
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.advance import Chain
from orchestrator.model.arm import ArmSpec
from orchestrator.model.observation import Phase
from orchestrator.model.records import SECOND_LEVEL, ArmRecord, Outcome, Runtime, Site, State
from orchestrator.rules.state import state_of
from orchestrator.service import requests
from simulation.checkpoints import SOUND
from simulation.cluster import Client, Cluster
from simulation.disk import Disk, Mount, Truth
from simulation.job import SCRIPTS, Work, run_job
from simulation.scripts import UPDATES
from simulation.world import TTL, Process, Weather, World
from trainonce.saving.seal import SEAL_NAME

ONE_TRAINER = "never two trainers at once"
FENCE = "no checkpoint is published by a superseded holder"
ONCE = "no saved update is trained again"
CANCELLED = "a cancelled arm never trains again"
ENDS = "every other arm ends completed, or failed with a reason"
NO_JOB_LEFT = "no job is left behind"
RECORDS = "a record that was purged never comes back as another"
ONE_JOB = "an allocation is submitted once"

SPEC = ArmSpec(
    campaign="c",
    name="a",
    cluster="slurm",
    root="/simulated",
    command="train",
    until=UPDATES,
    science={},
    checkpoints={"every": 1, "keep": 1},
    stop={"margin": "0.1s"},
)
SITE = Site(python="python", lease_ttl=TTL, host="login", uid=os.getuid(), spool="", home="/home")
ARM = ArmRecord(id="arm", campaign_id="campaign", time=0, by="user", site=SITE, spec=SPEC)
RUNTIME = Runtime(digest="0" * 64, level=SECOND_LEVEL)
FOLDER = Path(SPEC.directory)
_FAILURES = (Outcome.CRASHED, Outcome.LOST, Outcome.NODE_FAILURE, Outcome.REFUSED, Outcome.SUPERSEDED)
_RECORD = re.compile(r"(arm|control/\d+|.*/(intent|submitted|started|outcome))\.json")
STORM = 6 * TTL  # faults strike for this long
HORIZON = 600 * TTL


class Story:
    work = Work

    def __init__(self, seed, verbose=False):
        self.world = world = World(seed, verbose)
        self.disk = Disk(world, self._written)
        self.cluster = Cluster(world, partial(run_job, self, work=self.work))
        self.faults = world.faults
        # Without a daemon, only the faults that jobs promise to get over by themselves.
        self.daemon = world.chance(0.75)
        self._pick = world.random.choice
        self.script = self._pick(SCRIPTS)
        self.arm = ARM.model_copy(update={"runtime": RUNTIME if world.chance(0.75) else None})
        self._generations = {}  # the latest, by job
        self._begun = {}  # the job of each generation that has trained
        self._claimed = self._training = 0  # the highest generation that has done so
        self._saved = Counter()  # by attempt
        self._attempt = 1
        self._cancelled_at = None
        self._trained = set()
        self._commands = []
        self._all_seeing = ArmDirectory(FOLDER, Truth(self.disk))

    def play(self):
        """Return the arm's last state."""
        with self.world.playing():
            self._begin()
            self.world.run(STORM)
            self.world.weather = Weather()
            self.world.run(HORIZON / 2)
            if not self.daemon:
                self._check_that_jobs_did_it_all()
            while self.world.now < HORIZON and not self.world.violations and not self._settled():
                self._command("tick")
                self.world.after(3 * TTL, lambda: None)
                self.world.run(self.world.now + 3 * TTL)
            return None if self.world.violations else self._check_the_end()

    # What happens

    def _begin(self):
        world = self.world
        setup = self._directory(Process(world, "setup", "login"))
        setup.bind(self.arm)
        self.disk.make_folder(SITE.home, "login")
        self._weather()
        world.say(f"{world.weather}, daemon={self.daemon}, {self.script}")
        if world.chance(0.5):  # on a full cluster, a job that is not removed would wait for days
            self.cluster.busy = lambda: not self._history().goes_on
        self._command("submit")
        if world.chance(0.3):
            self._command("submit")
        self._plan_faults()

    def _weather(self):
        pick = self._pick
        self.world.weather = Weather(
            crash=pick((0, 0, 0.003, 0.02)) * self.daemon,
            delay=pick((0, 0.03, 0.15)),
            stale=pick((0, 0, 0.4 * TTL)),
            silence=pick((0, 0, 0.2)),
            lie=pick((0, 0, 0.15)) * self.daemon,
        )

    def _plan_faults(self):
        world, pick = self.world, self._pick
        events = [
            "cancel",
            "cancel_now",
            "scancel",
            "scancel_standby",
            "preempt",
            "lose_node",
            "freeze",
            "kill",
            "outage",
            "rank_fails",
            "rank_fails",
            "diverges",
            "complains",
            "monitor_dies",
            "drain",
            "drain",
            "storage_fails",
            "purge",
        ]
        for event in [
            pick(events + ["tick", "restart", "prolog", "forget"] * self.daemon) for _ in range(pick((0, 1, 2, 3, 5)))
        ]:
            world.after(world.random.uniform(0, STORM * 0.6), partial(self._strike, event))
        for _ in range(pick((0, 2, 6)) * self.daemon):
            world.after(world.random.uniform(0, STORM), partial(self._command, "tick"))

    def _strike(self, event):
        world, cluster = self.world, self.cluster
        if event in ("cancel", "cancel_now", "tick", "restart"):
            self.faults[event] += 1
            self._command(event)
            # A resume that a leaving job cannot see yet needs a later command or tick to queue the next job.
            if event.startswith("cancel") and world.chance(0.5) and (self.daemon or not world.weather.stale):
                world.after(self._pick((0.1, 3, 2 * TTL)) * world.random.random(), partial(self._command, "resume"))
            return
        if event == "outage":
            self.faults[event] += 1
            cluster.down_until = world.now + world.random.uniform(0, 2 * TTL)
            return
        if event == "storage_fails":
            self.faults[event] += 1
            self.disk.failing_until = world.now + world.random.uniform(0, 3 * TTL)
            return
        if event == "purge":
            cluster.crowded = True
            self._purge_once_all_is_still()
            return
        training = [job for job in cluster.live(Phase.RUNNING) if job in self._trained and not job.processes[-1].dead]
        standbys = [job for job in cluster.live(Phase.PENDING) if not job.released]
        if not training or not (standbys or self.daemon):
            return
        job = training[-1]
        world.say(f"fault: {event}, on job {job.id}")
        self.faults[event] += 1
        if event == "scancel":
            if job.request.command[-3] == str(self._attempt) and self._cancelled_at is None:
                self._cancelled_at = world.now
            for victim in (job, *(standbys if world.chance(0.5) and self.daemon else ())):
                cluster.stop(victim, Outcome.CANCELLED)
        elif event == "scancel_standby" and standbys and self.daemon:
            cluster.stop(standbys[0], Outcome.CANCELLED)
        elif event == "drain":
            cluster.drained_until = world.now + world.random.uniform(0, 10 * TTL)
        elif event == "prolog":
            cluster.bad_prologs += 1
        elif event == "forget" and standbys:
            cluster.forget(standbys[0])
        elif event == "preempt":
            cluster.stop(job, Outcome.PREEMPTED)
        elif event in ("rank_fails", "diverges", "complains", "monitor_dies"):
            job.fault = job.fault or event
            cluster.harmed.add(job.request.token)
        elif event == "kill":
            job.processes[0].end(crashed=True)
        elif event in ("lose_node", "freeze"):
            thaw = world.now + world.random.uniform(0, 4 * TTL) * (event == "freeze")
            for process in job.processes:
                process.frozen_until = thaw
            if event == "lose_node" or world.chance(0.7):
                cluster.lose_node(job)

    def _purge_once_all_is_still(self):
        """The standby waits for weeks, and then any record may be gone. Of the lease, the newest claim stays."""
        world, disk, cluster = self.world, self.disk, self.cluster
        processes = [*self._commands, *(process for job in cluster.jobs for process in job.processes)]
        if not all(each.dead for each in processes) or any(e.visible_at > world.now for e in disk.entries.values()):
            world.after(TTL / 2, self._purge_once_all_is_still)
            return
        self.faults["purge"] += 1
        spare = f"{spare_records.spare_of(self._history())}/"
        kept = {
            each for name in disk.entries if name.startswith(spare) for each in disk.entries[name].record["records"]
        }
        # What a process wrote just before it was killed has no copy, unless the database has one.
        killed = self.faults.keys() & {"crash", "kill", "lose_node", "freeze", "preempt", "scancel", "storage_fails"}
        newest = f"{FOLDER}/lease/{max((name[-6:] for name in disk.entries if _is_a_claim(name)), default='')}"
        for name, entry in list(disk.entries.items()):
            inside = name.removeprefix(f"{FOLDER}/")
            copied = inside in kept or (not killed and _RECORD.fullmatch(inside))
            of_the_lease = inside.startswith("lease/") and entry.record and not name.startswith(newest)
            if (copied or of_the_lease) and world.chance(0.5):
                world.say(f"{inside} is purged")
                disk.purged[name] = disk.entries.pop(name)
        cluster.crowded = False
        cluster.schedule()

    def _command(self, verb):
        """What the service does for a verb, less its database."""
        process = Process(self.world, verb, self._pick(("login", "login-2")))
        directory = self._directory(process)
        decide = {
            "cancel": lambda history: requests.cancel(history, "user", process.now(), now=False),
            "cancel_now": lambda history: requests.cancel(history, "user", process.now(), now=True),
            "resume": lambda history: requests.resume(history, "user", process.now()),
            "restart": lambda history: requests.restart(history, "user", process.now(), self.arm.spec, None),
        }.get(verb)

        def reconcile():
            if self.faults["purge"]:
                directory.restore({"arm.json": self.arm.model_dump(mode="json")})
                spare_records.restore(directory, spare_records.spare_of(directory.history()))
            for attempt in self._directory(process).attempts():
                chain = Chain(attempt, Client(self.cluster, process), process)
                chain.advance(chain.observe())
                # A user whose command got no answer is told so, and runs `status` until it does.
                while not self.daemon and not (chain.answered and self._all_confirmed(attempt)):
                    process.sleep(TTL)
                    chain.advance(chain.observe())

        def run():
            try:
                reconcile()
                if decide:
                    self._directory(process).request(decide)
                    reconcile()
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                self.world.say(f"{verb} fails")
                self.faults["crash"] += 1

        self.world.say(f"command: {verb}")
        self._commands.append(process)
        process.start(run)

    @staticmethod
    def _all_confirmed(directory):
        history = directory.history()
        put_off = history.goes_on and not history.open_numbers
        return not (put_off or any(each.pending and each.job_id is None for each in history.allocations))

    # The promises

    def claimed(self, job, generation):
        self._generations[job.processes[0]] = generation
        self._claimed = max(self._claimed, generation)

    def trains(self, job, attempt, generation, resumed_from):
        world = self.world
        if generation < self._training or self._begun.get(generation, job) is not job:
            world.violate(ONE_TRAINER, f"job {job.id} trains after its successor has begun")
        self._training = max(self._training, generation)
        if generation in self._begun:
            return
        self._begun[generation] = job
        world.say(f"job {job.id} trains from update {resumed_from + 1}")
        self._trained.add(job)
        if generation == self._claimed and resumed_from < self._saved[f"attempt-{attempt}", "before", generation]:
            world.violate(ONCE, f"job {job.id} resumes from {resumed_from}")
        if self._cancelled_at is not None and job.started_at > self._cancelled_at + 0.4 * TTL:
            world.violate(CANCELLED, f"job {job.id} trains, though it started after the cancel")

    def _written(self, process, name, record, purged):
        *_, kind, leaf = name.split("/")
        if purged and kind != "lease":
            self.world.violate(RECORDS, f"{process.name} writes {name}")
        self.world.say(f"{process.name} writes {name.removeprefix(str(FOLDER))} {_gist(record)}")
        if saved := published(name):
            if self._generations[process] < self._claimed:
                self.world.violate(FENCE, f"{process.name} publishes {saved[1]}")
            for later in range(self._generations[process] + 1, self._generations[process] + 20):
                self._saved[saved[0], "before", later] = saved[1]
        elif kind == "control" and record["kind"] in ("resume", "restart"):
            self._cancelled_at = None
            self._attempt += record["kind"] == "restart"
            self.world.after(0, self.cluster.schedule)
        elif kind == "control" and record["kind"] == "cancel" and self._cancelled_at is None:
            self._cancelled_at = self.world.now
        elif leaf == "outcome.json" and record["reason"].startswith("The supervisor failed"):
            self.world.violate(ENDS, record["reason"])

    def _settled(self):
        histories = [attempt.history() for attempt in self._all_seeing.attempts()]
        return not (self.cluster.live() or any(history.goes_on or history.open_numbers for history in histories))

    def _check_that_jobs_did_it_all(self):
        """Before the `status` that a user would run at last."""
        history = self._history()
        if history.goes_on:
            self.world.violate(ENDS, "with no daemon, the chain broke")
        # A job that is killed as the arm ends cannot remove its standby, nor can anyone remove a job that a
        # silent controller makes after all. Those leave as soon as they start, or at the next command.
        killed = any(job.started_at and (job.terminated.is_set() or job.cause) for job in self.cluster.jobs)
        known = {each.token for each in history.allocations if each.job_id}
        left = [job.id for job in self.cluster.live() if job.request.token in known]
        if left and not (killed or self.faults["kill"] or self.faults["stale read"]):
            self.world.violate(NO_JOB_LEFT, f"with no daemon, jobs {left} are still there")

    def _check_the_end(self):
        history, world = self._history(), self.world
        state, reason = state_of(history, {})
        last = FOLDER / f"attempt-{history.attempt}/output/checkpoint-{UPDATES}"
        if state is State.COMPLETED and str(last) not in self.disk.entries:
            world.violate(ENDS, "it is completed without its last checkpoint")
        if state is State.COMPLETED and self.script == "no hook" and last in self.disk.flaws:
            world.violate(SOUND, f"its last checkpoint is {self.disk.flaws[last]}")
        unasked = state is State.CANCELLED and not self.faults.keys() & {
            "cancel",
            "cancel_now",
            "scancel",
            "scancel_standby",
        }
        if state.moving or unasked or (state is State.FAILED and not reason):
            world.violate(ENDS, f"it is {state}: {reason}")
        stalled = self.faults["delay"] or self.faults["freeze"] or self.faults["lie"] or self.faults["storage_fails"]
        for each in history.allocations:  # so that an arm cannot fail for faults that never happened
            outcome = each.ending.outcome if each.ending else None
            harmed = {each.token, each.intent.name.rpartition(".")[2]} & self.cluster.harmed
            explained = harmed or (outcome is Outcome.SUPERSEDED and stalled)
            # Whoever finds the record of a refused job before its submitter has withdrawn it sees a job that failed.
            raced = each.intent.avoid and (self.faults["delay"] or self.faults["crash"] or self.faults["no answer"])
            if outcome in _FAILURES and not (explained or raced):
                world.violate(ENDS, f"allocation {each.number} ended as {outcome} for no reason: {each.ending.reason}")
        if left := [job.id for job in self.cluster.live()]:
            world.violate(NO_JOB_LEFT, f"jobs {left} are still there")
        submitted = Counter(job.request.folder for job in self.cluster.jobs if not job.again)
        if twice := [folder for folder, n in submitted.items() if n > 1]:
            world.violate(ONE_JOB, f"{twice[0]} has several jobs")
        return state

    def _directory(self, process):
        """A command does not outwait storage. With no daemon, its user runs it until it works."""
        return ArmDirectory(FOLDER, Mount(self.disk, process, patient=not self.daemon))

    def _history(self):
        return self._all_seeing.attempts()[-1].history()


def published(name):
    """The attempt and the update, if that is a checkpoint in an output folder, or its seal."""
    *_, attempt, folder, checkpoint = f"/{name}".removesuffix(f"/{SEAL_NAME}").split("/")
    return (attempt, int(checkpoint.split("-")[1])) if folder == "output" else None


def _is_a_claim(name):
    return name.startswith(f"{FOLDER}/lease/") and name.rpartition("/")[2].isdigit()


def _gist(record):
    return " ".join(str(record[key]) for key in ("kind", "outcome", "reason", "job_id") if record and record.get(key))
