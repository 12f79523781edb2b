"""One schedule of an arm that is handed off, adopted by one of two rivals, and perhaps handed back.

The requests, the tombstone, the receipt and the commit are the real ones. The copying is a stand-in.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.advance import Chain
from orchestrator.handoff.receive import arrival
from orchestrator.handoff.receive.arrival import Arrival
from orchestrator.handoff.send import departure
from orchestrator.model.observation import Phase
from orchestrator.model.records import AdoptRequest, Brought, Handoff, Outcome
from orchestrator.rules.state import state_of
from simulation.checkpoints import copy_checkpoint
from simulation.cluster import Client, Cluster
from simulation.disk import Disk, Mount, Truth
from simulation.job import SCRIPTS, run_job
from simulation.story import ARM, ENDS, NO_JOB_LEFT, ONCE, SITE, SPEC, published
from simulation.world import TTL, Process, Weather, World
from trainonce.errors import TrainonceError

ONE_SIDE = "only the side that owns an arm trains it"
STANDBY = "a job that starts during a hand-off does not train"
STORM, HORIZON = 15 * TTL, 400 * TTL


class Side:
    """An installation with its cluster. To a job it is what a Story is."""

    daemon = True

    def __init__(self, journey, name):
        self.journey, self.name, self.world, self.disk = journey, name, journey.world, journey.disk
        self.spec = SPEC.model_copy(update={"root": f"/{name}"})
        self.folder = Path(self.spec.directory)
        self.script = journey.script
        self.cluster = Cluster(self.world, partial(run_job, self))
        self.leaving_since = None
        self.command = None  # the handoff or adopt that is at work: a lock keeps a second one out
        self._claimed, self._trained = 0, set()

    def truth(self):
        directory = ArmDirectory(self.folder, Truth(self.disk))
        return directory.history() if directory.arm() else None

    def claimed(self, job, generation):
        self._claimed = max(self._claimed, generation)

    def trains(self, job, attempt, generation, resumed_from):
        journey, new = self.journey, job not in self._trained
        self._trained.add(job)
        if (
            journey.entombed is self
            or not self.truth()
            or any(side.owns() for side in journey.sides if side is not self)
        ):
            self.world.violate(ONE_SIDE, f"job {job.id} trains at {self.name}")
        if new and self.leaving_since is not None and job.started_at > self.leaving_since + 0.4 * TTL:
            self.world.violate(STANDBY, f"job {job.id} trains at {self.name}")
        # A job is first seen to train only after a delay, by when it may have saved, too.
        saved = max((update for by, update in journey.saved.items() if by not in job.processes), default=0)
        if new and generation == self._claimed and resumed_from < saved:
            self.world.violate(ONCE, f"job {job.id} at {self.name} resumes from {resumed_from}, not {saved}")

    def owns(self):
        return (history := self.truth()) is not None and not history.handed_off

    def run(self, verb, *arguments):
        """A command that fails, like one that is killed, is simply run again."""
        if verb in ("handoff", "adopt") and self.command and not self.command.dead:
            return
        process = Process(self.world, f"{verb} at {self.name}", self.world.random.choice(("login", "login-2")))
        self.command = process if verb in ("handoff", "adopt") else self.command
        self.world.say(f"command: {process.name}")

        def body():
            with suppress(TrainonceError, OSError):
                getattr(self, f"_{verb}")(process, ArmDirectory(self.folder, Mount(self.disk, process)), *arguments)

        process.start(body)

    def _tick(self, process, directory):
        if directory.arm():
            chain = Chain(directory, Client(self.cluster, process), process)
            chain.advance(chain.observe())

    def _reclaim(self, process, directory):
        """Only while that is safe: before there is a bundle."""
        directory.request(
            lambda now: None if departure.place_of_bundle(now) else departure.reclaim(now, "user", 0, "why")
        )
        self._tick(process, directory)

    def _handoff(self, process, directory, out, handoff_id):
        storage, handoff = directory.storage, directory.history().handed_off
        handoff = handoff or Handoff(id=handoff_id, source=self.name, out=str(out))
        if directory.history().has_lifted(handoff_id) or handoff.id != handoff_id or storage.exists(out / "sums"):
            return
        directory.request(lambda history: departure.ask_to_leave(history, "user", process.now(), handoff, now=False))
        departure.entomb(
            directory, Client(self.cluster, process), process, handoff, partial(self._tick, process, directory)
        )
        there, output = ArmDirectory(out / "arm", storage), directory.paths.attempt(1).output
        for name in sorted(storage.names(output))[-2:]:
            copy_checkpoint(storage, output / name, there.paths.attempt(1).output / name)
        departure.note_bundle(directory, "user", process.now(), handoff)
        copy_records(directory, there)
        storage.replace(out / "sums", {})

    def _adopt(self, process, directory, out):
        storage, bundle = directory.storage, ArmDirectory(out / "arm", directory.storage)
        process.sleep(0.4 * TTL)  # a bundle is copied whole
        brought, here = bundle.history(), directory.history() if directory.arm() else None
        handoff = brought.handed_off
        if (arriving := arrival.kind_of_arrival(here, brought, handoff)) is not Arrival.DONE:
            arrival.check_owner(storage, out, handoff, self.name)
            staged = ArmDirectory(self.folder.with_name(f".adopt-{handoff.id}"), storage)
            storage.remove(staged.paths.folder)
            copy_records(bundle, staged)
            names = sorted(storage.names(bundle.paths.attempt(1).output))
            output = directory.paths.attempt(1).output
            checkpoints = [Brought(update=int(name.split("-")[1]), path=str(output / name), size=0) for name in names]

            def bring_files(to):
                for name in names:
                    copy_checkpoint(storage, bundle.paths.attempt(1).output / name, to.paths.attempt(1).output / name)

            bring_files(staged)
            details = {"after": len(brought.allocations), "spec": self.spec, "site": SITE, "checkpoints": checkpoints}
            staged.append(brought, AdoptRequest(time=0, by="user", reason="", handoff=handoff, **details))
            arrival.leave_receipt(storage, out, handoff, self.name, 0)
            if arriving is Arrival.BACK:
                arrival.come_back(staged, directory, len(brought.requests) + 1, partial(bring_files, directory))
            else:
                storage.move(staged.paths.folder, self.folder)
        self._tick(process, ArmDirectory(self.folder, storage))


class Journey:
    def __init__(self, seed, verbose=False):
        self.world = World(seed, verbose)
        self.faults = self.world.faults
        self.disk = Disk(self.world, self._written)
        self.script = self.world.random.choice(SCRIPTS)
        self.sides = [Side(self, name) for name in ("first", "second", "third")]
        self.saved = {}  # the highest update, by the process that published it
        self.entombed = None  # the side whose tombstone has been outwaited, until the arm comes back there
        self._moves = self.world.random.choice((1, 1, 2, 3))
        self._move = None

    def play(self):
        """Return the state of the arm on the side that has it last."""
        world, pick, first = self.world, self.world.random.choice, self.sides[0]
        with world.playing():
            record = ARM.model_copy(update={"spec": first.spec})
            ArmDirectory(first.folder, Mount(self.disk, Process(world, "setup", "login"))).bind(record)
            self.disk.make_folder(SITE.home, "login")
            world.weather = Weather(pick((0, 0.003, 0.02)), pick((0, 0.03, 0.15)), pick((0, 0.4 * TTL)), pick((0, 0.2)))
            first.run("tick")
            for _ in range(pick((0, 1, 3))):
                world.after(world.random.uniform(0, STORM / 2), self._strike)
            self._pass(world.random.uniform(0, 3 * TTL))
            while world.now < HORIZON and not world.violations and not self._settled():
                world.weather = world.weather if world.now < STORM else Weather()
                self._act()
                self._pass(world.random.uniform(0, 2 * TTL))
            return None if world.violations else self._check_the_end()

    def _pass(self, seconds):
        self.world.after(seconds, lambda: None)
        self.world.run(self.world.now + seconds)

    def _act(self):
        """What the people at each site do when they look."""
        world, owners = self.world, [side for side in self.sides if side.owns()]
        if len(owners) > 1:
            world.violate(ONE_SIDE, f"{[side.name for side in owners]} own it")
        if self._move and any((history := side.truth()) and history.has_lifted(self._move[2]) for side in self.sides):
            self._move = None
        if self._move is None and self._moves and owners:
            self._moves -= 1
            self._move = owners[0], Path(f"/bundle-{self._moves}"), world.random.randbytes(8).hex()
        if self._move:
            source, out, handoff_id = self._move
            if f"{out}/sums" not in self.disk.entries:
                source.run("handoff", out, handoff_id)
            else:
                for side in (side for side in self.sides if side is not source and world.chance(0.7)):
                    side.run("adopt", out)
        for side in self.sides:
            if world.chance(0.5):
                side.run("tick")

    def _strike(self):
        side = self.world.random.choice(self.sides[:2])
        event = self.world.random.choice(("lose_node", "freeze", "preempt", "outage", "reclaim"))
        self.faults[event] += 1
        self.world.say(f"fault: {event} at {side.name}")
        if event == "reclaim":
            side.run("reclaim")
        elif event == "outage":
            side.cluster.down_until = self.world.now + self.world.random.uniform(0, 3 * TTL)
        for job in side.cluster.live(Phase.RUNNING)[-1:]:
            if event == "preempt":
                side.cluster.stop(job, Outcome.PREEMPTED)
            elif event in ("lose_node", "freeze"):
                for process in job.processes:
                    process.frozen_until = self.world.now + self.world.random.uniform(0, 4 * TTL) * (event == "freeze")
                side.cluster.lose_node(job)

    def _written(self, process, name, record, _purged):
        kind = name.split("/")[-2]
        self.world.say(
            f"{process.name} writes {name} {(record or {}).get('kind') or (record or {}).get('outcome') or ''}"
        )
        side = next((side for side in self.sides if name.startswith(f"{side.folder}/")), None)
        if side and (saved := published(name)):
            self.saved[process] = max(self.saved.get(process, 0), saved[1])
        elif side and kind == "control":
            history = side.truth()
            side.leaving_since = (side.leaving_since or self.world.now) if history.handed_off else None
            if departure.place_of_bundle(history):
                self.entombed = side
            elif self.entombed is side:
                self.entombed = None

    def _settled(self):
        histories = [side.truth() for side in self.sides]
        busy = any(side.cluster.live() for side in self.sides) or any(
            each and (each.goes_on or each.open_numbers) for each in histories
        )
        return not (self._moves or self._move or busy)

    def _check_the_end(self):
        owners = [side for side in self.sides if side.owns()]
        if len(owners) != 1 or self._move:
            self.world.violate(ENDS, f"it is owned by {[side.name for side in owners]}")
            return None
        state, reason = state_of(owners[0].truth(), {})
        if state not in ("completed", "failed"):
            self.world.violate(ENDS, f"it is {state}: {reason}")
        if any(side.cluster.live() for side in self.sides):
            self.world.violate(NO_JOB_LEFT, "a job is still there")
        return state


def copy_records(source, target):
    storage, history = source.storage, source.history()
    paths = [source.paths.record, *map(source.paths.request, range(1, len(history.requests) + 1))]
    for each in (source.allocation(each.number) for each in departure.settled_allocations(history)):
        paths += [each.intent, each.submitted, each.started, each.outcome]
    for path in paths:
        if record := storage.read(path):
            copy = target.paths.folder / path.relative_to(source.paths.folder)
            target.storage.make_folder(copy.parent)
            target.storage.replace(copy, record)
