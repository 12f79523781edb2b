"""One schedule of a trunk that is evaluated as it trains, has a branch, and may be rolled back.

What queues, keeps and sets aside is real. The evaluation's command and the copy of the origin are stand-ins.
"""

from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

from orchestrator.armdir import holds
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluations_of
from orchestrator.chain import pruning
from orchestrator.chain.advance import Chain
from orchestrator.chain.dependents import Dependents, follow_parent
from orchestrator.job.lifecycle import Result
from orchestrator.model.arm import ArmSpec, Branch
from orchestrator.model.evaluation import those_that_count
from orchestrator.model.observation import Phase
from orchestrator.model.reasons import Reason
from orchestrator.model.records import BranchRequest, Ending, Outcome, RollbackRequest, Saved, State
from orchestrator.rules.evaluations import is_unsettled, must_stop, status_of
from orchestrator.rules.state import state_of
from orchestrator.service import requests
from simulation.checkpoints import SimulatedCheckpoints, copy_checkpoint
from simulation.cluster import Client, Cluster
from simulation.disk import Disk, Mount, Truth
from simulation.job import SCRIPTS, Work, run_job
from simulation.scripts import UPDATE_TIME
from simulation.story import ARM, ENDS, NO_JOB_LEFT, ONE_JOB, RUNTIME, SITE, SPEC, published
from simulation.world import TTL, Process, Weather, World
from trainonce.entries import SavedEntry
from trainonce.errors import TrainonceError
from trainonce.saving.seal import SEAL_NAME

BRANCH_ONCE = "no branch starts twice"
ORIGIN_KEPT = "no branch starts from an origin that was pruned"
NOT_DOUBLED = "no evaluation is doubled"
NOT_LOST = "no evaluation is lost"
SET_ASIDE = "a rollback goes on from its checkpoint"

ORIGIN, EVERY = 3, 2
STORM, HORIZON = 12 * TTL, 400 * TTL
_KEYS = SPEC.model_dump(exclude_unset=True)
TRUNK = ArmSpec(**_KEYS, evaluate={"command": "grade", "every": EVERY})
_LINK = Branch(named="a", update=ORIGIN, parent="c/a", directory=str(TRUNK.directory), digest=TRUNK.digest)
BRANCH = ArmSpec(**_KEYS | {"name": "b"}, branch=_LINK)


def sealed_checkpoints(directory, history):
    output, doubt = directory.paths.attempt(history.attempt).output, directory.doubt()
    updates = {int(name.rpartition("-")[2]): output / name for name in directory.storage.names(output)}
    return [
        Saved(update=update, path=str(path.relative_to(directory.paths.folder)), seal="")
        for update, path in updates.items()
        if directory.storage.exists(path / SEAL_NAME) and not (doubt and update > doubt.after)
    ]


class RelativesWork(Work):
    def train(self, lease):
        directory = self._this.directory
        self.holds, history = holds.CheckpointHolds(directory), directory.history()
        if history.spec.branch and not sealed_checkpoints(directory, history):
            source = Path(history.spec.branch.directory, history.origin.checkpoint.path)
            if not self._story.family.finds(source, self.process, ORIGIN_KEPT):
                return Result(Ending(outcome=Outcome.REFUSED, reason="No origin.", time=self.process.now()))
            copy_checkpoint(directory.storage, source, directory.paths.attempt(1).output / source.name)
        self.process.start(self._look_after_dependents, last=False)
        try:
            return super().train(lease)
        finally:
            self.holds = None

    def evaluate(self):
        evaluation, family = self._this.directory.history(), self._story.family
        family.evaluates(self._job, evaluation)
        if not family.finds(self._this.directory.paths.folder / evaluation.due.checkpoint.path, self.process, NOT_LOST):
            code = Reason.NOTHING_TO_EVALUATE
            return Ending(outcome=Outcome.REFUSED, code=code, reason="It is gone.", time=self.process.now())
        for _ in range(self.world.random.choice((1, 4, 20))):
            self.process.sleep(UPDATE_TIME)
            stopped = must_stop(self._this.directory.history(), self._this.number)
            if cause := self._this.monitor.interruption() or (stopped and Outcome.CANCELLED):
                return Ending(outcome=cause, reason="It was stopped.", time=self.process.now())
        return {"score": evaluation.update}

    def _act(self, instruction):
        super()._act(instruction)
        if isinstance(getattr(instruction, "entry", None), SavedEntry):
            self._this.dependents.stir()

    def _look_after_dependents(self):
        while self.holds:
            self._this.dependents.look()
            self.process.sleep(UPDATE_TIME)


