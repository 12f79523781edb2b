"""One schedule of an arm that two laptops `move` among three installations, with the real `Courier`."""

from contextlib import suppress

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import UnreachableError
from orchestrator.model.observation import Phase
from orchestrator.model.records import Outcome
from orchestrator.progress import unwatched
from orchestrator.schemas.bodies import MoveBody
from orchestrator.schemas.transfers import Landing
from orchestrator.sdk.fleet.moving import Courier
from simulation.disk import Mount
from simulation.journey import ONE_SIDE, Journey
from simulation.stations import Connection, Installation, stand_ins
from simulation.story import ARM, SITE
from simulation.world import TTL, Process, Weather
from trainonce.errors import TrainonceError

ARRIVES = "once the faults stop, running the move again brings the arm there"
STORM, HORIZON = 14 * TTL, 200 * TTL


class Voyage(Journey):
    def __init__(self, seed, verbose=False):
        super().__init__(seed, verbose)
        self.sides = [Installation(self, side.name) for side in self.sides]
        self.cuts = 0.0  # how likely it is for each call
        self.processes = []  # of the laptops, and of their calls
        self._moves = 0
        self._laptops = dict.fromkeys(("laptop", "other laptop")[: self.world.random.choice((1, 2))])
        self._roots_differ = self.world.chance(0.3)  # in the two laptops' entries
        self._to, self._refusal = self.sides[1], None

    def play(self):
        """Return the state of the arm on the side that has it last."""
        world, pick = self.world, self.world.random.choice
        with world.playing(), stand_ins():
            self._begin()
            while world.now < STORM and not world.violations:
                self._pass(world.random.uniform(0, pick((0.3, 2)) * TTL))
                self._act()
            world.weather, self.cuts = Weather(), 0.0
            self._wait_until(lambda: all(each.dead for each in self.processes))
            self._pass(TTL)  # until all is visible
            self._run_it_again()
            self._wait_until(self._settled)
            return None if world.violations else self._check_the_end()

    def _begin(self):
        world, pick, first = self.world, self.world.random.choice, self.sides[0]
        setup = Mount(self.disk, Process(world, "setup", "login"))
        ArmDirectory(first.folder, setup).bind(ARM.model_copy(update={"spec": first.spec}))
        first.recorded = first.active = True
        self.disk.make_folder(SITE.home, "login")
        for side in self.sides:  # so that there is something left to train after each move
            side.cluster.waits = pick((side.cluster.waits, (TTL, 6 * TTL)))
        world.weather = Weather(pick((0, 0, 0.002)), pick((0, 0.01, 0.05)), pick((0, 0.4 * TTL)), pick((0, 0, 0.2)))
        self.cuts = pick((0.02, 0.06, 0.15))
        first.run("tick")
        for _ in range(pick((0, 1, 3))):
            world.after(world.random.uniform(0, STORM / 2), self._strike)

    def _act(self):
        world = self.world
        laptop = world.random.choice([*self._laptops])
        if (last := self._laptops[laptop]) is None or last.dead:
            self._to = world.random.choice(self.sides) if last and world.chance(0.6) else self._to
            self._start_a_move(laptop, unasked=world.chance(0.2))
        self._tick(0.2)

    def _tick(self, chance):
        for side in self.sides:
            if side.active and self.world.chance(chance):
                side.active = side.owns() or bool(side.truth().open_numbers or side.cluster.live())
                side.run("tick")

    def _start_a_move(self, laptop, *, unasked):
        self._laptops[laptop] = process = Process(self.world, laptop, laptop)
        self.world.say(f"{laptop}: move to {self._to.name}{', if it only waits' * unasked}")
        self.processes.append(process.start(lambda to=self._to: self._move_it(process, to, unasked)))
        return process

    def _move_it(self, process, to, unasked):
        """As `Trips` does, which goes on without the clusters that do not answer."""
        below = "/other" * (self._roots_differ and process.name != "laptop")
        ends = [Connection(side, process, f"{side.spec.root}{below}") for side in self.sides]
        target, body, copies = ends[self.sides.index(to)], MoveBody(to=to.name), {}
        for end in ends:
            with suppress(UnreachableError):
                copies[end] = end.whereabouts("c", "a")
        if target not in copies or not any(copies.values()):
            return
        copies = {end: each for end, each in copies.items() if each}
        landing = Landing(move=body, root=target.root, folder="/", paths={})
        try:
            passage = Courier(copies, ends, target, body, lambda _: landing, unwatched, unasked).run()
        except (TrainonceError, OSError) as error:
            self._refusal = error
        else:
            self._refusal = None
            self.faults["moved"] += bool(passage.adopted)
            self.faults["called off"] += bool(passage.called_off)

    def _run_it_again(self):
        """A user who is told to finish another move first does so, from the laptop that had begun it."""
        wanted = self._to
        for side in self.sides:
            side.unreachable_until = side.cluster.down_until = 0.0
        self._move_in_peace(wanted)
        if "Finish that move first" in str(self._refusal):
            latest = max(filter(None, (side.truth() for side in self.sides if side.recorded)), key=_requests)
            self._move_in_peace(next(side for side in self.sides if side.installation == latest.handed_off.to))
            self._move_in_peace(wanted)
        if not self.world.violations and (self._refusal or not (wanted.owns() and wanted.active)):
            self.world.violate(ARRIVES, f"at {wanted.name}: {self._refusal or 'nothing was refused'}")

    def _move_in_peace(self, to):
        self._to = to
        for laptop in self._laptops:
            process = self._start_a_move(laptop, unasked=False)
            self._wait_until(lambda process=process: process.dead)
            self._pass(TTL / 2)
            if "another root" not in str(self._refusal):
                return

    def _wait_until(self, condition):
        while self.world.now < HORIZON and not self.world.violations and not condition():
            self._pass(TTL)
            self._tick(0.3)

    def _strike(self):
        world, side = self.world, self.world.random.choice(self.sides)
        event = world.random.choice(("lose_node", "freeze", "preempt", "outage", "unreachable", "unreachable"))
        self.faults[event] += 1
        world.say(f"fault: {event} at {side.name}")
        until = world.now + world.random.uniform(0, 4 * TTL)
        if event == "unreachable":
            side.unreachable_until = until
        elif event == "outage":
            side.cluster.down_until = until
        for job in side.cluster.live(Phase.RUNNING)[-1:]:
            if event == "preempt":
                side.cluster.stop(job, Outcome.PREEMPTED)
            elif event in ("lose_node", "freeze"):
                for process in job.processes:
                    process.frozen_until = until * (event == "freeze")
                side.cluster.lose_node(job)

    def _written(self, process, name, record, purged):
        super()._written(process, name, record, purged)
        if "/control/" in name or any(name == str(side.folder) for side in self.sides):
            self.world.after(0, self._check_the_owners)  # a folder's files follow it

    def _check_the_owners(self):
        if len(owners := [side.name for side in self.sides if side.owns()]) > 1:
            self.world.violate(ONE_SIDE, f"{owners} own it")


def _requests(history):
    return len(history.requests)