class Member:
    """One arm. To a job it is what a Story is."""

    def __init__(self, family, spec):
        self.family, self.spec, self.folder = family, spec, Path(spec.directory)
        self.world, self.disk, self.cluster = family.world, family.disk, family.cluster
        self.script, self.daemon = family.script, family.daemon
        self.saved = {}  # the newest update, by process
        self.sealed = set()  # a script with no hook may be killed with saves that nobody has sealed
        self.rolled_back_to = None  # until a job has gone on from there
        self._claimed, self._trained = 0, set()

    def directory(self, process=None):
        return ArmDirectory(self.folder, Mount(self.disk, process) if process else Truth(self.disk))

    def claimed(self, job, generation):
        self._claimed = max(self._claimed, generation)

    def trains(self, job, attempt, generation, resumed_from):
        if job in self._trained or generation < self._claimed:
            return
        self._trained.add(job)
        saved = max((update for by, update in self.saved.items() if by not in job.processes), default=0)
        if self.spec.branch and resumed_from < max(saved, ORIGIN):
            self.world.violate(BRANCH_ONCE, f"job {job.id} begins at {resumed_from}, with {saved} saved")
        to, self.rolled_back_to = self.rolled_back_to, None
        if to is not None and resumed_from not in (to, saved):
            self.world.violate(SET_ASIDE, f"job {job.id} resumes from {resumed_from}, not {to}")


class Family:
    def __init__(self, seed, verbose=False):
        self.world = world = World(seed, verbose)
        self.faults, self._pick = world.faults, world.random.choice
        self.disk, self.cluster = Disk(world, self._written), Cluster(world, self._run_job)
        self.script, self.daemon = self._pick(SCRIPTS), world.chance(0.6)
        self.trunk, self.branch = Member(self, TRUNK), Member(self, BRANCH)
        self._evaluating = {}  # the last job that did, by evaluation

    def play(self):
        """Return the trunk's last state."""
        world = self.world
        with (
            world.playing(),
            mock.patch.object(holds, "sealed_checkpoints", sealed_checkpoints),
            mock.patch.object(pruning, "checkpoints_of", self._checkpoints_of),
        ):
            self._begin()
            world.run(STORM)
            world.weather = Weather()
            world.run(HORIZON / 2)
            while self.daemon and world.now < HORIZON and not world.violations and not self._settled():
                self._command(self._tick)
                world.after(3 * TTL, lambda: None)
                world.run(world.now + 3 * TTL)
            return None if world.violations else self._check_the_end()

    # What happens

    def _begin(self):
        world, pick = self.world, self._pick
        setup = Process(world, "setup", "login")
        for member in (self.trunk, self.branch):
            own = {"id": member.spec.name, "spec": member.spec, "runtime": RUNTIME}
            member.directory(setup).bind(ARM.model_copy(update=own))
        self.disk.make_folder(SITE.home, "login")
        world.weather = Weather(
            crash=pick((0, 0.001, 0.005)) * self.daemon,
            delay=pick((0, 0.03, 0.1)),
            stale=pick((0, 0.4 * TTL)) * self.daemon,
            silence=pick((0, 0.2)) * self.daemon,
        )
        world.say(f"{world.weather}, daemon={self.daemon}, {self.script}")
        self._command(self._tick)
        events = ["preempt", "preempt", "lose_node", *["tick", "tick", "kill", "rollback", "rollback"] * self.daemon]
        for event in [pick(events) for _ in range(pick((0, 2, 4)))]:
            world.after(world.random.uniform(0, STORM * 0.7), partial(self._strike, event))

    def _strike(self, event):
        cluster = self.cluster
        if event in ("tick", "rollback"):
            self._command(self._tick if event == "tick" else self._roll_back)
            return
        followed = {each for job in cluster.live(Phase.PENDING) for each in job.request.after}
        if not (running := [job for job in cluster.live(Phase.RUNNING) if self.daemon or job.id in followed]):
            return
        job = self._pick(running)
        self.world.say(f"fault: {event}, on job {job.id}")
        self.faults[event] += 1
        if event == "preempt":
            cluster.stop(job, Outcome.PREEMPTED)
        elif event == "kill":
            job.processes[0].end(crashed=True)
        else:
            cluster.lose_node(job)
            for process in job.processes:
                process.dead = True

    def _run_job(self, job, process):
        member = self.trunk if job.request.command[-4] == str(self.trunk.folder) else self.branch
        run_job(member, job, process, RelativesWork)

    def _command(self, verb):
        process = Process(self.world, verb.__name__.lstrip("_"), self._pick(("login", "login-2")))

        def run():
            with suppress(TrainonceError):
                verb(process)

        process.start(run)

    def _tick(self, process):
        """What the service does, less its database."""
        client, trunk, branch = Client(self.cluster, process), *(each.directory(process) for each in self._members())
        request = BranchRequest(
            time=process.now(), by="user", reason="", id="b", directory=str(self.branch.folder), update=ORIGIN
        )
        trunk.request(lambda history: None if history.branches else request)
        follow_parent(branch, trunk, process)
        for directory in (trunk, branch):
            chain = Chain(directory, client, process)
            chain.advance(chain.observe())
            Dependents(directory, lambda *_: client, process).see_to()

    def _roll_back(self, process):
        directory, client = self.trunk.directory(process), Client(self.cluster, process)
        if not (saved := sealed_checkpoints(directory, directory.history())):
            return
        to = self._pick(saved).update
        self.faults["rollback"] += 1
        directory.request(lambda h: requests.cancel(h, "user", process.now(), now=True) if h.goes_on else None)
        while (history := directory.history()).open_numbers and history.halt:
            self._tick(process)
            process.sleep(TTL / 2)

        def decide(history):
            if history.goes_on or history.running:
                raise TrainonceError("It was resumed just now.")
            return RollbackRequest(time=process.now(), by="user", reason="", to=to, after=len(history.allocations))

        found = self._checkpoints_of(directory, history).place(to)
        pruning.roll_back(directory, client, process, found, lambda: directory.request(decide))
        self._tick(process)

    def _checkpoints_of(self, directory, history, mover=None):
        return SimulatedCheckpoints(directory.paths.attempt(history.attempt), mover, directory.storage, self.disk)

    def _members(self):
        return self.trunk, self.branch

    # The promises

    def finds(self, checkpoint, process, promise):
        """Whether a job finds a checkpoint that it was told of. Only a rollback may have taken it."""
        seal = str(checkpoint / SEAL_NAME)
        while seal in self.disk.entries and not self.disk.seen(seal, process.host):
            process.sleep(1.0)
        if seal not in self.disk.entries and not self.faults["rollback"]:
            self.world.violate(promise, f"{process.name} finds no {checkpoint}")
        return seal in self.disk.entries

    def evaluates(self, job, evaluation):
        last, self._evaluating[evaluation.number] = self._evaluating.get(evaluation.number), job
        trunk = self.trunk.directory()
        done = evaluations_of(trunk, trunk.history())[evaluation.number - 1].result
        if done or (last and not last.processes[0].dead):
            self.world.violate(NOT_DOUBLED, f"job {job.id} evaluates update {evaluation.update} again")

    def _written(self, process, name, record, purged):
        self.world.say(f"{process.name} writes {name} {record and record.get('reason', '')}")
        member = self.trunk if name.startswith(f"{self.trunk.folder}/") else self.branch
        if saved := published(name):
            member.saved[process] = saved[1]
            member.sealed.add(saved[1])
        elif record and record.get("kind") == "rollback":
            member.saved, member.rolled_back_to = {process: record["to"]}, record["to"]
            member.sealed = {update for update in member.sealed if update <= record["to"]}
        elif name.endswith("outcome.json") and record["reason"].startswith("The supervisor failed"):
            self.world.violate(ENDS, record["reason"])

    def _settled(self):
        trunk, branch = (each.directory().history() for each in self._members())
        evaluating = any(map(is_unsettled, evaluations_of(self.trunk.directory(), trunk)))
        lacking = trunk.completion and (self._unevaluated() or self._lacks_its_origin(branch))
        training = any(each.goes_on or each.open_numbers for each in (trunk, branch))
        return not (self.cluster.live() or evaluating or lacking or training)

    def _lacks_its_origin(self, branch):
        return branch.halt and branch.halt.of_origin and ORIGIN in self.trunk.sealed

    def _counting(self):
        return list(those_that_count(evaluations_of(self.trunk.directory(), self.trunk.directory().history())))

    def _unevaluated(self):
        """One that has been struck too often has failed, and says so. A cancel calls them off."""
        if self.trunk.directory().history().halt:
            return set()
        ended = {each.update for each in self._counting() if each.result or status_of(each).state is State.FAILED}
        return {update for update in self.trunk.sealed if update % EVERY == 0} - ended

    def _check_the_end(self):
        world, (trunk, branch) = self.world, (each.directory().history() for each in self._members())
        (state, reason), (of_branch, why) = state_of(trunk, {}), state_of(branch, {})
        struck = self.faults.keys() & {"crash", "kill", "lose_node", "preempt", "rollback", "delay"}
        if state.moving or of_branch.moving or ({state, of_branch} != {State.COMPLETED} and not struck):
            world.violate(ENDS, f"the trunk is {state}: {reason} The branch is {of_branch}: {why}")
        if state is State.COMPLETED and self._lacks_its_origin(branch):
            world.violate(ORIGIN_KEPT, why)
        if state is State.COMPLETED and (lacking := self._unevaluated()):
            world.violate(NOT_LOST, f"updates {lacking} have no evaluation")
        results = Counter(each.update for each in self._counting() if each.result)
        if twice := [update for update, n in results.items() if n > 1]:
            world.violate(NOT_DOUBLED, f"updates {twice} have several results")
        if left := [job.id for job in self.cluster.live()]:
            world.violate(NO_JOB_LEFT, f"jobs {left} are still there")
        if max(Counter(job.request.folder for job in self.cluster.jobs if not job.again).values()) > 1:
            world.violate(ONE_JOB, "an allocation has several jobs")
        return state
